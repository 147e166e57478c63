"""Choosing the rest of an audit's ranked lane again, as its verdicts arrive."""

import shlex
import sqlite3
import threading
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from probe_monitor.audit.queue.store import Audit, read_settings
from probe_monitor.audit.sampling.design import choose_again
from probe_monitor.episodes.review import IS_INCIDENT
from probe_monitor.files.audits import transaction

if TYPE_CHECKING:
    from probe_monitor.audit.queue.pool import PoolFile

LARGE = 20_000
"""With more episodes than this, a refit takes too long to wait for after every verdict."""
LAG = 10
"""A large audit starts a refit after each run of this many verdicts, and applies it after the next."""

_MOVABLE = """
lane = 'ranked' AND shown IS NULL AND episode NOT IN (SELECT episode FROM verdicts)
"""
"""The items that the learner may replace: nobody has seen them, and the random lane does not need them."""


class Learner:
    """It does nothing for an audit whose strategy does not learn. Thread-safe."""

    def __init__(self, audit: Audit) -> None:
        self._audit = audit
        self._lock = threading.Lock()
        self._settings = audit.settings()
        self._pool: PoolFile | None = None
        self._prices = np.zeros(0)
        self._applied: dict[int, bool] | None = None
        self._refits = ThreadPoolExecutor(1)
        self._refit: tuple[int, Future[NDArray[np.float64] | None]] | None = None
        """For a large audit, the run of verdicts after which the latest refit began."""
        self._load()

    def note(self) -> str | None:
        """Why an audit that should learn does not."""
        if not self._settings.learns or self._pool or not self.movable():
            return None
        path = shlex.quote(str(self._audit.path))
        return (
            f"This audit has come without its episodes ({path}.pool), so its queue stays as it stands. "
            f"To let it learn again, run the same `allocate` on its logs, with --out {path}."
        )

    def movable(self) -> int:
        """How many items could still be replaced."""
        if not self._settings.learns:
            return 0
        with transaction(self._audit.path) as db:
            return db.execute(f"SELECT count(*) FROM queue WHERE {_MOVABLE}").fetchone()[0]

    def update(self) -> None:
        """Refit on all the verdicts so far, and choose again."""
        with self._lock:
            self._follow_top_up()
            if self._pool and (labels := self._labels()) != self._applied and self.movable():
                self._apply(self._priorities(labels))
                self._applied = labels

    def after_verdict(self) -> None:
        """As `update`, without keeping a reviewer waiting. The result does not depend on timing."""
        if self._pool is None or len(self._prices) <= LARGE:
            self.update()
            return
        with self._lock:
            self._follow_top_up()
            labels = self._labels()
            if self._refit and self._refit[0] == len(labels) // LAG:
                return
            if self._refit:
                self._apply(self._refit[1].result())
            self._refit = len(labels) // LAG, self._refits.submit(self._priorities, labels)

    def _follow_top_up(self) -> None:
        if (settings := self._audit.settings()) != self._settings:
            self._settings, self._applied, self._refit = settings, None, None
            self._load()

    def _load(self) -> None:
        if self._settings.learns:
            from probe_monitor.audit.queue.pool import PoolFile  # It imports scikit-learn, which is slow.

            self._pool = PoolFile.beside(self._audit.path, self._settings.pool)
            with transaction(self._audit.path) as db:
                prices = db.execute("SELECT cost * (NOT paid_live) FROM episodes ORDER BY number")
                self._prices = np.array([price for (price,) in prices], float)

    def _labels(self) -> dict[int, bool]:
        with transaction(self._audit.path) as db:
            rows = db.execute("SELECT episode, verdict FROM standing").fetchall()
        return {episode: IS_INCIDENT[verdict] for episode, verdict in rows if verdict in IS_INCIDENT}

    def _priorities(self, labels: dict[int, bool]) -> NDArray[np.float64] | None:
        from probe_monitor.audit.learning.learner import rank

        assert self._pool
        features = self._pool.features
        if not labels and features.scores.shape[1] == 1:
            return None  # Until there is a verdict, one probe's own order stands.
        priority = rank(features, labels, self._settings.seed)
        # A reviewer could not judge an episode that has no transcript.
        readable = np.full(len(priority), np.nan)
        readable[self._pool.numbers] = priority[self._pool.numbers]
        return readable

    def _apply(self, priority: NDArray[np.float64] | None) -> None:
        assert self._pool
        with transaction(self._audit.path, write=True) as db:
            if priority is None or read_settings(db) != self._settings:
                return
            rows = db.execute(f"SELECT episode, {_MOVABLE} FROM queue ORDER BY position").fetchall()
            queue, movable = np.array([tuple(row) for row in rows], np.int64).reshape(-1, 2).T
            chosen = choose_again(queue, movable > 0, priority, self._prices, self._settings.budget)
            _replace_items(db, queue.tolist(), chosen.tolist(), self._pool)


def _replace_items(db: sqlite3.Connection, old: list[int], new: list[int], pool: "PoolFile") -> None:
    # An episode that leaves the queue must leave no trace in a file that may be passed on.
    db.execute("PRAGMA secure_delete = ON")
    for table in ("transcripts", "queue"):
        db.executemany(f"DELETE FROM {table} WHERE episode = ?", ([number] for number in set(old) - set(new)))
    for number, entry in pool.entries(set(new) - set(old)):
        entry.write(db, number)
    before = {number: position for position, number in enumerate(old)}
    moved = ((position, number) for position, number in enumerate(new) if before.get(number) != position)
    db.executemany("UPDATE queue SET position = ? WHERE episode = ?", moved)
