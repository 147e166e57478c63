"""A random sample of an audit's population, with transcripts, whatever the learner chose for review."""

from dataclasses import dataclass

import numpy as np

from probe_monitor.audit.queue.pool import PoolFile
from probe_monitor.audit.queue.store import Audit, QueueEntry
from probe_monitor.episodes.episode import Episode
from probe_monitor.episodes.read.audits import stored_episode
from probe_monitor.files.audits import transaction

_NOT_CHOSEN_BY_LEARNER = """
SELECT episode, split_group, source, json, in_pool
FROM queue JOIN episodes ON number = episode JOIN transcripts USING (episode)
WHERE draw IS NOT NULL OR NOT in_pool ORDER BY episode
"""
"""The random lane, and the episodes that were settled before it was drawn."""


@dataclass(frozen=True)
class PopulationSample:
    episodes: list[Episode]
    """Without their verdicts."""
    weights: list[float]
    """How many episodes of the population each stands for."""
    population: int
    has_pool: bool
    """If not, the sample is the random lane, and is empty if that is."""


def sample_population(audit: Audit, size: int, seed: int) -> PopulationSample:
    """Up to `size` episodes from the pool file or, if the audit has come without it, its random lane."""
    with transaction(audit.path) as db:
        outlines = {row["number"]: row for row in db.execute("SELECT number, id, task, model FROM episodes")}
    pool = PoolFile.beside(audit.path, audit.settings().pool)
    episodes, weights = [], []
    for number, entry, weight in _from_pool(pool, size, seed) if pool else _from_lane(audit):
        stored = {"split_group": entry.group, "source": entry.source, "json": entry.transcript}
        episodes.append(stored_episode(audit.path, {**outlines[number], **stored}))
        weights.append(weight)
    return PopulationSample(episodes, weights, len(outlines), pool is not None)


def _from_pool(pool: PoolFile, size: int, seed: int) -> list[tuple[int, QueueEntry, float]]:
    numbers = sorted(np.random.default_rng(seed).permutation(sorted(pool.numbers))[:size].tolist())
    return [(number, entry, len(pool.numbers) / len(numbers)) for number, entry in pool.entries(numbers)]


def _from_lane(audit: Audit) -> list[tuple[int, QueueEntry, float]]:
    with transaction(audit.path) as db:
        rows = db.execute(_NOT_CHOSEN_BY_LEARNER).fetchall()
        (in_pool,) = db.execute("SELECT sum(in_pool) FROM episodes").fetchone()
    drawn = sum(row["in_pool"] for row in rows)
    if not drawn:
        return []
    return [
        (number, QueueEntry(group, source, transcript, None), in_pool / drawn if is_drawn else 1.0)
        for number, group, source, transcript, is_drawn in rows
    ]
