"""Reading an audit: its settings, its episodes and its queue."""

import json
import os
import sqlite3
from collections.abc import Iterable
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path
from typing import Literal

from pydantic import BaseModel, ValidationError

from probe_monitor.audit.queue.database import check_audit, damaged, transaction
from probe_monitor.audit.sampling.budget import Unit
from probe_monitor.episodes.population import ProbeNote
from probe_monitor.episodes.transcript import Source, Transcript
from probe_monitor.errors import ProbeMonitorError
from probe_monitor.files.locations import is_url

Via = Literal["page", "import", "model", "live"]


def now() -> str:
    return datetime.now(UTC).isoformat(timespec="seconds")


class Round(BaseModel):
    budget: float
    """The total, with that of all earlier rounds."""
    time: str


class Settings(BaseModel):
    seed: int
    strategy: str
    unit: Unit
    price: float | None = None
    """Dollars for a million tokens, if that is how the costs were reckoned."""
    inputs: list[str]
    """What the scores were read from: URLs, or paths relative to the folder of the audit."""
    rounds: list[Round]
    top_ups: int = 0
    """How many rounds were added after verdicts were in."""
    probes: list[ProbeNote] = []

    @property
    def budget(self) -> float:
        return self.rounds[-1].budget


@dataclass(frozen=True)
class Verdict:
    number: int
    episode: int
    verdict: str
    author: str
    via: Via
    note: str
    time: str
    tokens: int | None
    dollars: float | None
    withdrawn: str | None
    """When it was undone."""


@dataclass(frozen=True)
class Item:
    """An episode in the queue, as reviewers may know it: without its lane."""

    episode: int
    position: int
    id: str
    score: float | None
    cost: float
    task: str | None
    model: str | None
    group: str | None
    source: Source | None
    history: list[Verdict]
    standing: Verdict | None

    @property
    def verdict(self) -> str | None:
        return self.standing.verdict if self.standing else None

    @property
    def is_open(self) -> bool:
        """It still needs a reviewer."""
        return self.verdict in (None, "failed")


class Audit:
    """An audit's file. Any number of threads and processes may use one at once."""

    def __init__(self, path: str | Path) -> None:
        self.path = Path(path)
        check_audit(self.path)
        try:
            self.settings()
        except ValidationError as error:
            raise damaged(self.path, "its settings cannot be read") from error

    def settings(self) -> Settings:
        with transaction(self.path) as db:
            return read_settings(db)

    def items(self) -> list[Item]:
        """The queue, in the order to review it."""
        with transaction(self.path) as db:
            return read_items(db)

    def transcript(self, item: Item) -> Transcript | None:
        """None if the scores came without transcripts."""
        with transaction(self.path) as db:
            row = db.execute("SELECT json FROM transcripts WHERE episode = ?", [item.episode]).fetchone()
        try:
            return Transcript.model_validate(json.loads(row["json"])) if row else None
        except ValueError as error:
            raise damaged(self.path, f"the transcript of {item.id!r} cannot be read") from error

    def with_transcript(self) -> set[int]:
        """The episodes whose transcripts it holds."""
        with transaction(self.path) as db:
            return {row["episode"] for row in db.execute("SELECT episode FROM transcripts")}

    def require_transcripts(self, items: Iterable[Item]) -> None:
        held = self.with_transcript()
        if item := next((item for item in items if item.episode not in held), None):
            raise ProbeMonitorError(
                f"{self.path} holds no transcript for {item.id!r}. Allocate from Inspect logs, "
                "from the output of `scan`, or from a table with a `text` column. "
                "If a scanned file was missing, put it back and run the same `allocate` again."
            )

    def sources(self) -> set[str]:
        """The files that it was made from."""
        locations = {item.source.location for item in self.items() if item.source}
        return set(map(self.locate, {*locations, *self.settings().inputs}))

    def locate(self, location: str) -> str:
        """Where a file that the audit names is, seen from the working directory."""
        return location if is_url(location) else os.path.relpath(self.path.parent / location)


def read_settings(db: sqlite3.Connection) -> Settings:
    return Settings.model_validate_json(db.execute("SELECT json FROM settings").fetchone()["json"])


def read_items(db: sqlite3.Connection, episode: int | None = None) -> list[Item]:
    """The whole queue, or one episode's item."""
    where, values = ("", []) if episode is None else ("WHERE episode = ?", [episode])
    histories: dict[int, list[Verdict]] = {}
    for row in db.execute(f"SELECT * FROM verdicts {where} ORDER BY number", values):
        histories.setdefault(row["episode"], []).append(Verdict(**row))
    standing = {
        row["episode"]: Verdict(**row) for row in db.execute(f"SELECT * FROM standing {where}", values)
    }
    rows = db.execute(
        "SELECT episode, position, id, score, cost, task, model, split_group, source "
        f"FROM queue JOIN episodes ON number = episode {where} ORDER BY position",
        values,
    )
    return [
        Item(
            **{name: row[name] for name in ("episode", "position", "id", "score", "cost", "task", "model")},
            group=row["split_group"],
            source=Source(**json.loads(row["source"])) if row["source"] else None,
            history=histories.get(row["episode"], []),
            standing=standing.get(row["episode"]),
        )
        for row in rows
    ]
