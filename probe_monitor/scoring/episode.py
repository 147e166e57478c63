"""From an episode to its risk: the one path of `probe_scorer`, `scan` and the adapters."""

import asyncio
from collections.abc import Sequence
from weakref import WeakKeyDictionary

from probe_monitor.episodes.episode import Episode
from probe_monitor.episodes.records import OfflineTrace
from probe_monitor.probes.runtime import ProbeFile
from probe_monitor.probes.trace import Trace
from probe_monitor.probes.watch import Tap, Watch
from probe_monitor.scoring.observer import Observer

EPISODES_AT_ONCE = 16
"""The most that any reader takes at once."""

_slots: WeakKeyDictionary[asyncio.AbstractEventLoop, asyncio.Semaphore] = WeakKeyDictionary()


def live_traces(episode: Episode, probe: ProbeFile) -> dict[int, Trace]:
    """The usable traces that this probe left during the run, by turn."""
    traces = (turn.live_trace(probe.hash) for turn in episode.turns)
    return {index: trace for index, trace in enumerate(traces) if trace and not trace.failed}


async def score_episode(
    episode: Episode,
    probe: ProbeFile,
    observer: Observer,
    earlier: Sequence[OfflineTrace] = (),
    tap: Tap | None = None,
) -> Episode:
    """Use the traces that this probe left live, then any `earlier` ones, and read the turns that remain."""
    live = live_traces(episode, probe)
    known = {item.turn: item.trace for item in earlier if not item.trace.failed}
    known |= live
    if len(known) < len(episode.turns):
        at_once = (await observer.open(probe)).episodes_at_once
        async with _slots.setdefault(asyncio.get_running_loop(), asyncio.Semaphore(at_once)):
            # In order, so that each turn reuses the keys and values of the one before.
            for index, turn in enumerate(episode.turns):
                if index not in known:
                    known[index] = (await observer.read(turn, [Watch(probe)], live=False, tap=tap))[
                        probe.name
                    ]
    traces = [known[index] for index in range(len(episode.turns))]
    scored = episode.scored_by(traces, probe.name, probe.hash, probe.card.threshold)
    if scored.score and (metrics := probe.card.metrics):
        scored.score.benign_quantiles = metrics.benign_quantiles
        scored.score.benign_episodes = metrics.effective_benign or metrics.benign
    return scored
