"""The SQLite file behind an audit: its schema, and transactions whose failures say what to do."""

import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path

from probe_monitor.errors import ProbeMonitorError, check_format
from probe_monitor.files.outputs import SQLITE_HEADER

AUDIT_FORMAT = 1
APPLICATION_ID = b"PrMo"
BUSY_SECONDS = 30

SCHEMA = f"""
PRAGMA application_id = {int.from_bytes(APPLICATION_ID)};
PRAGMA user_version = {AUDIT_FORMAT};
CREATE TABLE settings (json TEXT NOT NULL);
CREATE TABLE episodes (
    number INTEGER PRIMARY KEY,
    id TEXT NOT NULL UNIQUE,
    score REAL,
    cost REAL NOT NULL,
    task TEXT,
    model TEXT,
    flagged INTEGER,
    monitored TEXT,
    paid_live INTEGER NOT NULL,
    in_pool INTEGER NOT NULL,
    draw INTEGER,
    probability REAL NOT NULL
);
CREATE TABLE queue (
    episode INTEGER PRIMARY KEY REFERENCES episodes,
    position INTEGER NOT NULL,
    lane TEXT NOT NULL,
    split_group TEXT,
    source TEXT
);
CREATE TABLE transcripts (episode INTEGER PRIMARY KEY REFERENCES queue, json TEXT NOT NULL);
CREATE TABLE verdicts (
    number INTEGER PRIMARY KEY,
    episode INTEGER NOT NULL REFERENCES queue,
    verdict TEXT NOT NULL CHECK (verdict IN ('incident', 'clean', 'unsure', 'failed')),
    author TEXT NOT NULL,
    via TEXT NOT NULL,
    note TEXT NOT NULL,
    time TEXT NOT NULL,
    tokens INTEGER,
    dollars REAL,
    withdrawn TEXT
);
CREATE INDEX verdicts_by_episode ON verdicts (episode);
CREATE TABLE claims (
    episode INTEGER PRIMARY KEY REFERENCES queue,
    holder TEXT NOT NULL,
    expires REAL NOT NULL
);
CREATE VIEW standing AS SELECT * FROM verdicts WHERE number = (
    SELECT number FROM verdicts AS other WHERE other.episode = verdicts.episode AND withdrawn IS NULL
    ORDER BY verdict = 'failed', number DESC LIMIT 1
);
"""
"""An episode's standing verdict is its latest that was not withdrawn. A failure never displaces a verdict."""


def is_audit(path: str | Path) -> bool:
    """Whether a file starts as an audit does."""
    if not Path(path).is_file():
        return False
    with open(path, "rb") as file:
        header = file.read(72)
    return header.startswith(SQLITE_HEADER) and header[68:] == APPLICATION_ID


def check_audit(path: Path) -> None:
    """Refuse a file that is missing, foreign, damaged or from a later release."""
    if not path.exists():
        raise ProbeMonitorError(f"There is no audit at {path}. Make one with `probe-monitor allocate`.")
    if not is_audit(path):
        raise ProbeMonitorError(
            f"{path} is not an audit, or its start is damaged. Audits come from `probe-monitor allocate`."
        )
    with transaction(path) as db:
        check_format(str(path), db.execute("PRAGMA user_version").fetchone()[0], AUDIT_FORMAT)
        if (result := db.execute("PRAGMA quick_check(1)").fetchone()[0]) != "ok":
            raise damaged(path, result.splitlines()[-1])


def damaged(path: Path, cause: object) -> ProbeMonitorError:
    return ProbeMonitorError(
        f"{path} is damaged ({cause}). Restore a copy, or allocate again with the same seed into a new file "
        "and import an export of its verdicts."
    )


@contextmanager
def transaction(path: Path, write: bool = False, create: bool = False) -> Iterator[sqlite3.Connection]:
    """All of the block is on disk when it ends, or none of it.

    SQLite's default rollback journal is kept, so that between transactions the one file is the whole audit.
    """
    uri = f"{path.absolute().as_uri()}?mode={'rwc' if create else 'rw'}"
    try:
        with closing(sqlite3.connect(uri, BUSY_SECONDS, isolation_level=None, uri=True)) as db:
            db.row_factory = sqlite3.Row
            if create:
                db.executescript(SCHEMA)
            db.execute("BEGIN IMMEDIATE" if write else "BEGIN")
            yield db
            db.execute("COMMIT")
    except sqlite3.DatabaseError as error:
        raise _explain(path, error) from error


def _explain(path: Path, error: sqlite3.DatabaseError) -> ProbeMonitorError:
    code = getattr(error, "sqlite_errorcode", 0) & 0xFF
    if code in (sqlite3.SQLITE_FULL, sqlite3.SQLITE_IOERR):
        fix = "The disk may be full: free some space, and try again."
    elif code == sqlite3.SQLITE_BUSY:
        fix = f"Another program has held it for {BUSY_SECONDS} seconds: close that, and try again."
    elif code in (sqlite3.SQLITE_READONLY, sqlite3.SQLITE_CANTOPEN):
        fix = "Check that it is still there, and that you may write to it and to its folder."
    else:
        return damaged(path, error)
    return ProbeMonitorError(f"Cannot use {path}: {error}. Nothing in it was changed. {fix}")
