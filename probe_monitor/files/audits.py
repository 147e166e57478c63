"""Opening an audit's SQLite file, with errors that say what to do."""

import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path

from probe_monitor.errors import ProbeMonitorError, check_format
from probe_monitor.files.outputs import SQLITE_HEADER

AUDIT_FORMAT = 2
APPLICATION_ID = b"PrMo"
BUSY_SECONDS = 30


def is_audit(path: str | Path) -> bool:
    return has_application_id(path, APPLICATION_ID)


def has_application_id(path: str | Path, application_id: bytes) -> bool:
    """Whether a file starts as a SQLite database of this kind does."""
    if not Path(path).is_file():
        return False
    with open(path, "rb") as file:
        header = file.read(72)
    return header.startswith(SQLITE_HEADER) and header[68:] == application_id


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


def no_transcript(path: Path, episode_id: str) -> ProbeMonitorError:
    return ProbeMonitorError(
        f"{path} holds no transcript for {episode_id!r}. Allocate from Inspect logs, "
        "from the output of `scan`, or from a table with a `text` column. "
        "If a scanned file was missing, put it back and run the same `allocate` again."
    )


@contextmanager
def transaction(path: Path, write: bool = False, schema: str = "") -> Iterator[sqlite3.Connection]:
    """All of the block is on disk when it ends, or none of it. With `schema`, the file is new.

    SQLite's default rollback journal is kept, so that between transactions the one file is the whole audit.
    """
    uri = f"{path.absolute().as_uri()}?mode={'rwc' if schema else 'rw'}"
    try:
        with closing(sqlite3.connect(uri, BUSY_SECONDS, isolation_level=None, uri=True)) as db:
            db.row_factory = sqlite3.Row
            db.executescript(schema)
            db.execute("BEGIN IMMEDIATE" if write else "BEGIN")
            if write and not schema:
                _migrate(db)
            yield db
            db.execute("COMMIT")
    except sqlite3.DatabaseError as error:
        raise _explain(path, error) from error


def _migrate(db: sqlite3.Connection) -> None:
    """Version 2 only adds columns, so version 1 is read as it is, and changes when it is first written to."""
    if db.execute("PRAGMA user_version").fetchone()[0] == 1:
        db.execute("ALTER TABLE queue ADD COLUMN shown TEXT")
        db.execute("ALTER TABLE queue ADD COLUMN fields TEXT")
        db.execute("ALTER TABLE verdicts ADD COLUMN step INTEGER")
        db.execute("PRAGMA user_version = 2")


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
