"""What must outlive a task's retries: its spent reviews, and the flags of its failed attempts.

The log cannot serve: a retry starts a new one, and drops most events of the attempts that failed.
`eval_retry` and `eval_set` keep a task's id, so each id has a SQLite file in the user's state folder.
"""

import json
import sqlite3
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from hashlib import sha256

from inspect_ai.log import transcript

from probe_monitor.audit.sampling.pacing import BudgetEntry, LiveBudget
from probe_monitor.episodes.notices import SOURCE
from probe_monitor.episodes.records import ATTEMPT_SOURCE
from probe_monitor.episodes.turns import failed_attempt
from probe_monitor.files.locations import state_folder

_RECALLED = "**An earlier attempt failed.** Its flags and verdicts still count."
_SCHEMA = """
PRAGMA synchronous = OFF;
CREATE TABLE IF NOT EXISTS entries (gate TEXT, kind TEXT, episode TEXT, score REAL, paid INTEGER);
CREATE TABLE IF NOT EXISTS attempts (episode TEXT, json TEXT);
BEGIN IMMEDIATE;
"""


class Ledger:
    """One task's file, which every process that runs the task shares."""

    def __init__(self, task_id: str) -> None:
        self._path = state_folder() / "ledgers-1" / f"{sha256(task_id.encode()).hexdigest()[:24]}.db"
        self._replayed: dict[str, int] = {}
        """For each gate, the last row that its budget has seen."""

    def enter(self, gate: str, budget: LiveBudget, decide: Callable[[], BudgetEntry]) -> bool:
        """Make a decision with all earlier ones in view, and write it down. True if it grants a review.

        A review is written down before it starts, so no crash or retry can pay for it again.
        """
        with self._transaction() as db:
            self._replay(db, gate, budget)
            entry = decide()
            row = db.execute("INSERT INTO entries VALUES (?, ?, ?, ?, ?)", [gate, *entry]).lastrowid
        budget.record(entry)
        self._replayed[gate] = row or 0
        return entry.paid

    def end_attempt(self, episode: str, failed: bool) -> None:
        """Keep the flags and verdicts of a failed attempt, until one succeeds."""
        if failed and (kept := failed_attempt(transcript().events)):
            stored = kept.model_dump_json(exclude_none=True, fallback=str)
            with self._transaction() as db:
                db.execute("INSERT INTO attempts VALUES (?, ?)", [episode, stored])
        elif not failed and self._path.exists():
            with self._transaction() as db:
                db.execute("DELETE FROM attempts WHERE episode = ?", [episode])

    def recall_attempts(self, episode: str) -> None:
        """Put what was kept of failed attempts into the new attempt's transcript."""
        if not self._path.exists():
            return
        with self._transaction() as db:
            rows = list(db.execute("SELECT json FROM attempts WHERE episode = ? ORDER BY rowid", [episode]))
        for (stored,) in rows:
            transcript().info(_RECALLED, source=SOURCE)
            transcript().info(json.loads(stored), source=ATTEMPT_SOURCE)

    def _replay(self, db: sqlite3.Connection, gate: str, budget: LiveBudget) -> None:
        query = "SELECT rowid, kind, episode, score, paid FROM entries WHERE gate = ? AND rowid > ?"
        for row, kind, episode, score, paid in db.execute(query, [gate, self._replayed.get(gate, 0)]):
            budget.record(BudgetEntry(kind, episode, score, bool(paid)))
            self._replayed[gate] = row

    @contextmanager
    def _transaction(self) -> Iterator[sqlite3.Connection]:
        self._path.parent.mkdir(0o700, parents=True, exist_ok=True)
        with closing(sqlite3.connect(self._path, timeout=30, isolation_level=None)) as db:
            db.executescript(_SCHEMA)
            yield db
            db.execute("COMMIT")
