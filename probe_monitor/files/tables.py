"""CSV and TSV tables, as people and spreadsheets save them."""

import csv
import io
import math
import re
import unicodedata
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Literal, TextIO

from probe_monitor.errors import ProbeMonitorError

MAX_BYTES = 1_000_000_000
MAX_ROWS = 5_000_000
HEADER_WITHIN = 50
"""How many rows may lie above the header."""

_SEPARATORS = ",;\t|"
_HEADER_CHARACTERS = 200_000
_MARKDOWN_FENCE = ["```"]
_SAVE_AS = 'Save the file as "CSV UTF-8".'
_UNDECODED = re.compile("[\udc80-\udcff]")
_MISSING = {"", "-", "na", "n/a", "#n/a", "nan", "null", "none"}
_ORNAMENTS = str.maketrans("\u2212", "-", " '\u2019$€£¥")
_PLAIN = re.compile(r"-?\d{1,99}(?:\.\d*)?")
_SPELLINGS = {
    mark: re.compile(rf"[+-]?(?:[1-9]\d{{0,2}}(?:[{other}]\d{{3}})+|\d*)(?:[{mark}]\d*)?(?:e[+-]?\d+)?")
    for mark, other in (".,", ",.")
}


def column_name(header: str) -> str:
    """The name by which a column is known, whatever its case and spacing: `Risk score ` is `risk_score`."""
    return re.sub(r"[\s_-]+", "_", unicodedata.normalize("NFKC", header).strip("\ufeff \t'\"").casefold())


def parse_number(text: str, decimal: Literal[".", ","] = ".") -> float | None:
    """A number as people write it (`1,200.5`, `12%`, `$0.30`), or None for a blank or `NA`.

    Raises:
        ValueError: If it is no finite number with that decimal mark.
    """
    if decimal == "." and _PLAIN.fullmatch(text):
        return float(text)
    plain = unicodedata.normalize("NFKC", text).translate(_ORNAMENTS).strip().lower()
    if plain in _MISSING:
        return None
    digits = plain.removesuffix("%")
    if _SPELLINGS[decimal].fullmatch(digits):
        number = float(digits.replace("," if decimal == "." else ".", "").replace(decimal, "."))
        if math.isfinite(number):
            return number if digits == plain else number / 100
    raise ValueError(f"{text!r} is not a number")


@dataclass(frozen=True)
class Table:
    """The rows under a header, without the empty ones."""

    location: str
    separator: str
    columns: list[str]
    """Each as `column_name` gives it."""
    lines: list[int]
    """The line of the file on which each row starts."""
    rows: list[list[str]]
    """Each has a cell for every column."""

    def find(self, *names: str) -> str | None:
        """The first of `names` that is a column."""
        return next((name for name in map(column_name, names) if name in self.columns), None)

    def error(self, row: int, message: str) -> ProbeMonitorError:
        """An error that names the line of a row."""
        return ProbeMonitorError(f"{self.location}, line {self.lines[row]}: {message}")

    def texts(self, column: str) -> list[str]:
        """A column's cells, as they stand."""
        if self.columns.count(column) > 1:
            raise ProbeMonitorError(f"{self.location} has more than one column {column!r}. Keep one.")
        index = self.columns.index(column)
        cells = [row[index] for row in self.rows]
        for row, cell in enumerate(cells):
            if not cell.isascii() and _UNDECODED.search(cell):
                raise self.error(row, f"the {column} is not UTF-8 text. {_SAVE_AS}")
        return cells

    def numbers(self, column: str) -> list[float | None]:
        """A column's numbers, None where one is missing. The whole column settles the decimal mark."""
        cells = self.texts(column)
        points = _readable(cells, ".")
        may_use_commas = self.separator == ";" or any("," in cell for cell in cells)
        if len(points) == len(cells) and not may_use_commas:
            return points
        commas = _readable(cells, ",")
        best = max(points, commas, key=len)
        if (row := len(best)) < len(cells):
            raise self.error(row, f"the {column} {cells[row]!r} is not a number written like those above it.")
        if len(points) == len(commas) and points != commas:
            row = next(row for row in range(len(cells)) if points[row] != commas[row])
            raise self.error(
                row,
                f"the {column} {cells[row]!r} could be {points[row]:g} or {commas[row]:g}. "
                "Write it with no thousands separator, or with four decimals.",
            )
        return best


