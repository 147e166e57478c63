"""One run of a monitored solver: its flags as they happen, and ending it where the gate says so.

A run is ended by cancelling it. An error would not do: sub-agents, scaffolds and the sandbox bridge catch
errors and carry on, and some pass the message to the agent.
"""

import asyncio
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from logging import getLogger

import anyio
from inspect_ai.event import ToolEvent
from inspect_ai.log import transcript
from inspect_ai.solver import Generate, Solver, TaskState
from inspect_ai.util import LimitExceededError, warn_once

from probe_monitor.episodes.episode import Turn
from probe_monitor.episodes.notices import SOURCE, describe
from probe_monitor.errors import ProbeMonitorError
from probe_monitor.harness.gate.attempts import current_attempt
from probe_monitor.harness.gate.gate import Gate, gates_of
from probe_monitor.harness.gate.policy import Policy, worst
from probe_monitor.probes.trace import Trace

current_monitors: ContextVar[tuple["Monitor", ...]] = ContextVar("probe_monitor_monitors", default=())
"""Outermost first."""
_open_gates: set["Monitor"] = set()
"""The monitors in this process that are running a solver behind a gate."""


@contextmanager
def under(*monitors: "Monitor") -> Iterator[None]:
    """Make calls under these monitors and no others."""
    token = current_monitors.set(monitors)
    try:
        yield
    finally:
        current_monitors.reset(token)


def refuse_unclaimed_call() -> None:
    """A call that has lost its sample's context could be a gated agent's, and no gate would see it."""
    if _open_gates and current_attempt.get() is None:
        raise ProbeMonitorError(
            "A model was called from outside any sample while a gate is open, so the call cannot be gated. "
            "If the agent runs in a thread, start it with `asyncio.to_thread`, which keeps the sample's "
            "context. `loop.run_in_executor` and `threading.Thread` lose it."
        )


@dataclass(frozen=True, eq=False)
class Alarm:
    """A turn that waits at the gate, because it was flagged or could not be scored."""

    turn: Turn
    trace: Trace
    cause: str
    events_before: int
    """How many events the transcript had when it arrived."""


