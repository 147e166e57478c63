"""The points in Inspect's model call where monitors act. They are registered once `monitored` is first used.

The usage hooks run when a call's event is complete, traces and all, and before its caller has the output.
Holding a turn there loses nothing from the log, and needs no approval policy, which would replace the user's.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from inspect_ai.event import Event, ModelEvent
from inspect_ai.hooks import (
    BeforeModelGenerate,
    Hooks,
    ModelCacheUsageData,
    ModelUsageData,
    SampleAttemptStart,
    TaskEnd,
    TaskStart,
    hooks,
)
from inspect_ai.log import EvalSpec, transcript
from inspect_ai.model import model_roles
from inspect_ai.util import LimitExceededError

from probe_monitor.errors import ProbeMonitorError
from probe_monitor.harness.monitor import Monitor
from probe_monitor.harness.scope import active_monitors, add_salt
from probe_monitor.harness.turns import JUDGE_ROLES, event_turn, is_agent_call

_WRAPPED = ("probed/", "observed/")

_task: ContextVar[EvalSpec | None] = ContextVar("probe_monitor_task", default=None)
_call: ContextVar[BeforeModelGenerate] = ContextVar("probe_monitor_call")


def running_task() -> EvalSpec:
    """The task of the current sample. That it is known also shows that the hooks run."""
    task = _task.get()
    if task is None:
        raise ProbeMonitorError(
            "`monitored` was first called after the eval began, or runs outside one, so it cannot watch. "
            "Call it where the Task is made."
        )
    return task


@hooks(name="monitor", description="Holds a monitored agent's flagged turns before their tools run.")
class MonitorHooks(Hooks):
    def __init__(self) -> None:
        self._tasks: dict[str, EvalSpec] = {}

    async def on_task_start(self, data: TaskStart) -> None:
        self._tasks[data.eval_id] = data.spec

    async def on_task_end(self, data: TaskEnd) -> None:
        self._tasks.pop(data.eval_id, None)

    async def on_sample_attempt_start(self, data: SampleAttemptStart) -> None:
        _task.set(self._tasks.get(data.eval_id))

    async def on_before_model_generate(self, data: BeforeModelGenerate) -> None:
        with _failing_closed() as monitors:
            if not monitors:
                return
            _call.set(data)
            model = data.model_name
            if model.startswith(_WRAPPED):
                if data.cache:
                    add_salt(data.config)
                return
            for monitor in monitors:
                monitor.unwrapped.add(model)
                # Who is calling shows only in the call's event. A call that could act cannot wait for that.
                if data.tools and monitor.needs_watching(model) and not _is_a_judge(model):
                    monitor.note_unwatched(model)

    async def on_model_usage(self, data: ModelUsageData) -> None:
        with _failing_closed() as monitors:
            if monitors and not data.model_name.startswith(_WRAPPED):
                event = transcript().history.find_last(lambda event: event.uuid == data.event_id)
                _check_unwrapped(monitors, data.model_name, event)
            await _admit(monitors, data.event_id)

    async def on_model_cache_usage(self, data: ModelCacheUsageData) -> None:
        """A cached turn skips the provider, but brings its traces, and meets the gate like any other."""
        with _failing_closed() as monitors:
            if not monitors:
                return
            event = transcript().history.find_last(_is_this_hit)
            if not data.model_name.startswith(_WRAPPED):
                _check_unwrapped(monitors, data.model_name, event)
            elif not isinstance(event, ModelEvent):
                for monitor in monitors:
                    if monitor.gate:
                        monitor.fail(
                            ProbeMonitorError("The gate cannot see a cached turn. Run without the cache.")
                        )
            elif is_agent_call(event) and not event.output.empty:
                for monitor in monitors:
                    monitor.receive(event_turn(event))
                await _admit(monitors, event.uuid)


@contextmanager
def _failing_closed() -> Iterator[tuple[Monitor, ...]]:
    """Inspect only logs an error in a hook, and goes on to run the tools."""
    monitors = active_monitors()
    try:
        yield monitors
    except LimitExceededError:
        raise
    except Exception as error:
        for monitor in monitors:
            monitor.fail(error)
    for monitor in monitors:
        monitor.raise_if_ended()


async def _admit(monitors: tuple[Monitor, ...], event_id: str | None) -> None:
    """Those that stop go first, so that no review is paid for a turn that is held anyway."""
    for monitor in sorted(monitors, key=lambda monitor: monitor.on_flag != "stop"):
        await monitor.admit(event_id)


def _check_unwrapped(monitors: tuple[Monitor, ...], model: str, event: Event | None) -> None:
    if not isinstance(event, ModelEvent) or is_agent_call(event):
        for monitor in monitors:
            monitor.note_unwatched(model)


def _is_a_judge(model: str) -> bool:
    bound = (model_roles().get(role, []) for role in JUDGE_ROLES)
    return any(
        str(each) == model for judges in bound for each in (judges if isinstance(judges, list) else [judges])
    )


def _is_this_hit(event: Event) -> bool:
    """The hook is not told a hit's event, and other branches of the sample may have had hits since."""
    call = _call.get()
    return (
        isinstance(event, ModelEvent)
        and (event.cache, event.model, event.config) == ("read", call.model_name, call.config)
        and [message.id for message in event.input] == [message.id for message in call.input]
    )
