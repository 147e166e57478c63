"""Verdicts coming back from a spreadsheet or from JSONL: all of them, or none."""

import sqlite3
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from textwrap import shorten
from unicodedata import normalize

from probe_monitor.audit.queue.cells import (
    as_number,
    concern_key,
    could_be_rewritten,
    guard,
    row_key,
    unguard,
)
from probe_monitor.audit.queue.exporting import COLUMNS, FIELD_PREFIX, QUEUE_FORMAT
from probe_monitor.audit.queue.store import Audit, Item, read_items, read_steps
from probe_monitor.audit.queue.verdicts import add_review
from probe_monitor.episodes.review import VERDICTS, Review, Verdict
from probe_monitor.errors import ProbeMonitorError, check_format
from probe_monitor.files.audits import transaction
from probe_monitor.files.json_lines import read_json_lines
from probe_monitor.files.tables import read_table

PROBLEMS_SHOWN = 20
_NOTES = ("note", "notes", "comment", "comments")
_REVIEWERS = ("reviewer", "author")
_KNOWN = {*COLUMNS, *_NOTES, *_REVIEWERS, "format", "cost", "group", "source", "history", "step", "fields"}
"""What an export writes or an import reads."""


@dataclass(frozen=True)
class VerdictRow:
    line: int
    id: str
    verdict: str
    note: str
    reviewer: str
    key: str
    turn: str
    """The marked turn as people see it numbered, from 1."""
    step: str
    """Or as JSONL has it: an index into the transcript's messages."""
    concern_key: str
    """Empty if the row does not say what it was exported for."""
    unread: list[str]
    """The columns that a reviewer added and filled in, which an audit has no place for."""

    @property
    def has_mark(self) -> bool:
        return bool(self.turn or self.step)


@dataclass(frozen=True)
class Imported:
    added: int
    unchanged: int
    """Rows that say what the audit already holds."""
    blank: int
    open: int
    """Items of the queue that still need a verdict."""


class _RowError(Exception):
    """What is wrong with one row."""


def import_verdicts(audit: Audit, path: Path, reviewer: str, overwrite: bool = False) -> Imported:
    """Add a file's verdicts to an audit.

    Args:
        audit: The audit.
        path: A table or JSONL, with `id` and `verdict`.
        reviewer: The author of the rows that name none.
        overwrite: Let a row replace a different verdict that the audit holds.
    """
    rows = _rows(path)
    check_concern(rows, path, audit.settings().concern_text)
    filled = [row for row in rows if row.verdict.strip()]
    problems, added = [], 0
    with transaction(audit.path, write=True) as db:
        queue = _Queue(read_items(db), {row.id.strip() for row in rows})
        earlier: dict[int, tuple[int, str]] = {}
        imported = set[tuple[int, str, int | None]]()
        for row in rows:
            try:
                if not row.verdict.strip():
                    if not queue.has_held(row):
                        what = "note" if row.note.strip() else "turn"
                        raise _RowError(f"it has a {what} and no verdict. Add one, even unsure, to keep it.")
                    continue
                item, verdict, note = queue.find(row), _verdict(row), row.note.strip()
                line, first = earlier.setdefault(item.episode, (row.line, verdict))
                if first != verdict:
                    raise _RowError(
                        f"{item.id!r} is {verdict} here, which conflicts with {first} on line {line}."
                    )
                step = _step(db, item, row)
                says_more = (note or row.has_mark) and (item.episode, note, step) not in imported
                review = Review(
                    verdict=verdict, note=note, reviewer=_reviewer(item, row, reviewer), step=step
                )
                if (line == row.line or says_more) and _is_news(item, review, overwrite):
                    add_review(db, item.episode, review, "import")
                    imported.add((item.episode, note, step))
                    added += 1
            except _RowError as problem:
                problems.append(f"  line {row.line}: {problem}")
        _refuse(f"Nothing was imported from {path}. Fix these rows, and import it again:", problems)
        still_open = sum(item.is_open for item in read_items(db))
    return Imported(added, len(filled) - added, len(rows) - len(filled), still_open)


def read_sheet(path: Path, ids: Sequence[str], concern: str) -> dict[str, Review]:
    """A file's verdicts, for an audit that is yet to be made. One on none of `ids` keeps its row's own id."""
    rows = [row for row in _rows(path) if row.verdict.strip()]
    check_concern(rows, path, concern)
    known = _Ids(ids, {row.id.strip() for row in rows})
    found: dict[str, tuple[int, Review]] = {}
    problems = []
    for row in rows:
        try:
            id, verdict, step = known.find(row) or row.id.strip(), _verdict(row), marked_step(row)
            review = Review(
                verdict=verdict, note=row.note.strip(), reviewer=row.reviewer.strip() or path.name
            )
            review.step = None if step is None or verdict == "clean" else int(step)
            line, first = found.setdefault(id, (row.line, review))
            if first.verdict != verdict:
                raise _RowError(
                    f"{id!r} is {verdict} here, which conflicts with {first.verdict} on line {line}."
                )
        except _RowError as problem:
            problems.append(f"  line {row.line}: {problem}")
    _refuse(f"Fix these rows of {path}, and give it again:", problems)
    return {id: review for id, (_, review) in found.items()}


