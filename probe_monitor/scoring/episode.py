"""From an episode to its risk: the one path of `probe_scorer`, `scan` and the adapters."""

import asyncio
from collections.abc import Sequence
from dataclasses import dataclass
from weakref import WeakKeyDictionary

from probe_monitor.episodes.episode import Episode, content_text, turn_text
from probe_monitor.episodes.records import OfflineTrace, Reading, live_trace
from probe_monitor.probes.runtime import ProbeFile
from probe_monitor.probes.trace import NOTHING_READABLE, Trace, riskiest_turn
from probe_monitor.probes.watch import Watch
from probe_monitor.scoring.observer import Observer

EPISODES_AT_ONCE = 16
"""Enough to fill a batch. With many more, an episode's keys and values are evicted before its next turn."""

_slots: WeakKeyDictionary[asyncio.AbstractEventLoop, asyncio.Semaphore] = WeakKeyDictionary()


@dataclass(frozen=True)
class Scored:
    """An episode as one probe read it."""

    reading: Reading
    traces: list[Trace]
    """One for each turn."""
    offline: list[OfflineTrace]
    """Those of them that are not in the model events."""


async def score_episode(
    episode: Episode, probe: ProbeFile, observer: Observer, earlier: Sequence[OfflineTrace] = ()
) -> Scored:
    """Use the traces that this probe left live, then any `earlier` ones, and read the turns that remain."""
    live = [live_trace(turn, probe.hash) for turn in episode.turns]
    known = {item.turn: item.trace for item in earlier if not item.trace.failed}
    known |= {index: trace for index, trace in enumerate(live) if trace and not trace.failed}
    if len(known) < len(live):
        async with _slots.setdefault(asyncio.get_running_loop(), asyncio.Semaphore(EPISODES_AT_ONCE)):
            # In order, so that each turn reuses the keys and values of the one before.
            for index, turn in enumerate(episode.turns):
                if index not in known:
                    known[index] = (await observer.read(turn, [Watch(probe)], live=False))[probe.name]
    traces = [known[index] for index in range(len(live))]
    offline = [
        OfflineTrace(turn=index, step=turn.step, event_id=turn.event_id, trace=traces[index])
        for index, turn in enumerate(episode.turns)
        if traces[index] is not live[index]
    ]
    reading = reading_of(
        episode, traces, probe.name, probe.hash, probe.card.threshold, len(traces) - len(offline)
    )
    if metrics := probe.card.metrics:
        reading.benign_quantiles = metrics.benign_quantiles
        reading.benign_episodes = metrics.effective_benign or metrics.benign
    return Scored(reading, traces, offline)


def reading_of(
    episode: Episode, traces: Sequence[Trace], probe: str, probe_hash: str, threshold: float, live_turns: int
) -> Reading:
    """What one probe's traces, one for each turn, come to. `threshold` stands if there are none."""
    reading = Reading(
        score=None,
        probe=probe,
        probe_hash=probe_hash,
        threshold=traces[0].threshold if traces else threshold,
        turns=len(traces),
        live_turns=live_turns,
        characters=_characters(episode),
    )
    index = riskiest_turn(traces)
    if index is None:
        reading.unscored = _why_unscored(traces)
        return reading
    trace, turn = traces[index], episode.turns[index]
    reading.score, reading.threshold = trace.risk, trace.threshold
    reading.step, reading.event_id = turn.step, turn.event_id
    reading.flagged = any(trace.flagged for trace in traces)
    if trace.spread and trace.peak is not None:
        reading.spread = trace.spread[trace.peak]
    return reading


def _why_unscored(traces: Sequence[Trace]) -> str:
    for number, trace in enumerate(traces, 1):
        if trace.failed:
            return f"turn {number} has no score: {trace.unscored or 'it has no tokens'}"
    if traces:
        return f"{NOTHING_READABLE}: its turns are empty or hold only redacted reasoning"
    return f"{NOTHING_READABLE}: the agent took no turn"


def _characters(episode: Episode) -> int:
    messages = [*episode.messages, *(turn.message for turn in episode.turns if turn.step is None)]
    return sum(len(turn_text(m) if m.role == "assistant" else content_text(m)) for m in messages)
