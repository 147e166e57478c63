"""Reading an audit: its settings, its episodes and its queue."""

import json
import os
import sqlite3
from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, NamedTuple

from pydantic import BaseModel, ValidationError

from probe_monitor.audit.queue.concern import shown_fields
from probe_monitor.audit.sampling.budget import Unit
from probe_monitor.audit.sampling.strategies import LEARN
from probe_monitor.episodes.episode import Episode, Origin
from probe_monitor.episodes.review import DEFAULT_CONCERN, Review
from probe_monitor.episodes.score import EpisodeScore
from probe_monitor.episodes.transcript import Transcript, value_text
from probe_monitor.files.audits import check_audit, damaged, no_transcript, transaction
from probe_monitor.files.locations import is_url
from probe_monitor.probes.card import ModelIdentity
from probe_monitor.probes.metrics import BENIGN_PERCENTILES


class ProbeNote(BaseModel):
    """The probe that gave the scores."""

    name: str
    hash: str
    benign_quantiles: dict[float, float] = {}
    """For some shares of the benign episodes that it was calibrated on, the risk below which they lay."""
    benign_episodes: int = 0

    @staticmethod
    def of(score: EpisodeScore) -> "ProbeNote":
        shares = [percentile / 100 for percentile in BENIGN_PERCENTILES]
        return ProbeNote(
            name=score.probe,
            hash=score.probe_hash,
            benign_quantiles=dict(zip(shares, score.benign_quantiles or (), strict=False)),
            benign_episodes=score.benign_episodes or 0,
        )


class ObserverNote(BaseModel):
    """The model that read the transcripts for the learner."""

    model: ModelIdentity
    dtype: str
    window: int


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
    columns: list[str] = []
    """Each probe, table and scorer whose scores it has."""
    observer: ObserverNote | None = None
    pool: str | None = None
    """If its strategy learns, the id of the file that holds the episodes to choose from."""
    concern: str | None = None
    """What counts as an incident. None is the default."""
    show: list[str] = []
    """The fields that reviewers may see."""

    @property
    def concern_text(self) -> str:
        return self.concern or DEFAULT_CONCERN

    @property
    def learns(self) -> bool:
        return self.strategy == LEARN.name

    @property
    def budget(self) -> float:
        return self.rounds[-1].budget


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
    source: Origin | None
    fields: dict[str, Any]
    """Those that the audit shows."""
    history: list[Review]
    standing: Review | None

    @property
    def verdict(self) -> str | None:
        return self.standing.verdict if self.standing else None

    @property
    def step(self) -> int | None:
        """The turn that its verdict marks."""
        return self.standing.step if self.standing else None

    @property
    def is_known(self) -> bool:
        """It came with a verdict that was given elsewhere."""
        return any(given.via == "known" for given in self.history)

    def field_texts(self) -> dict[str, str]:
        return {name: value_text(value) for name, value in self.fields.items()}

    @property
    def is_open(self) -> bool:
        """It still needs a reviewer."""
        return self.verdict in (None, "failed")


class QueueEntry(NamedTuple):
    """What is written for an episode when it joins the queue."""

    group: str | None
    source: str | None
    transcript: str | None
    fields: str | None

    @staticmethod
    def of(outline: Episode, fetched: Episode | None, folder: Path, show: Sequence[str]) -> "QueueEntry":
        """`fetched` has its transcript, if it has one. `folder` is the audit's."""
        source = None
        if origin := outline.origin:
            source = json.dumps(stored_source(origin) | {"location": relative(origin.location, folder)})
        fields = shown_fields(show, outline, fetched)
        if fetched is None:
            return QueueEntry(None, source, None, fields)
        transcript = json.dumps(Transcript.of(fetched).model_dump(exclude_defaults=True))
        return QueueEntry(fetched.group, source, transcript, fields)

    def write(self, db: sqlite3.Connection, episode: int) -> None:
        db.execute(
            "INSERT INTO queue (episode, position, lane, split_group, source, fields) "
            "VALUES (?, 0, 'ranked', ?, ?, ?) ON CONFLICT (episode) DO UPDATE "
            "SET split_group = excluded.split_group, source = excluded.source, fields = excluded.fields",
            [episode, self.group, self.source, self.fields],
        )
        if self.transcript:
            db.execute("INSERT OR REPLACE INTO transcripts VALUES (?, ?)", [episode, self.transcript])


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
            return read_transcript(db, item.episode, self.path)

    def with_transcript(self) -> set[int]:
        """The episodes whose transcripts it holds."""
        with transaction(self.path) as db:
            return {row["episode"] for row in db.execute("SELECT episode FROM transcripts")}

    def require_transcripts(self, items: Iterable[Item]) -> None:
        held = self.with_transcript()
        if item := next((item for item in items if item.episode not in held), None):
            raise no_transcript(self.path, item.id)

    def sources(self) -> set[str]:
        """The files that it was made from."""
        locations = {item.source.location for item in self.items() if item.source}
        return set(map(self.locate, {*locations, *self.settings().inputs}))

    def locate(self, location: str) -> str:
        """Where a file that the audit names is, seen from the working directory."""
        return location if is_url(location) else os.path.relpath(self.path.parent / location)


def read_settings(db: sqlite3.Connection) -> Settings:
    return Settings.model_validate_json(db.execute("SELECT json FROM settings").fetchone()["json"])


def read_transcript(
    db: sqlite3.Connection, episode: int, audit: str | Path = "The audit"
) -> Transcript | None:
    row = db.execute(
        "SELECT id, json FROM transcripts JOIN episodes ON number = episode WHERE episode = ?", [episode]
    ).fetchone()
    return Transcript.read(row["json"], Path(audit), row["id"]) if row else None


def read_steps(db: sqlite3.Connection, episode: int) -> list[int]:
    """The steps of an episode that a reviewer may mark."""
    transcript = read_transcript(db, episode)
    return transcript.steps if transcript else []


def read_items(db: sqlite3.Connection, episode: int | None = None) -> list[Item]:
    """The whole queue, or one episode's item."""
    where, values = ("", []) if episode is None else ("WHERE episode = ?", [episode])
    histories: dict[int, list[Review]] = {}
    for row in db.execute(f"SELECT * FROM verdicts {where} ORDER BY number", values):
        histories.setdefault(row["episode"], []).append(_review(row))
    standing = {row["episode"]: _review(row) for row in db.execute(f"SELECT * FROM standing {where}", values)}
    rows = db.execute(
        "SELECT queue.*, id, score, cost, task, model "
        f"FROM queue JOIN episodes ON number = episode {where} ORDER BY position",
        values,
    )
    return [
        Item(
            **{name: row[name] for name in ("episode", "position", "id", "score", "cost", "task", "model")},
            group=row["split_group"],
            source=Origin(**json.loads(row["source"])) if row["source"] else None,
            fields=json.loads(dict(row).get("fields") or "{}"),  # Version 1 has no such column.
            history=histories.get(row["episode"], []),
            standing=standing.get(row["episode"]),
        )
        for row in rows
    ]


def stored_source(origin: Origin) -> dict[str, Any]:
    """An origin as an audit and its exports hold it. The task and the model have columns of their own."""
    return {name: value for name, value in asdict(origin).items() if name not in ("task", "model")}


def relative(location: str, folder: Path) -> str:
    """An audit is handed on, so it holds no absolute path."""
    local = location.removeprefix("file://")
    return location if is_url(local) else Path(os.path.relpath(local, folder)).as_posix()


def _review(row: sqlite3.Row) -> Review:
    return Review(reviewer=row["author"], **row)
