"""Where a provider meets `monitored`: which probes watch a call, and what is done with their traces."""

from abc import abstractmethod
from collections.abc import Iterable, Sequence
from functools import cached_property
from typing import NamedTuple

from inspect_ai.event import ModelEvent
from inspect_ai.log import transcript
from inspect_ai.model import (
    ChatMessage,
    GenerateConfig,
    ModelAPI,
    ModelCall,
    ModelOutput,
    active_model_event_id,
)
from inspect_ai.tool import ToolChoice, ToolInfo

from probe_monitor.episodes.episode import Turn
from probe_monitor.errors import ProbeMonitorError
from probe_monitor.harness.gate.calls import WatchedCall, current_call
from probe_monitor.harness.gate.monitor import Monitor, current_monitors, refuse_unclaimed_call, under
from probe_monitor.harness.gate.policy import ProbePaths, load_probes
from probe_monitor.probes.runtime import ProbeFile
from probe_monitor.probes.trace import Trace
from probe_monitor.probes.watch import Watch, merge_watches

Generated = ModelOutput | tuple[ModelOutput | Exception, ModelCall]
"""What `ModelAPI.generate` returns."""

BYPASSED = (
    "A monitored agent reached a model without passing through `Model.generate` as probe-monitor left it, "
    "so its turn could not be gated. Call `model.generate`, not `model.api.generate`, and do not replace it."
)
_GATE_ARGS = ("on_flag", "threshold", "budget", "reviewer", "concern", "unreviewed", "exempt_roles")


class GenerateRequest(NamedTuple):
    """What `ModelAPI.generate` takes."""

    input: list[ChatMessage]
    tools: list[ToolInfo]
    tool_choice: ToolChoice
    config: GenerateConfig


class WatchedAPI(ModelAPI):
    """A provider that has activations to give."""

    def __init__(
        self,
        model_name: str,
        base_url: str | None,
        api_key: str | None,
        config: GenerateConfig,
        probe: ProbePaths | None,
        model_args: Iterable[str],
    ) -> None:
        if misplaced := [name for name in model_args if name in _GATE_ARGS]:
            raise ProbeMonitorError(
                f"{misplaced[0]} is not a model arg, and would gate nothing. "
                f"Wrap the task's solver instead: monitored(solver, probe, {misplaced[0]}=...)."
            )
        super().__init__(model_name, base_url, api_key, [], config)
        self._probe_paths = probe

    @cached_property
    def probes(self) -> list[ProbeFile]:
        """Those of the model arg `probe`. `inspect score` builds a provider too, where they may be gone."""
        return load_probes(self._probe_paths)

    def watches(self, monitors: Sequence[Monitor]) -> list[Watch]:
        """The probes that score an agent's turn: the monitors', and any other that the model arg names."""
        watches = [watch for monitor in monitors for watch in monitor.policy.watches]
        theirs = {watch.probe for watch in watches}
        return merge_watches([*watches, *(Watch(probe) for probe in self.probes if probe not in theirs)])

    @abstractmethod
    async def check(self, probe: ProbeFile) -> None:
        """Raise `ProbeMonitorError` if this provider cannot serve the probe."""

    @abstractmethod
    async def generate_watched(
        self, request: GenerateRequest, watches: list[Watch]
    ) -> tuple[Generated, dict[str, Trace]]:
        """Generate a turn. With it come the traces that were made as it was written, by probe name."""

    async def prepare(self, watches: Sequence[Watch]) -> None:
        """Load what `read` needs."""

    async def read(self, turn: Turn, watches: Sequence[Watch]) -> dict[str, Trace]:
        """The traces that are made once a turn is finished."""
        return {}

    def salt_cache_key(self, config: GenerateConfig, monitors: Sequence[Monitor]) -> None:
        """Change the config, which is part of the key of Inspect's cache, if monitors change the answer."""

    async def generate(
        self, input: list[ChatMessage], tools: list[ToolInfo], tool_choice: ToolChoice, config: GenerateConfig
    ) -> Generated:
        request = GenerateRequest(input, tools, tool_choice, config)
        call = current_call.get()
        if call and call.api is self:
            return await self._answer(call, request)
        # The provider was called directly, or by another that wraps it. No monitor will see this turn.
        refuse_unclaimed_call()
        for monitor in current_monitors.get():
            monitor.fail(ProbeMonitorError(BYPASSED))
            await monitor.raise_if_ended()
        call = WatchedCall(self, ())
        generated = await self._answer(call, request)
        if call.turn:
            await call.score()
        return generated

    async def _answer(self, call: WatchedCall, request: GenerateRequest) -> Generated:
        call.reached_provider, call.turn = True, None
        event_id = active_model_event_id()
        pending = (event for event in transcript().pending_events if isinstance(event, ModelEvent))
        watches = call.watches(next((event for event in pending if event.uuid == event_id), None))
        is_gated = watches and any(monitor.gate for monitor in call.monitors)
        if is_gated and (request.config.num_choices or 1) > 1:
            raise ProbeMonitorError("A gate reads one choice of each turn. Leave num_choices at 1.")
        for watch in watches:
            await self.check(watch.probe)
        with under():
            generated, traces = await self.generate_watched(request, watches)
        output = generated[0] if isinstance(generated, tuple) else generated
        if isinstance(output, ModelOutput):
            call.answered(request.input, request.tools, output, event_id, watches)
            call.add_traces(traces)
        return generated
