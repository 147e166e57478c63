"""Activation probes that watch Inspect AI agents token by token.

Names load on first use: Inspect imports this package on every eval, whatever the model.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from probe_monitor.errors import ProbeMonitorError
    from probe_monitor.probes.trace import Trace

_HOMES = {
    "ProbeMonitorError": "errors",
    "Trace": "probes.trace",
}

__all__ = [
    "ProbeMonitorError",
    "Trace",
]


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
