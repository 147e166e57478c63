"""The check that every command makes of its output, before any work."""

import os
from collections.abc import Iterable
from pathlib import Path

from probe_monitor.errors import ProbeMonitorError
from probe_monitor.files.locations import is_url

SQLITE_HEADER = b"SQLite format 3\0"


def check_output(out: str | Path, inputs: Iterable[str | Path] = (), may_be_audit: bool = False) -> None:
    """Stop if `out` could not be written, or would replace one of `inputs` or an audit."""
    refuse_url(out)
    path = Path(out).expanduser().absolute()
    folder = next(parent for parent in path.parents if parent.exists())
    if not folder.is_dir() or not os.access(folder, os.W_OK):
        raise ProbeMonitorError(f"Cannot write {out}: {folder} is not a folder that you can write to.")
    if not path.is_file():
        return
    if any(Path(source).exists() and path.samefile(source) for source in inputs):
        raise ProbeMonitorError(f"{out} is one of this command's inputs. Choose another --out.")
    with open(path, "rb") as file:
        if not may_be_audit and file.read(len(SQLITE_HEADER)) == SQLITE_HEADER:
            raise ProbeMonitorError(
                f"{out} holds an audit or another database, which would be lost. Choose another --out."
            )


def refuse_url(out: str | Path) -> None:
    if is_url(out):
        scheme = str(out).partition(":/")[0]
        raise ProbeMonitorError(
            f"Cannot write to a URL ({scheme}://). Give a local path, and upload the result afterwards."
        )
