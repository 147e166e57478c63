"""The way in for every kind of input: `read_episodes` for transcripts, and `read_scores` for an audit.

The readers that need Inspect are imported when they are used, so that a table of scores is read at once.
"""

import os
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import chain
from pathlib import Path

from probe_monitor.episodes.episode import Episode
from probe_monitor.episodes.population import Population
from probe_monitor.episodes.read.joining.columns import ProbeChoice
from probe_monitor.episodes.read.joining.parts import join
from probe_monitor.episodes.read.kinds import kind_of
from probe_monitor.episodes.read.outlines import read_unscored
from probe_monitor.episodes.read.rows import TEXT_NAMES, read_rows
from probe_monitor.episodes.read.score_tables import SCORE_COLUMNS, holds_score, read_score_table
from probe_monitor.errors import ProbeMonitorError
from probe_monitor.files.labels import field_value
from probe_monitor.files.tables import has_header

_FILES_NAMED = 3


def read_episodes(locations: Iterable[str | Path]) -> Iterator[Episode]:
    """The episodes of Inspect logs, chat transcripts, texts and audits, one at a time.

    Args:
        locations: Files, folders of logs, and the URLs of logs.
    """
    from probe_monitor.episodes.read.logs import read_logs

    logs, files = _split(locations)
    return chain(read_logs(logs), chain.from_iterable(map(_read_file, files)))


def read_scores(
    locations: Sequence[str], probes: Sequence[str] = (), scorers: Sequence[str] = ()
) -> Population:
    """Every episode of logs, transcripts, scans and other monitors' tables, once, with any scores it has.

    Args:
        locations: Files, folders of logs, and the URLs of logs.
        probes: The probes whose scores to take. By default, all that the inputs hold.
        scorers: Scorers or other fields whose values to take as scores too.
    """
    logs, files = _split(dict.fromkeys(locations))
    choice = ProbeChoice(probes)
    parts = [replace(part, inputs=[str(file)]) for file in files for part in _read_parts(file, choice)]
    if logs:
        from probe_monitor.episodes.read.scored_logs import read_scored_logs

        parts += read_scored_logs(logs, choice)
    if not any(part.episodes for part in parts):
        raise ProbeMonitorError(f"In {', '.join(locations)}, there are no episodes. Check the paths.")
    choice.check()
    population = join(parts, scorers)
    if not population.columns and not population.has_transcripts:
        raise ProbeMonitorError(
            f"In {', '.join(locations)}, none of the {len(population.episodes):,} episodes has a score or a "
            "transcript. Fill in the scores, or give the logs too."
        )
    return replace(population, inputs=locations, notes=[*population.notes, *_unscored_files(population)])


def _unscored_files(population: Population) -> list[str]:
    """Where only some files have scores, a note that names the others."""
    scored = {
        id for column in population.columns for id, each in column.scores.items() if each.score is not None
    }
    files = {episode.id: episode.origin.location for episode in population.episodes if episode.origin}
    unscored = sorted({*files.values()} - {file for id, file in files.items() if id in scored})
    if not scored or not unscored:
        return []
    more = f" and {len(unscored) - _FILES_NAMED:,} more" if len(unscored) > _FILES_NAMED else ""
    return [f"There are no scores for the episodes in {', '.join(unscored[:_FILES_NAMED])}{more}."]


def _split(locations: Iterable[str | Path]) -> tuple[list[str], list[Path]]:
    """Logs are read together, so that a sample which a retry or a scored copy repeats counts once."""
    kinds = [(location, kind_of(location)) for location in map(os.path.expanduser, map(str, locations))]
    logs = [location for location, kind in kinds if kind == "logs"]
    return logs, [Path(location) for location, kind in kinds if kind != "logs"]


def _read_file(path: Path) -> Iterator[Episode]:
    """The first row says whether a file holds bare texts or chat."""
    from probe_monitor.episodes.read.audits import read_audit
    from probe_monitor.episodes.read.chat import chat_episodes
    from probe_monitor.episodes.read.texts import holds_text, text_episode

    if kind_of(path) == "audit":
        return read_audit(path)
    rows = read_rows(path)
    first = next(rows, None)
    if first is None:
        return iter(())
    return map(text_episode, chain([first], rows)) if holds_text(first) else chat_episodes(first, rows)


def _read_parts(path: Path, probes: ProbeChoice) -> list[Population]:
    """A table's header, or the first row of JSON, says whether a file holds scores, transcripts or both."""
    kind, unscored = kind_of(path), partial(read_unscored, partial(_read_file, path))
    if kind == "audit":
        raise ProbeMonitorError(
            f"{path} is an audit. Give the logs or scores that it was made from. To reuse its verdicts in "
            "`allocate`, add it with --known."
        )
    if kind == "table":
        is_texts = not has_header(path, SCORE_COLUMNS) and has_header(path, [TEXT_NAMES])
        return [unscored() if is_texts else read_score_table(path, is_json=False)]
    first = next(read_rows(path), None)
    if first and "probe_hash" in first.values:
        from probe_monitor.episodes.read.scans import read_scan

        return [read_scan(path, _read_file, probes)]
    if first is None or not holds_score(first):
        return [unscored()]
    table = read_score_table(path, is_json=True)
    has_chat = field_value(first.values, "messages") and not table.has_transcripts
    return [unscored(), table] if has_chat else [table]
