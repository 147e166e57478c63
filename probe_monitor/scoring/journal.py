"""The rows of a scan in progress, kept apart from the output so that no part passes for the whole."""

import json
import os
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, BinaryIO

from filelock import FileLock, Timeout

from probe_monitor.episodes.read.scans import ScanRow, read_scan_row
from probe_monitor.errors import ProbeMonitorError
from probe_monitor.files.atomic import replacing, touch_like


class Journal:
    """Rows in the order that they finish. Only their places in the file stay in memory. Thread-safe."""

    def __init__(self, file: BinaryIO, finished: BinaryIO | None) -> None:
        self._file = file
        self._lock = threading.Lock()
        self._places: dict[int, int] = {}
        self._earlier = {
            row["digest"]: (source, offset)
            for source in (finished, file)
            if source
            for offset, row in _rows(source)
        }

    def earlier(self, digest: str) -> ScanRow | None:
        """The row that an interrupted or finished scan wrote for the same transcript, probe and settings."""
        if digest not in self._earlier:
            return None
        with self._lock:
            line = _line_at(*self._earlier[digest])
        return read_scan_row(json.loads(line))

    def add(self, place: int, row: ScanRow) -> None:
        line = row.to_json()
        with self._lock:
            # The newline before it closes any line that a crash cut short.
            self._places[place] = self._file.seek(0, os.SEEK_END) + 1
            self._file.write(f"\n{line}\n".encode())
            self._file.flush()

    def write_in_order(self, out: Path) -> None:
        with replacing(out) as scratch, scratch.open("wb") as file:
            file.writelines(_line_at(self._file, self._places[place]) for place in sorted(self._places))


@contextmanager
def open_journal(out: Path) -> Iterator[Journal]:
    """If the block succeeds, its rows become `out`. If not, they wait in `<out>.partial` for the next run."""
    partial = out.with_name(f"{out.name}.partial")
    out.parent.mkdir(parents=True, exist_ok=True)
    with ExitStack() as stack:
        try:
            stack.enter_context(FileLock(out.with_name(f".{out.name}.lock"), blocking=False))
        except Timeout as error:
            raise ProbeMonitorError(
                f"Another scan is writing {out}. Wait for it, or choose another --out."
            ) from error
        finished = stack.enter_context(out.open("rb")) if out.exists() else None
        if finished and out.stat().st_size and next(_rows(finished), None) is None:
            raise ProbeMonitorError(f"{out} exists and is not the output of a scan. Choose another --out.")
        touch_like(partial, out)
        journal = Journal(stack.enter_context(partial.open("a+b")), finished)
        try:
            yield journal
        except BaseException:
            if not partial.stat().st_size:
                partial.unlink()
            raise
        journal.write_in_order(out)
        partial.unlink()


def finished_rows(out: Path) -> Iterator[dict[str, Any]]:
    with out.open("rb") as file:
        yield from (row for _, row in _rows(file))


def _rows(file: BinaryIO) -> Iterator[tuple[int, dict[str, Any]]]:
    """Each whole row, with its offset."""
    offset = file.seek(0)
    for line in file:
        try:
            row = json.loads(line)
        except ValueError:
            row = None
        if isinstance(row, dict) and "digest" in row and "probe_hash" in row:
            yield offset, row
        offset += len(line)


def _line_at(file: BinaryIO, offset: int) -> bytes:
    file.seek(offset)
    return file.readline()
