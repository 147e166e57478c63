"""Any monitor's rows of `id` and `score`, as a table or as JSON."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from probe_monitor.episodes.episode import CHARACTERS_A_TOKEN, Episode, Origin, Turn
from probe_monitor.episodes.population import Population
from probe_monitor.episodes.read.joining.matching import ID_NAMES
from probe_monitor.episodes.read.outlines import small_fields
from probe_monitor.episodes.read.rows import Row, read_rows
from probe_monitor.episodes.score import EpisodeScore
from probe_monitor.files.tables import column_name, parse_number, read_table

SCORE_COLUMNS = ("score", ID_NAMES)
_NUMBERS = ("score", "cost", "spread", "tokens", "length")
_TEXTS = (*ID_NAMES, "task", "model", "group", "text", "transcript")
_SUMMARY_ROWS = ("total", "totals", "grand total", "sum", "average", "mean")


def holds_score(row: Row) -> bool:
    names = set(map(column_name, row.values))
    return "score" in names and not names.isdisjoint(ID_NAMES)


def read_score_table(path: Path, is_json: bool) -> Population:
    rows = _json_rows(path) if is_json else _table_rows(path)
    episodes, notes = [_episode(row, values) for row, values in rows], []
    while not is_json and episodes and episodes[-1].id.casefold().rstrip(":") in _SUMMARY_ROWS:
        sums = episodes.pop()
        notes.append(f"{sums.where}: {sums.id!r} is taken for a summary of the table, and left out.")
    return Population(episodes, _fetch, notes, has_transcripts=any(_body(each.fields) for each in episodes))


def _episode(row: Row, values: Mapping[str, Any]) -> Episode:
    """`values` has the row's `_NUMBERS` as numbers."""
    id = _text(next((values[name] for name in ID_NAMES if name in values), None))
    task, model = _text(values.get("task")), _text(values.get("model"))
    if id is None:
        raise row.error("the row has no id. Give it one, or remove it.")
    if (cost := values.get("cost")) is not None and cost < 0:
        raise row.error(f"the cost is {cost:g}. It must be 0 or more.")
    tokens = values.get("tokens", values.get("length"))
    if tokens is None and (body := _body(row.values)):
        tokens = len(body) / CHARACTERS_A_TOKEN
    row.origin.task, row.origin.model = task, model
    score = EpisodeScore(score=values["score"], spread=values.get("spread"))
    fields = small_fields(row.values) if "messages" in values and not _body(row.values) else row.values
    group = _text(values.get("group"))
    return Episode(id, origin=row.origin, group=group, fields=fields, score=score, tokens=tokens, cost=cost)


def _fetch(wanted: Sequence[Episode]) -> Iterator[Episode]:
    for episode in wanted:
        if body := _body(episode.fields):
            turn = Turn.of_text(body)
            yield replace(episode, messages=[turn.message], turns=[turn])


def _body(fields: Mapping[str, Any]) -> str | None:
    body = fields.get("text", fields.get("transcript"))
    return _text(body) if isinstance(body, str) else None


def _text(value: object) -> str | None:
    return None if value is None else str(value).strip() or None


def _table_rows(path: Path) -> Iterator[tuple[Row, dict[str, Any]]]:
    table = read_table(path, SCORE_COLUMNS)
    columns: dict[str, Sequence[Any]] = {name: table.numbers(name) for name in _NUMBERS if table.find(name)}
    columns |= {name: table.texts(name) for name in _TEXTS if table.find(name)}
    for index, (line, cells) in enumerate(zip(table.lines, table.rows, strict=True)):
        row = Row(dict(zip(table.columns, cells, strict=True)), Origin(str(path), line), line)
        yield row, {name: column[index] for name, column in columns.items()}


def _json_rows(path: Path) -> Iterator[tuple[Row, dict[str, Any]]]:
    for row in read_rows(path):
        values = {column_name(key): value for key, value in row.values.items()}
        if not holds_score(row):
            raise row.error("a row needs an `id` and a `score`, as the first has. Write null for no score.")
        for name in values.keys() & _NUMBERS:
            try:
                values[name] = parse_number(str(values[name]))
            except ValueError as error:
                raise row.error(f"the {name} {values[name]!r} is not a number.") from error
        yield row, values
