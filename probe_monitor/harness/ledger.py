"""A task's live budget on disk. Each review is written down before it starts, so no retry can pay it again.

The log cannot serve: a retry starts a new one, and drops the events of the attempts that failed.
"""

import json
import os
from collections.abc import Callable, Sequence
from contextlib import suppress
from hashlib import sha256
from pathlib import Path

import platformdirs
from filelock import FileLock

from probe_monitor.audit.pacing import Entry, LiveBudget


class Ledger:
    """A budget that every process running one task shares."""

    def __init__(self, path: Path, budget: LiveBudget) -> None:
        path.parent.mkdir(parents=True, exist_ok=True)
        self.budget = budget
        self._path = path
        self._lock = FileLock(path.with_suffix(".lock"))
        self._read_to = 0

    def enter(self, decide: Callable[[LiveBudget], Entry]) -> bool:
        """Make a decision with all earlier ones in view, and write it down. True if it grants a review."""
        with self._lock, self._path.open("a+b") as file:
            file.seek(self._read_to)
            for line in file:
                # A line cut short by a crash or a full disk granted nothing.
                with suppress(ValueError):
                    self.budget.record(Entry(*json.loads(line)))
            self._read_to = file.tell()
            entry = decide(self.budget)
            file.write(f"\n{json.dumps(entry)}".encode())
            file.flush()
            self.budget.record(entry)
            self._read_to = file.tell()
        return entry.paid


def open_ledger(task_id: str, probes: Sequence[str], reviews: int, episodes: Sequence[str]) -> Ledger:
    """The ledger of one gate in one task. `eval_retry` and `eval_set` keep a task's id."""
    folder = Path(os.environ.get("PROBE_MONITOR_CACHE") or platformdirs.user_state_dir("probe-monitor"))
    name = sha256(json.dumps([task_id, sorted(probes)]).encode()).hexdigest()[:24]
    return Ledger(folder / "budgets-1" / f"{name}.jsonl", LiveBudget(reviews, episodes, seed=task_id))