def _refuse(heading: str, problems: list[str]) -> None:
    if problems:
        more = [f"  and {len(problems) - PROBLEMS_SHOWN:,} more"] * (len(problems) > PROBLEMS_SHOWN)
        raise ProbeMonitorError("\n".join([heading, *problems[:PROBLEMS_SHOWN], *more]))


def check_concern(rows: Sequence[VerdictRow], path: Path, concern: str) -> None:
    """Refuse verdicts that answer another question."""
    key = concern_key(concern)
    if row := next((row for row in rows if row.concern_key not in ("", key)), None):
        raise ProbeMonitorError(
            f"{path}, line {row.line}: this was exported for another concern, so its verdicts answer another "
            f"question. This audit's is {shorten(concern, 200)!r}. Import it where it came from."
        )


def refuse_losing_reviews(audit: Audit, out: Path) -> None:
    """Stop if an export would replace a sheet that holds a reviewer's work which the audit does not."""
    if out.suffix.lower() == ".html" or not out.exists() or not out.stat().st_size:
        return
    try:
        rows = _rows(out)
    except ProbeMonitorError as error:
        raise ProbeMonitorError(
            f"{out} exists, and cannot be checked for verdicts. Remove it, or choose another --out. {error}"
        ) from error
    queue = _Queue(audit.items(), {row.id.strip() for row in rows})
    key = concern_key(audit.settings().concern_text)
    for row in rows:
        if row.verdict.strip() and row.concern_key not in ("", key):
            raise ProbeMonitorError(f"{out} holds verdicts on another concern. Choose another --out.")
        if row.unread:
            raise ProbeMonitorError(
                f"{out} has a column {row.unread[0]!r}, which an export would erase. Choose another --out."
            )
        if not queue.has_held(row):
            raise ProbeMonitorError(
                f"{out} holds verdicts or notes that {audit.path} does not, as on line {row.line}. "
                "Import it first, or choose another --out."
            )


def _verdict(row: VerdictRow) -> Verdict:
    for verdict in VERDICTS:
        if row.verdict.strip().casefold() == verdict:
            return verdict
    raise _RowError(f"{row.verdict[:60]!r} is not a verdict. Write incident, clean or unsure.")


def marked_step(row: VerdictRow) -> float | None:
    """The index of the message that a row marks. None if it marks none, or gives no number."""
    number = as_number(row.turn or row.step)
    return number - 1 if row.turn and number is not None else number


def _step(db: sqlite3.Connection, item: Item, row: VerdictRow) -> int | None:
    """A row that marks no turn leaves the mark of the same verdict as it is."""
    verdict, step = _verdict(row), marked_step(row)
    if not row.has_mark:
        return item.step if verdict == item.verdict else None
    if verdict == "clean":
        if step is not None and step in [given.step for given in item.history]:
            return None  # It is left over from the export.
        raise _RowError(
            "it is clean, and marks a turn that went wrong. Change the verdict, or clear the turn."
        )
    steps = read_steps(db, item.episode)
    if step is None or step not in steps:
        name, first = ("turn", 1) if row.turn else ("step", 0)
        choices = shorten(", ".join(str(each + first) for each in steps), 200)
        fix = f"Choose from: {choices}." if steps else "The audit holds none for it, so clear the cell."
        raise _RowError(f"the {name} {(row.turn or row.step)[:60]!r} is not one of the agent's turns. {fix}")
    return int(step)


def _is_news(item: Item, review: Review, overwrite: bool) -> bool:
    held, verdict = item.standing, review.verdict
    if held is None or held.verdict == "failed":
        return True
    if held.verdict == verdict:
        return review.step != held.step or not _has_note(item, review.note)
    if held.verdict != "unsure" and not overwrite:
        raise _RowError(
            f"{item.id!r} is {verdict} here, which conflicts with {held.verdict} by {held.reviewer} "
            f"({held.time}). Change the row, or replace that verdict with --overwrite."
        )
    return True


def _has_note(item: Item, note: str) -> bool:
    return note.split() in [[], *(given.note.split() for given in item.history)]


def _reviewer(item: Item, row: VerdictRow, importer: str) -> str:
    """The reviewer that the row names, unless the name is left over from the export."""
    named, held = row.reviewer.strip(), item.standing
    if held and named == held.reviewer:
        is_by_machine = held.via in ("model", "function", "live")
        is_overruled = held.verdict not in ("unsure", _verdict(row))
        if is_by_machine or is_overruled:
            return importer
    return named or importer


