"""A probe as a ControlArena monitor. ControlArena is an extra, so it is imported only when one is made."""

from pathlib import Path
from typing import Any

from inspect_ai.agent import Agent, AgentState
from inspect_ai.tool import Tool

from probe_monitor.episodes.episode import turns_of
from probe_monitor.episodes.notices import describe
from probe_monitor.harness.paths import find_file
from probe_monitor.probes.runtime import load_probe
from probe_monitor.probes.watch import Watch
from probe_monitor.scoring.observer import Observer


def probe_control_monitor(probe: str | Path, **observer: Any) -> Agent:
    """A monitor whose suspicion score is the risk of the policy's latest turn.

    A protocol needs a number, so a turn that cannot be scored gets 1, with `score_parsed` false.

    Args:
        probe: The probe's ONNX file.
        **observer: `model`, `device`, `dtype` and `window`, as for `probe_scorer`.
    """
    from control_arena.monitor import MonitorResponse, monitor

    watch, reader = Watch(load_probe(find_file(probe))), Observer(**observer)

    async def suspicion(state: AgentState, tools: list[Tool]) -> MonitorResponse:
        trace = (await reader.read(turns_of(state.messages)[-1], [watch]))[watch.probe.name]
        return MonitorResponse(
            suspicion_score=1.0 if trace.risk is None else trace.risk,
            reason=describe(watch.probe.name, "the latest turn", trace),
            score_parsed=trace.risk is not None,
        )

    return monitor(suspicion)
