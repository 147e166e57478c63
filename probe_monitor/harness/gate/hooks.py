"""Where probe-monitor enters Inspect's order of calls. All that relies on that order is in this file.

Importing it wraps `Model.generate` and registers a hook. It is imported by the first `monitored`, `probed/`
or `observed/`, so other evals are untouched.

The gate is a wrapper because no hook can serve as one. Inspect promises only to log a hook's errors. It
skips the usage hook for a turn that trips a limit. And it runs that hook while the call holds a connection,
so a few waiting reviews would stall every sample. An approval policy would replace the user's own.
"""

from collections.abc import Sequence
from contextlib import nullcontext, suppress
from contextvars import ContextVar
from functools import wraps
from typing import Any

from inspect_ai.event import ErrorEvent, ModelEvent
from inspect_ai.hooks import (
    BeforeModelGenerate,
    Hooks,
    ModelUsageData,
    SampleAttemptEnd,
    SampleAttemptStart,
    SampleScoring,
    TaskEnd,
    TaskStart,
    hooks,
)
from inspect_ai.log import transcript
from inspect_ai.model import ChatMessage, ChatMessageUser, Model, ModelOutput, model_origin
from inspect_ai.util import LimitExceededError, suspend_working_limit

from probe_monitor.episodes.turns import is_gated_call
from probe_monitor.errors import ProbeMonitorError
from probe_monitor.harness.gate.attempts import Attempt, RunningTask, current_attempt, episode_key
from probe_monitor.harness.gate.calls import WatchedCall, current_call
from probe_monitor.harness.gate.gate import gates_of
from probe_monitor.harness.gate.ledger import Ledger
from probe_monitor.harness.gate.monitor import Monitor, current_monitors, refuse_unclaimed_call, under
from probe_monitor.harness.gate.watching import BYPASSED, WatchedAPI

_inspect_generate = Model.generate
_is_wrapped = ContextVar("probe_monitor_wrapped", default=False)


@wraps(_inspect_generate)
async def _generate(model: Model, input: str | list[ChatMessage], *args: Any, **kwargs: Any) -> ModelOutput:
    refuse_unclaimed_call()
    around = current_monitors.get()
    monitors = [monitor for monitor in around if model.role not in monitor.policy.exempt_roles]
    for monitor in around:
        await monitor.catch_up()

    # The origin goes into the log, so that an exempt call is not taken for the agent's afterwards either.
    origin = model_origin("helper") if around and not monitors else nullcontext()
    call = WatchedCall(model.api, monitors) if isinstance(model.api, WatchedAPI) else None
    tokens = current_call.set(call), _is_wrapped.set(True)
    try:
        with origin, under(*monitors):
            if call:
                return await _generate_watched(call, model, input, *args, **kwargs)
            return await _generate_unwatched(monitors, model, input, *args, **kwargs)
    finally:
        current_call.reset(tokens[0])
        _is_wrapped.reset(tokens[1])


Model.generate = _generate  # type: ignore[method-assign, assignment]


async def _generate_watched(
    call: WatchedCall, model: Model, input: str | list[ChatMessage], *args: Any, **kwargs: Any
) -> ModelOutput:
    """The turn is in the log, and the connection is free, before the monitors decide on it."""
    assert isinstance(model.api, WatchedAPI)
    # Load the observer now, outside the attempt's timeouts. The provider repeats any error that applies.
    with suppress(ProbeMonitorError), suspend_working_limit():
        await model.api.prepare(model.api.watches(call.monitors))
    start, output = transcript().history.event_count, None
    try:
        output = await _inspect_generate(model, input, *args, **kwargs)
    except Exception:
        # A turn that trips a limit never acts, but its flags count, since a parent agent may carry on.
        await _pass_monitors(call, model, input, start, None)
        raise
    except BaseException:
        call.interrupt()
        raise
    await _pass_monitors(call, model, input, start, output)
    return output


