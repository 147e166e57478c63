"""Relative paths, which Inspect's changes of directory would otherwise break."""

import os
from pathlib import Path

from probe_monitor.errors import ProbeMonitorError

_IMPORTED_IN = Path.cwd()
"""Inspect loads this package as it starts, which is usually before it changes directory."""


def find_file(path: str | Path) -> Path:
    """A file beside the task, or else from where the command was typed.

    Inspect moves to a task or scorer file's folder while it loads the file. A path written in that file is
    meant from there, and one given with `-T` or `-S` is meant from the shell's folder.
    """
    path = Path(path).expanduser()
    here = Path.cwd()
    launched = _IMPORTED_IN if here != _IMPORTED_IN else Path(os.environ.get("PWD", here))
    beside, typed = (here / path).resolve(), (launched / path).resolve()
    if beside.is_file() and typed.is_file() and beside != typed and beside.read_bytes() != typed.read_bytes():
        raise ProbeMonitorError(f"{path} could be {beside} or {typed}, which differ. Give the full path.")
    return beside if beside.exists() or not typed.exists() else typed
