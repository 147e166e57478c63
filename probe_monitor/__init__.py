"""Activation probes that watch Inspect AI agents token by token.

Names load on first use: Inspect imports this package on every eval, whatever the model.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from probe_monitor.audit.sampling.plan import AuditPlan, allocate
    from probe_monitor.audit.sampling.strategies import Strategy
    from probe_monitor.errors import ProbeMonitorError
    from probe_monitor.harness.gate.monitored import monitored
    from probe_monitor.harness.scorer.control_arena import probe_control_monitor
    from probe_monitor.harness.scorer.metrics import probe_metrics
    from probe_monitor.harness.scorer.probe_scorer import probe_scorer
    from probe_monitor.harness.scorer.scout import probe_scanner
    from probe_monitor.probes.trace import Trace
    from probe_monitor.review.live import ReviewRequest
    from probe_monitor.training.ensemble import ProbeEnsemble
    from probe_monitor.training.probe import Probe

_HOMES = {
    "AuditPlan": "audit.sampling.plan",
    "Probe": "training.probe",
    "ProbeEnsemble": "training.ensemble",
    "ProbeMonitorError": "errors",
    "Strategy": "audit.sampling.strategies",
    "ReviewRequest": "review.live",
    "Trace": "probes.trace",
    "allocate": "audit.sampling.plan",
    "monitored": "harness.gate.monitored",
    "probe_control_monitor": "harness.scorer.control_arena",
    "probe_metrics": "harness.scorer.metrics",
    "probe_scanner": "harness.scorer.scout",
    "probe_scorer": "harness.scorer.probe_scorer",
}

__all__ = [
    "AuditPlan",
    "Probe",
    "ProbeEnsemble",
    "ProbeMonitorError",
    "ReviewRequest",
    "Strategy",
    "Trace",
    "allocate",
    "monitored",
    "probe_control_monitor",
    "probe_metrics",
    "probe_scanner",
    "probe_scorer",
]


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
