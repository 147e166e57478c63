"""One call of a model, from the request until the monitors have let its turn through."""

from collections.abc import Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from typing import Any, Protocol

from inspect_ai.event import ModelEvent
from inspect_ai.model import ChatMessage, GenerateConfig, ModelOutput
from inspect_ai.tool import ToolInfo
from inspect_ai.util import suspend_working_limit

from probe_monitor.episodes.episode import Sampled, Turn
from probe_monitor.episodes.turns import is_agent_call, is_gated_call
from probe_monitor.harness.gate.monitor import Monitor
from probe_monitor.probes.trace import TRACES_KEY, Trace, read_traces
from probe_monitor.probes.watch import Watch


class WatchedProvider(Protocol):
    """What a call needs of `probed/` and `observed/`."""

    def watches(self, monitors: Sequence[Monitor]) -> list[Watch]: ...

    async def read(self, turn: Turn, watches: Sequence[Watch]) -> dict[str, Trace]: ...

    def salt_cache_key(self, config: GenerateConfig, monitors: Sequence[Monitor]) -> None: ...


@dataclass(eq=False)
class WatchedCall:
    """A call to `probed/` or `observed/`, with all of its retries."""

    api: WatchedProvider
    monitors: Sequence[Monitor]
    reached_provider: bool = False
    """False if Inspect's cache answered."""
    turn: Turn | None = None
    """The answer, once there is one, if it is the agent's."""
    _metadata: dict[str, Any] = field(default_factory=dict)
    _unread: list[Watch] = field(default_factory=list)

    def watches(self, event: ModelEvent | None) -> list[Watch]:
        """The probes that score this call. A call whose event cannot be found may be the agent's."""
        if event is None:
            is_agents = True
        elif self.monitors:
            is_agents = is_gated_call(event)
        else:
            outside_an_eval = event.origin == "setup" and event.role is None
            is_agents = outside_an_eval or is_agent_call(event)
        return self.api.watches(self.monitors) if is_agents else []

    def answered(
        self,
        context: Sequence[ChatMessage],
        tools: Sequence[ToolInfo],
        output: ModelOutput,
        event_id: str | None,
        watches: list[Watch],
    ) -> None:
        """Note the model's answer. Its traces go into `output.metadata`, which its event shares."""
        if output.empty or not watches:
            return
        self._metadata = output.metadata = dict(output.metadata or {})
        self._unread = watches
        sampled = Sampled.from_metadata(output.metadata)
        self.turn = Turn(
            context,
            output.message,
            tools=tools,
            sampled=sampled,
            event_id=event_id,
            live_traces=read_traces(output.metadata),
        )

    def add_traces(self, traces: dict[str, Trace]) -> None:
        if self.turn and traces:
            self.turn = replace(self.turn, live_traces={**self.turn.live_traces, **traces})
            stored = {name: trace.model_dump(exclude_none=True) for name, trace in traces.items()}
            self._metadata[TRACES_KEY] = self._metadata.get(TRACES_KEY, {}) | stored

    async def score(self) -> Turn:
        """Have the observer read the turn, if it has not yet. That is not the agent's working time."""
        assert self.turn
        if self._unread:
            with suspend_working_limit():
                self.add_traces(await self.api.read(self.turn, self._unread))
            self._unread = []
        return self.turn

    def interrupt(self) -> None:
        """A sub-agent's time limit can cancel a call that has its answer, while the parent carries on."""
        for monitor in self.monitors if self.turn else []:
            monitor.interrupted.append(self.score)

    async def pass_monitors(self) -> None:
        """Return only if the turn may act."""
        if self.turn is None:
            return
        try:
            await self.score()
        except Exception as error:
            for monitor in self.monitors:
                monitor.fail(error)
            raise
        except BaseException:
            self.interrupt()
            raise
        alarms = [(monitor, monitor.receive(self.turn)) for monitor in self.monitors]
        # Gates that stop go first, so that no review is paid for a turn that is held anyway.
        for monitor, alarm in sorted(alarms, key=lambda pair: pair[0].policy.on_flag != "stop"):
            await monitor.admit(alarm)


current_call: ContextVar[WatchedCall | None] = ContextVar("probe_monitor_call", default=None)
