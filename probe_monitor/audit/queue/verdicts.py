"""Giving, undoing and sharing out verdicts. Nothing is ever deleted from their history."""

import sqlite3
import time
from collections.abc import Iterable

from probe_monitor.audit.queue.store import read_transcript
from probe_monitor.episodes.review import Review, Via, now

CLAIM_SECONDS = 150
"""How long an item is kept for a reviewer who has gone quiet."""
_IS_OPEN = "episode NOT IN (SELECT episode FROM standing WHERE verdict != 'failed')"
_IS_ELSEWHERE = (
    "coalesce(shown, '') NOT IN ('', :holder) "
    "OR episode IN (SELECT episode FROM claims WHERE holder != :holder AND expires >= :now)"
)
"""The item went out in another sheet, or is open on another page."""


def add_review(db: sqlite3.Connection, episode: int, review: Review, via: Via) -> int:
    """Add to an episode's history, and return the entry's number."""
    if review.step is not None:
        review = review.model_copy(update={"step": _own_step(db, episode, review)})
    added = db.execute(
        "INSERT INTO verdicts (episode, via, author, verdict, note, time, tokens, dollars, step) "
        "VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?)",
        [episode, via, _storable(review.reviewer), *_result(review)],
    )
    assert added.lastrowid
    return added.lastrowid


def settle_review(db: sqlite3.Connection, number: int, review: Review) -> None:
    """Fill in the entry that was made, as a failure, before a model or a function was called."""
    db.execute(
        "UPDATE verdicts SET verdict = ?, note = ?, time = ?, tokens = ?, dollars = ?, step = ? "
        "WHERE number = ?",
        [*_result(review), number],
    )


def withdraw_last(db: sqlite3.Connection, author: str) -> sqlite3.Row | None:
    """Undo the latest verdict that `author` gave on the review page, and return its entry."""
    last = db.execute(
        "SELECT * FROM verdicts WHERE author = ? AND via = 'page' AND withdrawn IS NULL ORDER BY number DESC",
        [_storable(author)],
    ).fetchone()
    if last:
        db.execute("UPDATE verdicts SET withdrawn = ? WHERE number = ?", [now(), last["number"]])
    return last


def claim(db: sqlite3.Connection, episode: int, holder: str) -> bool:
    """Keep an item for `holder`, in place of any that they had. False if someone else has it."""
    mark_shown(db, [episode])
    db.execute("DELETE FROM claims WHERE holder = ? OR expires < ?", [holder, time.time()])
    row = [episode, holder, time.time() + CLAIM_SECONDS]
    return bool(db.execute("INSERT OR IGNORE INTO claims VALUES (?, ?, ?)", row).rowcount)


def mark_shown(db: sqlite3.Connection, episodes: Iterable[int], sheet: str = "") -> None:
    """Note that reviewers may have seen some items, so that no learner replaces them."""
    query = "UPDATE queue SET shown = coalesce(nullif(?, ''), shown, '') WHERE episode = ?"
    db.executemany(query, ((sheet, episode) for episode in episodes))


def take_for_sheet(db: sqlite3.Connection, sheet: str, count: int) -> list[int]:
    """The best items that need a verdict, for a sheet of this name.

    Those that the same sheet held come first, and those that are out with someone else come last.
    """
    rows = db.execute(
        f"SELECT episode FROM queue WHERE {_IS_OPEN} "
        f"ORDER BY shown IS NOT :holder, {_IS_ELSEWHERE}, position LIMIT :count",
        {"holder": sheet, "now": time.time(), "count": count},
    )
    episodes = [episode for (episode,) in rows]
    mark_shown(db, episodes, sheet)
    return episodes


def untried(db: sqlite3.Connection) -> list[int]:
    """The episodes that have neither a verdict nor a failed review, in the queue's order."""
    tried = "SELECT episode FROM verdicts WHERE withdrawn IS NULL"
    rows = db.execute(f"SELECT episode FROM queue WHERE episode NOT IN ({tried}) ORDER BY position")
    return [episode for (episode,) in rows]


def next_open(db: sqlite3.Connection, holder: str, after: int = -1) -> int | None:
    """The first episode after a position that needs a verdict, going round, and leaving others' for last."""
    row = db.execute(
        f"SELECT episode FROM queue WHERE {_IS_OPEN} "
        f"ORDER BY {_IS_ELSEWHERE}, position <= :after, position LIMIT 1",
        {"holder": holder, "now": time.time(), "after": after},
    ).fetchone()
    return row["episode"] if row else None


def _own_step(db: sqlite3.Connection, episode: int, review: Review) -> int | None:
    """The marked turn's index in this audit's transcript. A gate's lacks the attempts that failed."""
    if (transcript := read_transcript(db, episode)) is None:
        return None
    if review.step_event_id:
        return next((s for s in transcript.steps if transcript.event_id(s) == review.step_event_id), None)
    return review.step if review.step in transcript.steps else None


def _result(review: Review) -> list[object]:
    return [review.verdict, _storable(review.note), review.time, review.tokens, review.dollars, review.step]


def _storable(text: str) -> str:
    """JSON can carry half of a surrogate pair, and SQLite cannot."""
    return text.encode(errors="replace").decode()
