"""The file beside a learning audit that holds what the learner may choose from.

It has every episode's features and transcript, so that a new choice never waits for a log to be read. It is
kept apart so that the audit, which is passed on, stays small and holds only the episodes that were chosen.
"""

import io
import json
import uuid
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path

import numpy as np

from probe_monitor.audit.learning.features import PoolFeatures, pool_features
from probe_monitor.audit.learning.learner import rank
from probe_monitor.audit.learning.records import NO_RECORD, EpisodeRecord, episode_record
from probe_monitor.audit.queue.store import QueueEntry
from probe_monitor.audit.sampling.plan import Ranker
from probe_monitor.episodes.episode import Episode
from probe_monitor.episodes.population import Population
from probe_monitor.errors import ProbeMonitorError, check_format
from probe_monitor.files.atomic import replacing
from probe_monitor.files.audits import has_application_id, transaction

POOL_FORMAT = 1
_APPLICATION_ID = b"PrMp"
_SCHEMA = f"""
PRAGMA application_id = {int.from_bytes(_APPLICATION_ID)};
PRAGMA user_version = {POOL_FORMAT};
CREATE TABLE about (id TEXT NOT NULL);
CREATE TABLE features (name TEXT NOT NULL, part BLOB NOT NULL);
CREATE TABLE episodes (number INTEGER PRIMARY KEY, entry BLOB NOT NULL);
"""
_ROWS_A_PART = 16_384

Recorder = Callable[[Iterator[Episode]], Iterable[tuple[Episode, EpisodeRecord]]]
"""Gives each episode with what the learner keeps of it, in any order."""


def record_words(episodes: Iterator[Episode]) -> Iterator[tuple[Episode, EpisodeRecord]]:
    """The recorder that runs no model."""
    return ((episode, episode_record(episode)) for episode in episodes)


def ranker_for(population: Population, recorder: Recorder | None) -> Ranker:
    """The learner that an audit of these episodes would have, with nothing written."""
    recorded = (recorder or record_words)(population.fetch(population.episodes))
    by_id = {episode.id: record for episode, record in recorded}
    records = [by_id.get(episode.id, NO_RECORD) for episode in population.episodes]
    return partial(rank, pool_features(records, population.score_columns()))


def pool_path(audit: Path) -> Path:
    return audit.with_name(f"{audit.name}.pool")


def check_pool_path(audit: Path) -> None:
    path = pool_path(audit)
    if path.exists() and not has_application_id(path, _APPLICATION_ID):
        raise ProbeMonitorError(f"{path} exists, and is not an audit's pool. Choose another --out.")


def write_pool(
    audit: Path, population: Population, recorder: Recorder | None, show: Sequence[str]
) -> "PoolFile":
    """Read every transcript once. By default the learner keeps only their words."""
    path = pool_path(audit)
    numbers = {episode.id: number for number, episode in enumerate(population.episodes)}
    records, pool_id = [NO_RECORD] * len(numbers), uuid.uuid4().hex
    with (
        replacing(path, like=audit) as scratch,
        transaction(scratch, write=True, schema=_SCHEMA) as db,
    ):
        for episode, record in (recorder or record_words)(population.fetch(population.episodes)):
            number = numbers[episode.id]
            records[number] = record
            entry = QueueEntry.of(population.episodes[number], episode, audit.parent, show)
            db.execute(
                "INSERT INTO episodes VALUES (?, ?)", [number, zlib.compress(json.dumps(entry).encode())]
            )
        for name, array in pool_features(records, population.score_columns()).arrays().items():
            parts = np.array_split(array, len(array) // _ROWS_A_PART + 1) if array.ndim else [array]
            db.executemany("INSERT INTO features VALUES (?, ?)", ((name, _saved(part)) for part in parts))
        db.execute("INSERT INTO about VALUES (?)", [pool_id])
    return PoolFile(path, pool_id)


@dataclass(frozen=True)
class PoolFile:
    path: Path
    id: str
    """By which its audit knows it."""

    @staticmethod
    def beside(audit: Path, pool_id: str | None) -> "PoolFile | None":
        """None if the file is missing, or is another audit's."""
        path = pool_path(audit)
        if not has_application_id(path, _APPLICATION_ID):
            return None
        with transaction(path) as db:
            check_format(str(path), db.execute("PRAGMA user_version").fetchone()[0], POOL_FORMAT)
            (found,) = db.execute("SELECT id FROM about").fetchone()
        return PoolFile(path, found) if found == pool_id else None

    @cached_property
    def features(self) -> PoolFeatures:
        parts: dict[str, list[np.ndarray]] = {}
        with transaction(self.path) as db:
            for name, part in db.execute("SELECT name, part FROM features ORDER BY rowid"):
                parts.setdefault(name, []).append(np.load(io.BytesIO(part)))
        joined = {name: np.concatenate(each) if each[0].ndim else each[0] for name, each in parts.items()}
        return PoolFeatures.from_arrays(joined)

    @cached_property
    def numbers(self) -> list[int]:
        """The episodes that have a transcript."""
        with transaction(self.path) as db:
            return [number for (number,) in db.execute("SELECT number FROM episodes")]

    def entries(self, numbers: Iterable[int]) -> Iterator[tuple[int, QueueEntry]]:
        with transaction(self.path) as db:
            for number in numbers:
                (entry,) = db.execute("SELECT entry FROM episodes WHERE number = ?", [number]).fetchone()
                yield number, QueueEntry(*json.loads(zlib.decompress(entry)))


def _saved(array: np.ndarray) -> bytes:
    buffer = io.BytesIO()
    np.save(buffer, array)
    return buffer.getvalue()
