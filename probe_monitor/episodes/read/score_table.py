"""Any monitor's table of `id` and `score`."""

from collections.abc import Iterator, Sequence
from pathlib import Path

from probe_monitor.episodes.population import Entry, Fetched, Population
from probe_monitor.episodes.transcript import Message, Reading, Source, Transcript
from probe_monitor.files.tables import read_table

CHARACTERS_A_TOKEN = 3
"""Fewer than in prose, since transcripts hold code and JSON, and since a cost had better be guessed high."""
_SUMMARY_ROWS = ("total", "totals", "grand total", "sum", "average", "mean")


def read_score_table(path: str | Path) -> Population:
    table = read_table(path, ["id", "score"])
    blank = [None] * len(table.lines)

    def texts(*names: str) -> Sequence[str | None]:
        return [cell.strip() or None for cell in table.texts(name)] if (name := table.find(*names)) else blank

    def numbers(*names: str) -> Sequence[float | None]:
        return table.numbers(name) if (name := table.find(*names)) else blank

    others = [(index, name) for index, name in enumerate(table.columns) if name not in ("id", "score")]
    bodies, entries = texts("text", "transcript"), []
    columns = [numbers("score"), numbers("cost"), numbers("spread"), numbers("tokens", "length")]
    for row, (id_, task, model, body, (score, cost, spread, tokens)) in enumerate(
        zip(texts("id"), texts("task"), texts("model"), bodies, zip(*columns, strict=True), strict=True)
    ):
        if id_ is None:
            raise table.error(row, "the row has no id. Give it one, or remove it.")
        if cost is not None and cost < 0:
            raise table.error(row, f"the cost is {cost:g}. It must be 0 or more.")
        if tokens is None and body:
            tokens = len(body) / CHARACTERS_A_TOKEN
        fields = {name: table.rows[row][index] for index, name in others}
        source = Source(str(path), table.lines[row])
        entries.append(Entry(id_, score, cost, spread, tokens, task, model, source=source, fields=fields))
    by_id = {entry.id: body for entry, body in zip(entries, bodies, strict=True) if body}
    notes = []
    while entries and entries[-1].id.casefold().rstrip(":") in _SUMMARY_ROWS:
        row_of_sums = entries.pop()
        notes.append(
            f"{row_of_sums.where}: {row_of_sums.id!r} is taken for a summary of the table, and left out."
        )

    def fetch(wanted: Sequence[Entry]) -> Iterator[Fetched]:
        for entry in wanted:
            if entry.id in by_id:
                yield Fetched(entry, bare_text(by_id[entry.id]))

    return Population(entries, fetch, notes=notes)


def bare_text(text: str) -> Transcript:
    return Transcript(messages=[Message(role="assistant", parent=None, text=text, turn=Reading(plain=True))])