def read_table(path: str | Path, required: Sequence[str | Sequence[str]]) -> Table:
    """Read a table, whatever its separator and whatever lies above its header.

    Args:
        path: A UTF-8 file.
        required: The columns that mark the header. Each is a name, or names of which one will do.
    """
    if (size := Path(path).stat().st_size) > MAX_BYTES:
        raise ProbeMonitorError(f"{path} has {size:,} bytes, and a table may have {MAX_BYTES:,}. Split it.")
    with _open(path) as file:
        separator, header_line, header = _find_header(str(path), file.read(_HEADER_CHARACTERS), required)
        file.seek(0)
        for _ in range(header_line):
            file.readline()
        table = Table(str(path), separator, [column_name(cell) for cell in header], [], [])
        reader, line = csv.reader(file, delimiter=separator, strict=True), header_line + 1
        try:
            for cells in reader:
                if any(map(str.strip, cells)) and cells not in (header, _MARKDOWN_FENCE):
                    _add_row(table, line, cells)
                line = header_line + reader.line_num + 1
        except csv.Error as error:
            raise ProbeMonitorError(
                f"{path}, line {line}: a quoted cell does not end where it should ({error}). "
                'Close the quote, and write a quote inside a cell as "".'
            ) from error
    return table


def has_header(path: str | Path, required: Sequence[str | Sequence[str]]) -> bool:
    """Whether `read_table` would find these columns."""
    with _open(path) as file:
        try:
            _find_header(str(path), file.read(_HEADER_CHARACTERS), required)
        except ProbeMonitorError:
            return False
    return True


def _open(path: str | Path) -> TextIO:
    csv.field_size_limit(MAX_BYTES)
    return open(path, encoding="utf-8-sig", errors="surrogateescape", newline="")


def _add_row(table: Table, line: int, cells: list[str]) -> None:
    width = len(table.columns)
    if len(table.rows) == MAX_ROWS:
        raise ProbeMonitorError(
            f"{table.location} is too long: a table may have {MAX_ROWS:,} rows. Split it."
        )
    table.lines.append(line)
    table.rows.append(cells if len(cells) == width else (cells + [""] * width)[:width])
    if len(cells) > width and any(map(str.strip, cells[width:])):
        raise table.error(
            -1,
            f"the row has {len(cells)} cells and the header {width}. "
            f"Put quotes around any cell that holds {table.separator!r}.",
        )


def _find_header(
    location: str, start: str, required: Sequence[str | Sequence[str]]
) -> tuple[str, int, list[str]]:
    """The separator, the line on which the header ends, and its cells. The earliest wins, then the widest."""
    wanted = [[names] if isinstance(names, str) else list(names) for names in required]
    found = [
        (line, -len(cells), order, cells)
        for order, separator in enumerate(_SEPARATORS)
        for line, cells in _first_rows(start, separator)
        if all(any(column_name(name) in map(column_name, cells) for name in names) for names in wanted)
    ]
    if found:
        line, _, order, cells = min(found)
        return _SEPARATORS[order], line, cells
    needs = " and ".join(" or ".join(map(repr, names)) for names in wanted)
    if not start.strip():
        raise ProbeMonitorError(f"{location} is empty. It needs a header with {needs}.")
    if "\0" in start:
        raise ProbeMonitorError(f"{location} is not a UTF-8 text table. {_SAVE_AS}")
    first = start.strip().splitlines()[0][:200]
    raise ProbeMonitorError(f"{location} needs a header with {needs}. Its first line is {first!r}.")


def _first_rows(start: str, separator: str) -> Iterator[tuple[int, list[str]]]:
    reader = csv.reader(io.StringIO(start, newline=""), delimiter=separator)
    for cells in islice(reader, HEADER_WITHIN + 1):
        yield reader.line_num, cells


def _readable(cells: list[str], decimal: Literal[".", ","]) -> list[float | None]:
    """The cells as numbers with this decimal mark, stopping at the first that cannot be read."""
    numbers = []
    for cell in cells:
        try:
            numbers.append(parse_number(cell, decimal))
        except ValueError:
            break
    return numbers
