"""Bare texts with labels: a table, JSON lines, a JSON list, or Dyno's experiment JSON."""

import json
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from probe_monitor.engine.transcript import Episode, Origin, Turn
from probe_monitor.errors import ProbeMonitorError
from probe_monitor.files.json_lines import read_json_lines
from probe_monitor.files.labels import field_value
from probe_monitor.files.tables import MAX_BYTES, read_table

TEXT_NAMES = ("text", "prompt", "statement", "sentence", "content")


def read_text_table(path: Path) -> Iterator[Episode]:
    table = read_table(path, required=[TEXT_NAMES])
    columns = {name: table.texts(name) for name in table.columns if name}
    for row, line in enumerate(table.lines):
        fields = {name: cells[row].lstrip(" ") for name, cells in columns.items()}
        yield _episode(fields, Origin(location=str(path), line=line), line)


def read_text_lines(path: Path) -> Iterator[Episode]:
    for line, row in read_json_lines(path):
        yield _episode(row, Origin(location=str(path), line=line), line)


def read_text_list(path: Path) -> Iterator[Episode]:
    """A list of strings or of objects, alone or under the key `examples`."""
    if path.stat().st_size > MAX_BYTES:
        raise ProbeMonitorError(f"{path} has over {MAX_BYTES:,} bytes. Save it as JSONL, with a row a line.")
    document = _parse(path)
    rows = field_value(document, "examples") if isinstance(document, dict) else document
    if not isinstance(rows, list):
        raise ProbeMonitorError(
            f"{path} is neither an Inspect log nor texts. Give a list `examples` of text and label, "
            "or save chat transcripts as .jsonl."
        )
    for number, row in enumerate(rows, 1):
        yield _episode(row, Origin(location=str(path)), number)


def text_of(row: Any) -> Any:
    """A row's text, or None if it has no such field."""
    if not isinstance(row, Mapping):
        return row
    return next((text for name in TEXT_NAMES if (text := field_value(row, name)) is not None), None)


def _episode(row: Any, origin: Origin, number: int) -> Episode:
    text, fields = text_of(row), row if isinstance(row, Mapping) else {}
    if not isinstance(text, str):
        place = f"line {number}" if origin.line else f"example {number}"
        raise ProbeMonitorError(
            f"{origin.location}, {place}: there is no string `text`. Add one, or drop the row."
        )
    id, group = (
        "" if (v := field_value(fields, name)) is None else str(v).strip() for name in ("id", "group")
    )
    # A cell's line breaks follow the system that saved the file.
    turn = Turn.of_text(text.replace("\r\n", "\n"))
    others = {name: value for name, value in fields.items() if name not in TEXT_NAMES}
    id = id or f"{Path(origin.location).name}:{number}"
    return Episode(id, [turn.message], [turn], origin, group or None, fields=others)


def _parse(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise ProbeMonitorError(f"{path} is not valid JSON in UTF-8: {error}.") from error
