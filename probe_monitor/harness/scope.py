"""Which monitors a model call is made under. It reaches tools, sub-agents, forks and bridges."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TYPE_CHECKING

from inspect_ai.model import GenerateConfig, model_origin
from inspect_ai.util import suspend_limits

if TYPE_CHECKING:
    from probe_monitor.harness.monitor import Monitor

_SALT = "probe_monitor"

_monitors: ContextVar[tuple["Monitor", ...]] = ContextVar("probe_monitor_monitors", default=())
_reviewing = ContextVar("probe_monitor_reviewing", default=False)


def active_monitors() -> tuple["Monitor", ...]:
    """Outermost first."""
    return _monitors.get()


def is_reviewing() -> bool:
    return _reviewing.get()


@contextmanager
def under(*monitors: "Monitor") -> Iterator[None]:
    """Make calls under these monitors and no others."""
    token = _monitors.set(monitors)
    try:
        yield
    finally:
        _monitors.reset(token)


@contextmanager
def reviewing() -> Iterator[None]:
    """Make calls that are not the agent's: unwatched, and not charged to its limits."""
    token = _reviewing.set(True)
    try:
        with under(), model_origin("helper"), suspend_limits():
            yield
    finally:
        _reviewing.reset(token)


def add_salt(config: GenerateConfig) -> None:
    """Keep Inspect's cache from answering with a turn that was watched in another way, or not at all."""
    salt = [
        f"{watch.probe.name} {watch.probe.hash} {watch.threshold} {monitor.on_flag}"
        for monitor in active_monitors()
        for watch in monitor.watches
    ]
    config.extra_body = (config.extra_body or {}) | {_SALT: salt}


def without_salt(config: GenerateConfig) -> GenerateConfig:
    if _SALT not in (config.extra_body or {}):
        return config
    rest = {key: value for key, value in (config.extra_body or {}).items() if key != _SALT}
    return config.model_copy(update={"extra_body": rest or None})