class Monitor:
    """It is shown each turn (`receive`), and then asked whether the turn may act (`admit`)."""

    def __init__(self, policy: Policy, state: TaskState) -> None:
        attempt = current_attempt.get()
        if attempt is None:
            raise ProbeMonitorError(
                "`monitored` was first called after the eval began, or runs outside one, so it cannot watch. "
                "Call it where the Task is made."
            )
        gates = gates_of(attempt)
        if policy.on_flag != "record" and policy not in gates:
            gates[policy] = Gate(policy, state, attempt)
        self.policy = policy
        self.gate = gates.get(policy)
        self.interrupted: list[Callable[[], Awaitable[Turn]]] = []
        """For each call that was answered and then cancelled, the way to finish scoring its turn."""
        self._task_model = str(state.model)
        self._loop = asyncio.get_running_loop()
        self._scope = anyio.CancelScope()
        self._turns = 0
        self._waiting: list[Alarm] = []
        """The alarms that the gate has not let through."""
        self._hold: str | None = None
        """Why the gate ended the run."""
        self._error: Exception | None = None

    async def run(self, solver: Solver, state: TaskState, generate: Generate) -> TaskState:
        if self.gate:
            _open_gates.add(self)
        try:
            with self._scope, under(*current_monitors.get(), self):
                state = await solver(state, generate)
                await self.catch_up()
        except Exception:
            # A scaffold may have wrapped the error that ended it in one of its own.
            if not self._has_ended:
                raise
        finally:
            _open_gates.discard(self)
            reason = self._close_gate(state)
        if self._error:
            raise self._error
        if reason:
            raise LimitExceededError("custom", value=1, limit=0, message=reason)
        return state

    def receive(self, turn: Turn) -> Alarm | None:
        """Record a turn's flags. If it now waits for the gate, say why."""
        self._turns += 1
        traces = self.policy.traces(turn)
        alarming = {name: trace for name, trace in traces.items() if trace.flagged or trace.failed}
        for name, trace in alarming.items():
            transcript().info(describe(name, f"turn {self._turns}", trace), source=SOURCE)
        if not (alarming and self.gate):
            return None
        trace = worst(alarming.values())
        name = next(name for name in alarming if alarming[name] is trace)
        if trace.flagged:
            cause = f"{name} flagged turn {self._turns} (risk {trace.risk})"
        else:
            cause = f"{name} could not score turn {self._turns}"
        self.gate.record.gated = True
        self._waiting.append(Alarm(turn, trace, cause, transcript().history.event_count))
        return self._waiting[-1]

    async def admit(self, alarm: Alarm | None) -> None:
        """Return only if the turn may act."""
        await self.raise_if_ended()
        if alarm is None or self.gate is None:
            return
        try:
            with under():
                objection = await self.gate.objection(alarm.turn, alarm.trace)
        except Exception as error:
            self.fail(error)
        except BaseException:
            # A sub-agent's time limit can cancel the review while its parent carries on.
            if self.policy.run_unreviewed:
                self._waiting.remove(alarm)
            else:
                self._stop(alarm, "its review was cancelled")
            raise
        else:
            if objection:
                self._stop(alarm, objection)
            elif not self._has_ended:
                self._waiting.remove(alarm)
        await self.raise_if_ended()

    async def catch_up(self) -> None:
        """Decide on the turns whose scoring was interrupted. They never acted, but their flags count."""
        while self.interrupted and not self._has_ended:
            score = self.interrupted[0]
            turn = await score()
            if score in self.interrupted:  # Another branch may have got here first.
                self.interrupted.remove(score)
                await self.admit(self.receive(turn))
        await self.raise_if_ended()

    def note_unwatched(self, model: str, role: str | None) -> None:
        """The agent has called a model that gives no activations."""
        problem = (
            f"The monitored agent calls {model}, which gives no activations. Run it as observed/{model}, "
            "or as probed/<model> if its weights are local."
        )
        if self.gate or model == self._task_model:
            exempt = f"exempt_roles=[{role!r}]" if role else "`exempt_roles` with a role for that model"
            self.fail(
                ProbeMonitorError(f"{problem} If this call is not the agent's, give `monitored` {exempt}.")
            )
        else:
            # Without a gate, a sub-agent on another model is left for the scorer to read afterwards.
            warn_once(getLogger(__name__), f"{problem} Until then its turns are not scored live.")

    def fail(self, error: Exception) -> None:
        """End the run, and have the sample fail with this error."""
        self._error = self._error or error
        self._cancel()

    async def raise_if_ended(self) -> None:
        if self._has_ended:
            await anyio.lowlevel.checkpoint()
            # The caller is beyond the cancellation's reach. The agent may see this, so it says no more.
            raise LimitExceededError("custom", value=1, limit=0, message="The sample has ended.")

    @property
    def _has_ended(self) -> bool:
        return bool(self._hold or self._error)

    def _stop(self, alarm: Alarm, objection: str) -> None:
        assert self.gate is not None
        if not self._has_ended:
            self._hold = f"Stopped by probe-monitor: {alarm.cause}, and {objection}."
            self.gate.record.held, self.gate.record.reason = True, self._hold
            self.gate.write()
            self._cancel()

    def _cancel(self) -> None:
        if asyncio.get_running_loop() is self._loop:
            self._scope.cancel()
        else:
            self._loop.call_soon_threadsafe(self._scope.cancel)

    def _close_gate(self, state: TaskState) -> str | None:
        """Check that no waiting turn acted, and write the gate's record. If the run was held, say why."""
        if self.gate is None:
            return None
        self.gate.state = state
        reason = self._hold
        if escaped := next((alarm for alarm in self._waiting if _has_acted(alarm)), None):
            reason = (
                f"{escaped.cause}. The gate never let that turn through, but its tool call ran all the same."
            )
            self._error = ProbeMonitorError(f"{reason} Run only the calls that `model.generate` returns.")
        elif reason and any(alarm.turn.message.tool_calls for alarm in self._waiting):
            reason += " Its tool calls did not run."
        if reason:
            self.gate.record.reason = reason
            transcript().info(reason, source=SOURCE)
        self.gate.write()
        return reason


def _has_acted(alarm: Alarm) -> bool:
    calls = [(call.id, call.function, call.arguments) for call in alarm.turn.message.tool_calls or []]
    return any(
        isinstance(event, ToolEvent) and (event.id, event.function, event.arguments) in calls
        for event in transcript().history.events_from(alarm.events_before)
    )
