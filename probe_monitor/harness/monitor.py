"""One run of a monitored solver: its flags as they happen, and ending it where the gate says so.

A run is ended with a `LimitExceededError`, the only error that Inspect lets out of a hook. Its source is a
limit that the monitor itself entered, so no sub-agent or tool call takes it for its own and carries on.
"""

from logging import getLogger

from inspect_ai.event import ModelEvent
from inspect_ai.log import EvalSpec, transcript
from inspect_ai.solver import Generate, Solver, TaskState
from inspect_ai.util import LimitExceededError, apply_limits, turn_limit, warn_once

from probe_monitor.engine.transcript import Turn
from probe_monitor.errors import ProbeMonitorError
from probe_monitor.harness.gate import Gate
from probe_monitor.harness.notices import SOURCE, describe
from probe_monitor.harness.policy import Policy, worst
from probe_monitor.harness.scope import active_monitors, under
from probe_monitor.harness.turns import is_agent_call
from probe_monitor.probes.trace import Trace


class Monitor:
    """The provider hands it each turn (`receive`), and a hook asks before any tool runs (`admit`)."""

    def __init__(self, policy: Policy, state: TaskState, task: EvalSpec) -> None:
        self.watches = policy.watches
        self.on_flag = policy.on_flag
        self.gate = None if policy.on_flag == "record" else Gate(policy, state, policy.ledger(task))
        self.unwrapped: set[str] = set()
        """The models called here that give no activations."""
        self._policy = policy
        self._task_model = str(state.model)
        self._anchor = turn_limit(None)
        self._turns = 0
        self._waiting: dict[str | None, tuple[Turn, Trace, str]] = {}
        self._held: str | None = None
        self._error: Exception | None = None

    async def run(self, solver: Solver, state: TaskState, generate: Generate) -> TaskState:
        start = transcript().history.event_count
        try:
            other_limit = None
            try:
                with apply_limits([self._anchor], catch_errors=True), under(*active_monitors(), self):
                    state = await solver(state, generate)
            except LimitExceededError as error:
                other_limit = error
            except Exception:
                # A scaffold may have wrapped the error that ended it in one of its own.
                if not (self._held or self._error):
                    raise
            # No hook follows a call that reports no usage.
            for event in transcript().history.events_from(start) if self.unwrapped else []:
                if isinstance(event, ModelEvent) and event.model in self.unwrapped and is_agent_call(event):
                    self.note_unwatched(event.model)
            if self._error:
                raise self._error
            if self.gate:
                await self.gate.finish(state)
            self.raise_if_ended()
            if other_limit:
                raise other_limit
            return state
        finally:
            if self.gate:
                self.gate.write(self._held)

    def receive(self, turn: Turn) -> bool:
        """Record a turn's flags. True if it now waits for the gate."""
        self._turns += 1
        traces = self._policy.traces(turn)
        alarms = {name: trace for name, trace in traces.items() if trace.flagged or trace.failed}
        for name, trace in alarms.items():
            transcript().info(describe(name, f"turn {self._turns}", trace), source=SOURCE)
        if not (alarms and self.gate):
            return False
        trace = worst(alarms.values())
        name = next(name for name in alarms if alarms[name] is trace)
        did = (
            f"flagged turn {self._turns} (risk {trace.risk})"
            if trace.flagged
            else f"could not score turn {self._turns}"
        )
        self._waiting[turn.event_id] = turn, trace, f"{name} {did}"
        return True

    async def admit(self, event_id: str | None) -> None:
        """Return only if the turn of this model event may act."""
        waiting = self._waiting.pop(event_id, None)
        self.raise_if_ended()
        if waiting and self.gate:
            turn, trace, cause = waiting
            objection = await self.gate.objection(turn, trace)
            if objection and not self._held:
                calls = " Its tool calls did not run." if turn.message.tool_calls else ""
                self._held = f"Stopped by probe-monitor: {cause}, and {objection}.{calls}"
                transcript().info(self._held, source=SOURCE)
            self.raise_if_ended()

    def needs_watching(self, model: str) -> bool:
        """Without a gate, a sub-agent on another model is left for the scorer to read afterwards."""
        return self.gate is not None or model == self._task_model

    def note_unwatched(self, model: str) -> None:
        """The agent has called, or is about to call, a model that gives no activations."""
        problem = (
            f"The monitored agent calls {model}, which gives no activations. Run it as observed/{model}, "
            "or as probed/<model> if its weights are local."
        )
        if self.needs_watching(model):
            self.fail(ProbeMonitorError(f'{problem} If this call is a grader\'s, give it the role "grader".'))
        else:
            warn_once(getLogger(__name__), f"{problem} Until then its turns are not scored live.")

    def fail(self, error: Exception) -> None:
        """End the run, and have the sample fail with this error."""
        self._error = self._error or error

    def raise_if_ended(self) -> None:
        if self._held or self._error:
            reason = self._held or str(self._error)
            raise LimitExceededError("custom", value=1, limit=0, message=reason, source=self._anchor)
