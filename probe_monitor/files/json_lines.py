"""JSONL files, a row at a time."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from probe_monitor.errors import ProbeMonitorError

MAX_LINE_BYTES = 256_000_000


def read_json_lines(path: str | Path) -> Iterator[tuple[int, dict[str, Any]]]:
    """Each object with the number of its line. Empty lines are passed over."""
    with open(path, "rb") as file:
        for number, line in enumerate(iter(lambda: file.readline(MAX_LINE_BYTES + 1), b""), 1):
            where = f"{path}, line {number}"
            if len(line) > MAX_LINE_BYTES:
                raise ProbeMonitorError(
                    f"{where}: a line may have {MAX_LINE_BYTES:,} bytes, and this has more."
                )
            try:
                text = line.decode("utf-8-sig").strip()
                row = json.loads(text) if text else None
            except (ValueError, RecursionError) as error:
                raise ProbeMonitorError(
                    f"{where} is not JSON ({error}). Save it as UTF-8, with one whole object on each line."
                ) from error
            if isinstance(row, dict):
                yield number, row
            elif text:
                raise ProbeMonitorError(
                    f"{where} is not a JSON object. Put one object, in braces, on each line."
                )
