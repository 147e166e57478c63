"""Which attempt at which sample is running. Its tools, sub-agents and bridges inherit it."""

from contextvars import ContextVar
from dataclasses import dataclass

from inspect_ai.log import EvalSpec


@dataclass(eq=False)
class RunningTask:
    spec: EvalSpec


@dataclass(eq=False)
class Attempt:
    """One attempt at one sample. `retry_on_error` makes several."""

    task: RunningTask
    episode: str
    """As `episode_key` gives it."""


current_attempt: ContextVar[Attempt | None] = ContextVar("probe_monitor_attempt", default=None)


def episode_key(sample_id: str | int, epoch: int) -> str:
    return f"{sample_id}:{epoch}"
