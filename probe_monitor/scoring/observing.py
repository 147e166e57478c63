"""An observer's pass over a population, which leaves the states that an audit learns from in the cache."""

import asyncio
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import TYPE_CHECKING

from probe_monitor.audit.learning.records import episode_state, observer_layers, pool_turn
from probe_monitor.audit.queue.store import ObserverNote
from probe_monitor.concurrency import work_through
from probe_monitor.engine.cluster import Cluster
from probe_monitor.episodes.digests import content_digest
from probe_monitor.episodes.episode import Episode
from probe_monitor.episodes.population import Population
from probe_monitor.errors import ProbeMonitorError
from probe_monitor.probes.card import ModelIdentity
from probe_monitor.probes.folders import without_path
from probe_monitor.scoring.states import State, StateCache, observer_key

if TYPE_CHECKING:
    from probe_monitor.engine.reader import Reader

_EPISODES_PER_BATCH = 32


def note_of(reader: "Reader") -> ObserverNote:
    return ObserverNote(
        model=without_path(reader.checkpoint.identity), dtype=reader.dtype, window=reader.window
    )


def cache_of(note: ObserverNote) -> StateCache:
    return StateCache(observer_key(note.model, note.dtype, note.window, observer_layers(note.model.n_layers)))


def distinct_transcripts(population: Population) -> dict[str, Episode]:
    """An outline for each `content_digest`.

    Scored episodes have not yet been read whole. They are here, so that a fault shows before a model loads.
    """
    distinct, unchecked = {}, {}
    for outline in population.episodes:
        if outline.digest and not outline.score:
            distinct[outline.digest] = outline
        else:
            unchecked[outline.id] = outline
    fetched = population.fetch(list(unchecked.values()))
    return distinct | {content_digest(episode): unchecked[episode.id] for episode in fetched}


def read_states(
    episodes: Iterator[Episode], reader: "Reader", advance: Callable[[int], None], cluster: Cluster | None
) -> None:
    """Each episode's state is in the cache as soon as it is read, so that an interrupted run resumes."""
    cache = cache_of(note_of(reader))

    def finish(digest: str, state: State) -> None:
        cache.put(digest, state)
        advance(1)

    if cluster:
        work = partial(_read_batch, reader.checkpoint.identity, cluster.device, reader.dtype, reader.window)
        for digest, state in cluster.map(work, episodes, _EPISODES_PER_BATCH):
            finish(digest, state)
    else:
        asyncio.run(_read_all(episodes, reader, finish))


async def _read_all(
    episodes: Iterator[Episode], reader: "Reader", finish: Callable[[str, State], object]
) -> None:
    layers = observer_layers(reader.checkpoint.n_layers)

    async def read(episode: Episode) -> None:
        pooled = []
        # In order, so that each turn reuses the keys and values of the one before.
        for turn in episode.turns:
            try:
                activations, _ = await reader.read(turn, layers, logprob=False, live=False)
            except ProbeMonitorError as error:
                raise ProbeMonitorError(f"{episode.where}: {error}") from error
            pooled.append(None if activations is None else pool_turn(activations))
        finish(content_digest(episode), episode_state(episode.turns, pooled))

    await work_through(episodes, read, reader.episodes_at_once)


def _read_batch(
    model: ModelIdentity, device: str, dtype: str, window: int, episodes: Sequence[Episode]
) -> list[tuple[str, State]]:
    from probe_monitor.engine.cluster_reader import open_on_worker

    states: dict[str, State] = {}
    asyncio.run(_read_all(iter(episodes), open_on_worker(model, device, dtype, window), states.__setitem__))
    return list(states.items())