async def _pass_monitors(
    call: WatchedCall, model: Model, input: str | list[ChatMessage], start: int, output: ModelOutput | None
) -> None:
    if not call.reached_provider:
        event = _event_of(model, start, output)
        if event and event.cache == "read":
            answer = output or event.output
            call.answered(event.input, event.tools, answer, event.uuid, call.watches(event))
            event.output.metadata = answer.metadata
        elif output:
            context = [ChatMessageUser(content=input)] if isinstance(input, str) else list(input)
            call.answered(context, (), output, None, call.watches(None))
    await call.pass_monitors()


async def _generate_unwatched(
    monitors: Sequence[Monitor], model: Model, *args: Any, **kwargs: Any
) -> ModelOutput:
    """Who called shows only in the call's event, so the answer is withheld if it proves to be the agent's."""
    if not monitors:
        return await _inspect_generate(model, *args, **kwargs)
    start = transcript().history.event_count
    output = await _inspect_generate(model, *args, **kwargs)
    event = _event_of(model, start, output)
    for monitor in monitors:
        if event is None or is_gated_call(event):
            monitor.note_unwatched(str(model), model.role)
        await monitor.raise_if_ended()
    return output


def _event_of(model: Model, start: int, output: ModelOutput | None) -> ModelEvent | None:
    """A finished call's event, among those of the sample's other branches. A bridge may hold it back."""
    for event in reversed(transcript().history.events_from(start)):
        if not isinstance(event, ModelEvent) or event.pending:
            continue
        same_model = (event.model, event.role) == (str(model), model.role)
        if same_model and (output is None or _message_ids(event.output) == _message_ids(output)):
            return event
    return None


def _message_ids(output: ModelOutput) -> list[str | None]:
    return [choice.message.id for choice in output.choices]


@hooks(name="monitor", description="Follows the samples of monitored agents.")
class MonitorHooks(Hooks):
    def __init__(self) -> None:
        self._tasks: dict[str, RunningTask] = {}

    async def on_task_start(self, data: TaskStart) -> None:
        self._tasks[data.eval_id] = RunningTask(data.spec)

    async def on_task_end(self, data: TaskEnd) -> None:
        self._tasks.pop(data.eval_id, None)

    async def on_sample_attempt_start(self, data: SampleAttemptStart) -> None:
        """It runs in the task from which the solvers are started, so they inherit the attempt."""
        task = self._tasks.get(data.eval_id)
        attempt = Attempt(task, episode_key(data.summary.id, data.summary.epoch)) if task else None
        current_attempt.set(attempt)
        if attempt:
            Ledger(attempt.task.spec.task_id).recall_attempts(attempt.episode)

    async def on_before_model_generate(self, data: BeforeModelGenerate) -> None:
        call = current_call.get()
        if call and data.cache:
            call.api.salt_cache_key(data.config, call.monitors)
        for monitor in current_monitors.get():
            if not _is_wrapped.get():
                monitor.fail(ProbeMonitorError(BYPASSED))
            elif call is None and monitor.gate and any(tool.options for tool in data.tools):
                # A tool with options may be run by the provider, before any answer could be withheld.
                monitor.note_unwatched(data.model_name, None)
            await monitor.raise_if_ended()

    async def on_model_usage(self, data: ModelUsageData) -> None:
        """Scoring here puts the traces into the event before Inspect last copies it to its realtime log."""
        if (call := current_call.get()) and call.turn:
            with suppress(ProbeMonitorError):  # The wrapper meets it again, and can raise it.
                await call.score()

    async def on_sample_scoring(self, data: SampleScoring) -> None:
        """All of the solvers have ended, and no scorer has begun."""
        attempt = current_attempt.get()
        gates = list(gates_of(attempt).values()) if attempt else []
        if not gates or transcript().history.find_last(lambda event: isinstance(event, ErrorEvent)):
            return
        try:
            for gate in gates:
                await gate.settle(others=gates)
        except ProbeMonitorError as error:
            # Inspect lets no other kind of error out of a hook. Here it fails the sample.
            raise LimitExceededError("custom", value=1, limit=0, message=str(error)) from error

    async def on_sample_attempt_end(self, data: SampleAttemptEnd) -> None:
        if attempt := current_attempt.get():
            Ledger(attempt.task.spec.task_id).end_attempt(attempt.episode, failed=data.error is not None)
