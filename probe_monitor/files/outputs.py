"""The check that every command makes of its output, before any work."""

import os
from collections.abc import Iterable
from pathlib import Path

from probe_monitor.errors import ProbeMonitorError
from probe_monitor.files.locations import is_url

SQLITE_HEADER = b"SQLite format 3\0"


def check_output(
    out: str | Path | None,
    inputs: Iterable[str | Path | None] = (),
    may_be_audit: bool = False,
    suffix: str = "",
) -> None:
    """Stop if `out` could not be written, would replace one of `inputs` or an audit, or lacks `suffix`."""
    if out is None:
        return
    refuse_url(out)
    path = Path(out).expanduser().absolute()
    folder = next(parent for parent in path.parents if parent.exists())
    if not folder.is_dir() or not os.access(folder, os.W_OK):
        raise ProbeMonitorError(f"Cannot write {out}: {folder} is not a folder that you can write to.")
    if path.is_file():
        if any(Path(source).exists() and path.samefile(source) for source in filter(None, inputs)):
            raise ProbeMonitorError(f"{out} is one of this command's inputs. Choose another --out.")
        with open(path, "rb") as file:
            if not may_be_audit and file.read(len(SQLITE_HEADER)) == SQLITE_HEADER:
                raise ProbeMonitorError(
                    f"{out} holds an audit or another database, which would be lost. Choose another --out."
                )
    if suffix and (path.suffix.lower() != suffix or path.is_dir()):
        raise ProbeMonitorError(f"{out} is not the name of a {suffix} file. Give one that ends in {suffix}.")


def refuse_url(out: str | Path) -> None:
    if is_url(out):
        scheme = str(out).partition(":/")[0]
        raise ProbeMonitorError(
            f"Cannot write to a URL ({scheme}://). Give a local path, and upload the result afterwards."
        )
