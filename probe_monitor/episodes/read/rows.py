"""The rows of a table, of JSON lines or of a JSON list, before it is known what they hold."""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from probe_monitor.episodes.episode import Origin
from probe_monitor.episodes.read.kinds import kind_of
from probe_monitor.errors import ProbeMonitorError
from probe_monitor.files.json_lines import read_json_lines
from probe_monitor.files.labels import field_value
from probe_monitor.files.tables import MAX_BYTES, read_table

TEXT_NAMES = ("text", "prompt", "statement", "sentence", "content")


@dataclass(frozen=True)
class Row:
    values: dict[str, Any]
    origin: Origin
    number: int
    """Its line, or its place in a JSON list, from 1."""

    @property
    def place(self) -> str:
        return f"{'line' if self.origin.line else 'example'} {self.number}"

    def error(self, cause: object) -> ProbeMonitorError:
        return ProbeMonitorError(f"{self.origin.location}, {self.place}: {cause}")


def read_rows(path: Path) -> Iterator[Row]:
    kind = kind_of(path)
    if kind == "json":
        return _list_rows(path)
    lines = read_json_lines(path) if kind == "json lines" else _table_lines(path)
    return (Row(values, Origin(location=str(path), line=line), line) for line, values in lines)


def _table_lines(path: Path) -> Iterator[tuple[int, dict[str, str]]]:
    table = read_table(path, required=[TEXT_NAMES])
    columns = {name: table.texts(name) for name in table.columns if name}
    for row, line in enumerate(table.lines):
        # A cell's line breaks follow the system that saved the file.
        yield line, {name: cells[row].lstrip(" ").replace("\r\n", "\n") for name, cells in columns.items()}


def _list_rows(path: Path) -> Iterator[Row]:
    """A list of strings or of objects, alone or under the key `examples`."""
    if path.stat().st_size > MAX_BYTES:
        raise ProbeMonitorError(f"{path} has over {MAX_BYTES:,} bytes. Save it as JSONL, with a row a line.")
    try:
        document = json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise ProbeMonitorError(f"{path} is not valid JSON in UTF-8: {error}.") from error
    items = field_value(document, "examples") if isinstance(document, dict) else document
    if not isinstance(items, list):
        raise ProbeMonitorError(
            f"{path} is neither an Inspect log nor texts or transcripts. Give a list of objects that each "
            "have `text` or `messages`, alone or under the key `examples`."
        )
    for number, item in enumerate(items, 1):
        yield Row(item if isinstance(item, dict) else {"text": item}, Origin(location=str(path)), number)
