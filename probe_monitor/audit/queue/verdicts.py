"""Giving, undoing and sharing out verdicts. Nothing is ever deleted from their history."""

import sqlite3
import time

from probe_monitor.episodes.review import Review, Via, now

CLAIM_SECONDS = 150
"""How long an item is kept for a reviewer who has gone quiet."""


def add_review(db: sqlite3.Connection, episode: int, review: Review, via: Via) -> int:
    """Add to an episode's history, and return the entry's number."""
    added = db.execute(
        "INSERT INTO verdicts (episode, via, author, verdict, note, time, tokens, dollars) "
        "VALUES (?, ?, ?, ?, ?, ?, ?, ?)",
        [episode, via, _storable(review.reviewer), *_result(review)],
    )
    assert added.lastrowid
    return added.lastrowid


def settle_review(db: sqlite3.Connection, number: int, review: Review) -> None:
    """Fill in the entry that was made, as a failure, before a model was called."""
    db.execute(
        "UPDATE verdicts SET verdict = ?, note = ?, time = ?, tokens = ?, dollars = ? WHERE number = ?",
        [*_result(review), number],
    )


def withdraw_last(db: sqlite3.Connection, author: str) -> sqlite3.Row | None:
    """Undo the latest verdict that `author` gave on the review page, and return its episode and note."""
    last = db.execute(
        "SELECT number, episode, note FROM verdicts WHERE author = ? AND via = 'page' AND withdrawn IS NULL "
        "ORDER BY number DESC",
        [_storable(author)],
    ).fetchone()
    if last:
        db.execute("UPDATE verdicts SET withdrawn = ? WHERE number = ?", [now(), last["number"]])
    return last


def claim(db: sqlite3.Connection, episode: int, holder: str) -> bool:
    """Keep an item for `holder`, in place of any that they had. False if someone else has it."""
    db.execute("DELETE FROM claims WHERE holder = ? OR expires < ?", [holder, time.time()])
    row = [episode, holder, time.time() + CLAIM_SECONDS]
    return bool(db.execute("INSERT OR IGNORE INTO claims VALUES (?, ?, ?)", row).rowcount)


def next_open(db: sqlite3.Connection, holder: str, after: int = -1) -> int | None:
    """The first episode after a position that needs a verdict, going round, and leaving others' for last."""
    row = db.execute(
        "SELECT episode FROM queue "
        "WHERE episode NOT IN (SELECT episode FROM standing WHERE verdict != 'failed') "
        "ORDER BY episode IN (SELECT episode FROM claims WHERE holder != ? AND expires >= ?), "
        "position <= ?, position LIMIT 1",
        [holder, time.time(), after],
    ).fetchone()
    return row["episode"] if row else None


def _result(review: Review) -> list[object]:
    return [review.verdict, _storable(review.note), review.time, review.tokens, review.dollars]


def _storable(text: str) -> str:
    """JSON can carry half of a surrogate pair, and SQLite cannot."""
    return text.encode(errors="replace").decode()