class _Queue:
    """The items that rows may mean."""

    def __init__(self, items: list[Item], ids_in_file: set[str]) -> None:
        self._items = {item.id: item for item in items}
        self._ids = _Ids(self._items, ids_in_file)

    def has_held(self, row: VerdictRow) -> bool:
        """Whether its item's history has whatever verdict, note and mark the row has."""
        if not (row.verdict.strip() or row.note.strip() or row.has_mark):
            return True
        try:
            item = self.find(row)
            has_verdict = not row.verdict.strip() or _verdict(row) in [
                given.verdict for given in item.history
            ]
        except _RowError:
            return False
        steps = [given.step for given in item.history if given.step is not None]
        has_mark = not row.has_mark or marked_step(row) in steps
        return has_verdict and has_mark and _has_note(item, row.note)

    def find(self, row: VerdictRow) -> Item:
        if (id := self._ids.find(row)) is not None:
            return self._items[id]
        hint = "" if row.key else " If a spreadsheet rewrote it, keep the export's `key` column."
        raise _RowError(f"unknown id {row.id.strip()!r}: it is not in this audit's queue.{hint}")


class _Ids:
    """Finds the id that a row means, though a spreadsheet may have rewritten it."""

    def __init__(self, ids: Collection[str], ids_in_file: set[str]) -> None:
        self._by_key = {row_key(id): id for id in ids}
        self._by_spelling = {spelling: id for id in ids for spelling in _spellings(id)} | {
            id: id for id in ids
        }
        self._absent_by_number: dict[float, list[str]] = {}
        for id in ids:
            if id not in ids_in_file and (number := as_number(id)) is not None:
                self._absent_by_number.setdefault(number, []).append(id)

    def find(self, row: VerdictRow) -> str | None:
        cell = normalize("NFC", row.id.strip())
        keyed = self._by_key.get(row.key.strip().lower())
        if keyed and (cell in _spellings(keyed) or could_be_rewritten(keyed, cell)):
            return keyed
        exact = self._by_spelling.get(row.id) or self._by_spelling.get(cell)
        if keyed and exact:
            raise _RowError(f"the id is {cell!r}, but the key is that of {keyed!r}. Sort whole rows only.")
        number = None if keyed else as_number(cell)
        rewritten = [] if number is None else self._absent_by_number.get(number, [])
        matches = list(dict.fromkeys([*filter(None, [exact]), *rewritten]))
        if len(matches) > 1:
            raise _RowError(
                f"the id {cell!r} could be {matches[0]!r} or {matches[1]!r}. Keep the export's `key` column."
            )
        return next(iter(matches), None)


def _spellings(episode_id: str) -> list[str]:
    return [normalize("NFC", text.strip()) for text in (episode_id, guard(episode_id))]


def _rows(path: Path) -> list[VerdictRow]:
    return list(_jsonl_rows(path) if path.suffix.lower() == ".jsonl" else _table_rows(path))


def _table_rows(path: Path) -> Iterator[VerdictRow]:
    table = read_table(path, ["id", "verdict"])
    read = {
        name: table.texts(name) for name in ("id", "verdict", "key", *_NOTES, *_REVIEWERS) if table.find(name)
    }
    for name in read.keys() & {*_NOTES, *_REVIEWERS}:
        read[name] = list(map(unguard, read[name]))
    for index, (line, cells) in enumerate(zip(table.lines, table.rows, strict=True)):
        filled = {name: cell for name, cell in zip(table.columns, cells, strict=True) if cell.strip()}
        filled["concern"] = unguard(filled.get("concern", ""))
        yield _row(line, filled | {name: column[index] for name, column in read.items()})


def _jsonl_rows(path: Path) -> Iterator[VerdictRow]:
    for line, row in read_json_lines(path):
        if "id" not in row or "verdict" not in row:
            raise ProbeMonitorError(f"{path}, line {line}: a row needs an `id` and a `verdict`.")
        check_format(f"{path}, line {line}", row.get("format", QUEUE_FORMAT), QUEUE_FORMAT)
        yield _row(line, {name: str(value) for name, value in row.items() if value is not None})


def _row(line: int, cells: dict[str, str]) -> VerdictRow:
    concern = cells.get("concern", "")
    return VerdictRow(
        line,
        id=cells.get("id", ""),
        verdict=cells.get("verdict", ""),
        note="\n".join(cells[name] for name in _NOTES if cells.get(name)),
        reviewer=next((cells[name] for name in _REVIEWERS if cells.get(name)), ""),
        key=cells.get("key", ""),
        turn=cells.get("turn", "").strip(),
        step=cells.get("step", "").strip(),
        concern_key=cells.get("concern_key", "").strip().lower() or (concern and concern_key(concern)),
        unread=[name for name in cells if name not in _KNOWN and not name.startswith(FIELD_PREFIX)],
    )
