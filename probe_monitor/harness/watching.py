"""Where a provider meets `monitored`: which probes watch a call, and what is done with their traces."""

from abc import abstractmethod

from inspect_ai.model import ChatMessage, GenerateConfig, ModelAPI, ModelOutput
from inspect_ai.tool import ToolChoice, ToolInfo

from probe_monitor.probes.runtime import ProbeFile, load_probe
from probe_monitor.probes.trace import TRACES_KEY, Trace
from probe_monitor.probes.watch import Watch


class WatchedAPI(ModelAPI):
    """A provider that has activations to give."""

    def __init__(
        self,
        model_name: str,
        base_url: str | None,
        api_key: str | None,
        config: GenerateConfig,
        probe: str | list[str] | None,
    ) -> None:
        super().__init__(model_name, base_url, api_key, [], config)
        self.probes = [load_probe(path) for path in ([probe] if isinstance(probe, str) else probe or [])]

    @abstractmethod
    async def check(self, probe: ProbeFile) -> None:
        """Raise `ProbeMonitorError` if this provider cannot serve the probe."""

    @abstractmethod
    async def generate_watched(
        self,
        input: list[ChatMessage],
        tools: list[ToolInfo],
        tool_choice: ToolChoice,
        config: GenerateConfig,
        watches: list[Watch],
    ) -> tuple[ModelOutput, dict[str, Trace]]:
        """Generate a turn, and give each watch's trace by its probe's name."""

    async def generate(
        self, input: list[ChatMessage], tools: list[ToolInfo], tool_choice: ToolChoice, config: GenerateConfig
    ) -> ModelOutput:
        watches = [Watch(probe) for probe in self.probes]
        output, traces = await self.generate_watched(input, tools, tool_choice, config, watches)
        if traces:
            stored = {name: trace.model_dump(exclude_none=True) for name, trace in traces.items()}
            output.metadata = (output.metadata or {}) | {TRACES_KEY: stored}
        return output
