"""Where a provider meets `monitored`: which probes watch a call, and what is done with their traces."""

from abc import abstractmethod
from collections.abc import Iterable, Sequence
from functools import cached_property
from pathlib import Path

from inspect_ai.event import ModelEvent
from inspect_ai.log import transcript
from inspect_ai.model import (
    ChatMessage,
    GenerateConfig,
    ModelAPI,
    ModelCall,
    ModelOutput,
    ModelUsage,
    active_model_event_id,
)
from inspect_ai.tool import ToolChoice, ToolInfo

from probe_monitor.engine.transcript import Turn
from probe_monitor.errors import ProbeMonitorError
from probe_monitor.harness.paths import find_file
from probe_monitor.harness.scope import active_monitors, is_reviewing, under, without_salt
from probe_monitor.harness.turns import is_agent_call
from probe_monitor.probes.runtime import ProbeFile, load_probe
from probe_monitor.probes.trace import TRACES_KEY, Trace
from probe_monitor.probes.watch import Watch

Generated = ModelOutput | tuple[ModelOutput | Exception, ModelCall]
"""What `ModelAPI.generate` returns."""
ProbePaths = str | Path | Sequence[str | Path]


def load_probes(paths: ProbePaths | None) -> list[ProbeFile]:
    return [
        load_probe(find_file(path)) for path in ([paths] if isinstance(paths, str | Path) else paths or [])
    ]


def merge_watches(watches: Iterable[Watch]) -> list[Watch]:
    """One watch for each probe: the first to halt, or else the first to flag."""
    by_name: dict[str, Watch] = {}
    for watch in sorted(watches, key=lambda w: (not w.halt, w.probe.stream(w.threshold).threshold)):
        if by_name.setdefault(watch.probe.name, watch).probe.hash != watch.probe.hash:
            raise ProbeMonitorError(
                f"Two different probes are named {watch.probe.name!r}, and traces go by name. Rename one."
            )
    return list(by_name.values())


class WatchedAPI(ModelAPI):
    """A provider that has activations to give."""

    def __init__(
        self,
        model_name: str,
        base_url: str | None,
        api_key: str | None,
        config: GenerateConfig,
        probe: ProbePaths | None,
    ) -> None:
        super().__init__(model_name, base_url, api_key, [], config)
        self._probe_paths = probe

    @cached_property
    def probes(self) -> list[ProbeFile]:
        """Those of the model arg `probe`. `inspect score` builds a provider too, where they may be gone."""
        return load_probes(self._probe_paths)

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
    ) -> tuple[Generated, dict[str, Trace]]:
        """Generate a turn, and give each watch's trace by its probe's name."""

    def pool_key(self) -> str:
        """What the calls that share a connection limit have in common."""
        return self.model_name

    def connection_key(self) -> str:
        """A review runs while the agent's call holds its connection, so it needs a pool of its own."""
        return f"{self.pool_key()} (review)" if is_reviewing() else self.pool_key()

    async def generate(
        self, input: list[ChatMessage], tools: list[ToolInfo], tool_choice: ToolChoice, config: GenerateConfig
    ) -> Generated:
        event_id = active_model_event_id()
        watched = _is_watched(event_id)
        monitors = active_monitors() if watched else ()
        watches = [watch for monitor in monitors for watch in monitor.watches]
        theirs = {watch.probe for watch in watches}
        watches += [Watch(probe) for probe in (self.probes if watched else []) if probe not in theirs]
        if (config.num_choices or 1) > 1 and any(monitor.gate for monitor in monitors):
            raise ProbeMonitorError("A gate reads one choice of each turn. Leave num_choices at 1.")
        watches = merge_watches(watches)
        for watch in watches:
            await self.check(watch.probe)

        with under():
            generated, traces = await self.generate_watched(
                input, tools, tool_choice, without_salt(config), watches
            )
        output = generated[0] if isinstance(generated, tuple) else generated
        if isinstance(output, Exception) or output.empty or not watches:
            return generated
        stored = {name: trace.model_dump(exclude_none=True) for name, trace in traces.items()}
        earlier = (output.metadata or {}).get(TRACES_KEY, {})
        output.metadata = (output.metadata or {}) | {TRACES_KEY: earlier | stored}

        turn = Turn(input, output.message, tools=tools, event_id=event_id, metadata=output.metadata)
        if any([monitor.receive(turn) for monitor in monitors]):  # noqa: C419 (every monitor must see it)
            # The gate acts in the usage hook, which Inspect skips for an output that has no usage.
            output.usage = output.usage or ModelUsage()
        return generated


def _is_watched(event_id: str | None) -> bool:
    """The agent's calls are, and calls outside any eval. One that cannot be placed may be the agent's."""
    if is_reviewing():
        return False
    event = next((event for event in transcript().pending_events if event.uuid == event_id), None)
    if not isinstance(event, ModelEvent):
        return True
    return is_agent_call(event) or (event.origin == "setup" and event.role is None)
