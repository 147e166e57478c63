"""Which sample and which monitors a model call belongs to. Tools, sub-agents and bridges inherit both."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from inspect_ai.log import EvalSpec
from inspect_ai.model import model_origin
from inspect_ai.util import message_limit, suspend_limits

from probe_monitor.errors import ProbeMonitorError

if TYPE_CHECKING:
    from probe_monitor.harness.gate.desk import ReviewDesk
    from probe_monitor.harness.gate.gate import Gate
    from probe_monitor.harness.gate.monitor import Monitor
    from probe_monitor.harness.gate.policy import Policy


@dataclass
class RunningTask:
    spec: EvalSpec
    desks: dict[str, list["ReviewDesk"]] = field(default_factory=dict)
    """One for each gate, listed under its probes and budget."""


@dataclass
class Attempt:
    """One attempt at one sample. `retry_on_error` makes several."""

    task: RunningTask
    episode: str
    """As `episode_key` gives it."""
    gates: dict["Policy", "Gate"] = field(default_factory=dict)


current_attempt: ContextVar[Attempt | None] = ContextVar("probe_monitor_attempt", default=None)
current_monitors: ContextVar[tuple["Monitor", ...]] = ContextVar("probe_monitor_monitors", default=())
"""Outermost first."""
open_gates: set["Monitor"] = set()
"""The monitors in this process that are running a solver behind a gate."""


def episode_key(sample_id: str | int, epoch: int) -> str:
    return f"{sample_id}:{epoch}"


@contextmanager
def under(*monitors: "Monitor") -> Iterator[None]:
    """Make calls under these monitors and no others."""
    token = current_monitors.set(monitors)
    try:
        yield
    finally:
        current_monitors.reset(token)


@contextmanager
def reviewing() -> Iterator[None]:
    """Make calls that are not the agent's: unwatched, and not charged to its limits."""
    with under(), model_origin("helper"), suspend_limits(), message_limit(None):
        yield


def refuse_unclaimed_call() -> None:
    """A call that has lost its sample's context could be a gated agent's, and no gate would see it."""
    if open_gates and current_attempt.get() is None:
        raise ProbeMonitorError(
            "A model was called from outside any sample while a gate is open, so the call cannot be gated. "
            "If the agent runs in a thread, start it with `asyncio.to_thread`, which keeps the sample's "
            "context. `loop.run_in_executor` and `threading.Thread` lose it."
        )
