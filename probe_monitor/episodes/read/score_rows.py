"""JSONL as an audit's population: the output of `scan`, or any monitor's rows of `id` and `score`."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from probe_monitor.episodes.digests import RowChecker
from probe_monitor.episodes.episode import Episode
from probe_monitor.episodes.population import Entry, Fetched, Population, ProbeNote
from probe_monitor.episodes.read.inputs import read_data
from probe_monitor.episodes.read.logs import open_log
from probe_monitor.episodes.read.scored_logs import entry_of, fetched, probe_note, samples_of
from probe_monitor.episodes.records import ScanRow, read_scan_row
from probe_monitor.episodes.transcript import Source
from probe_monitor.errors import ProbeMonitorError
from probe_monitor.files.json_lines import read_json_lines
from probe_monitor.files.locations import is_missing
from probe_monitor.files.tables import parse_number


def read_score_lines(path: str) -> Population:
    entries, lines, probes = [], {}, dict[str, ProbeNote]()
    for line, stored in read_json_lines(path):
        if "probe_hash" not in stored:
            entries.append(_plain_entry(stored, Source(path, line)))
            continue
        row = _scan_row(stored, f"{path}, line {line}")
        # Rows name no run, so each log stands for one.
        run = row.origin.location if row.origin else ""
        entry = entry_of(row.id, row, row.live, row.origin, run, stored | row.fields | {"traces": None})
        if entry.source:
            entry.source = replace(entry.source, location=_find(entry.source.location, Path(path).parent))
            lines[row.id] = line
        entries.append(entry)
        if row.probe_hash not in probes:
            probes[row.probe_hash] = probe_note(row)

    def fetch(wanted: Sequence[Entry]) -> Iterator[Fetched]:
        wanted = [entry for entry in wanted if entry.id in lines]
        needed = {lines[entry.id] for entry in wanted}
        rows = {row["id"]: read_scan_row(row) for line, row in read_json_lines(path) if line in needed}
        checker = RowChecker()
        for entry, episode in _episodes(wanted):
            row = rows[entry.id]
            if episode is None or not checker.matches(row, episode):
                raise ProbeMonitorError(
                    f"{entry.where}: {entry.id!r} is no longer the transcript that was scored in {path}. "
                    "Run `scan` again, which reads only what has changed."
                )
            yield fetched(entry, episode, row.probe_hash, row.traces)

    return Population(entries, fetch, list(probes.values()))


def _scan_row(stored: Mapping[str, Any], where: str) -> ScanRow:
    try:
        return read_scan_row(stored)
    except ValidationError as error:
        problem = error.errors()[0]
        field = ".".join(map(str, problem["loc"]))
        raise ProbeMonitorError(
            f"{where}: this is not a row of `scan` ({field}: {problem['msg']})."
        ) from error


def _plain_entry(stored: Mapping[str, Any], source: Source) -> Entry:
    row = {key.strip().casefold(): value for key, value in stored.items()}
    entry = Entry(str(row.get("id", "")).strip(), None, source=source, fields=stored)
    if row.get("id") is None or not entry.id or "score" not in row:
        raise ProbeMonitorError(
            f"{entry.where}: a row needs an `id` and a `score`. `probe-monitor scan` scores transcripts."
        )
    for name in ("score", "cost", "spread", "tokens"):
        value = row.get(name)
        try:
            setattr(entry, name, parse_number(str(value)))
        except ValueError as error:
            raise ProbeMonitorError(f"{entry.where}: the {name} {value!r} is not a number.") from error
    entry.task, entry.model = (
        None if row.get(name) is None else str(row[name]) for name in ("task", "model")
    )
    return entry


def _find(location: str, beside: Path) -> str:
    """A relative location is from where `scan` ran, which may be here or where its output is."""
    if is_missing(location) and (beside / location).exists():
        return str(beside / location)
    return location


def _episodes(entries: Sequence[Entry]) -> Iterator[tuple[Entry, Episode | None]]:
    """The entries whose files are still there, each with its episode, or None if the file has lost it."""
    by_file = defaultdict(list)
    for entry in entries:
        if entry.source and not is_missing(entry.source.location):
            by_file[entry.source.location, entry.source.sample_id is not None].append(entry)
    for (location, is_log), wanted in by_file.items():
        if is_log:
            log = open_log(location)
            yield from ((entry, log.episode(sample)) for entry, sample in samples_of(log, wanted))
        else:
            by_id = {entry.id: entry for entry in wanted}
            for episode in read_data([location]):
                if episode.id in by_id:
                    yield by_id.pop(episode.id), episode
            yield from ((entry, None) for entry in by_id.values())
