"""SCORED arguments, read into one population: scored logs, the output of `scan`, and any monitor's table."""

from collections.abc import Iterator, Sequence
from itertools import pairwise
from pathlib import Path

from probe_monitor.audit.queue.database import is_audit
from probe_monitor.episodes.population import Entry, Fetched, Population
from probe_monitor.episodes.read.score_table import read_score_table
from probe_monitor.errors import ProbeMonitorError
from probe_monitor.files.locations import check_exists, is_url


def read_scored(locations: Sequence[str], probe: str | None = None) -> Population:
    """Every episode at some locations, scored or not, without the transcripts.

    Args:
        locations: Files, folders and URLs.
        probe: Whose scores to take, where a log holds those of several probes.
    """
    logs = [location for location in locations if _holds_logs(location)]
    parts = [_read_file(location) for location in dict.fromkeys(locations) if location not in logs]
    if logs:
        from probe_monitor.episodes.read.scored_logs import (
            read_scored_logs,  # Tables need not wait for Inspect.
        )

        parts += read_scored_logs(logs, probe)

    entries = sorted((entry for part in parts for entry in part.entries), key=lambda entry: entry.id)
    for first, second in pairwise(entries):
        if first.id == second.id:
            raise ProbeMonitorError(
                f"{second.where}: the id {second.id!r} is also at {first.where}. Each episode needs its own."
            )
    if all(entry.score is None for entry in entries):
        what = f"none of the {len(entries):,} episodes has a score" if entries else "there are no episodes"
        raise ProbeMonitorError(
            f"In {', '.join(locations)}, {what}. Logs and transcripts get scores from `probe-monitor scan`."
        )

    def fetch(wanted: Sequence[Entry]) -> Iterator[Fetched]:
        ids = {entry.id for entry in wanted}
        for part in parts:
            yield from part.fetch([entry for entry in part.entries if entry.id in ids])

    probes = {note.hash: note for part in parts for note in part.probes}
    notes = [note for part in parts for note in part.notes]
    if len(probes) > 1:
        names = ", ".join(sorted(note.name for note in probes.values()))
        notes.append(f"The scores come from {len(probes)} probes ({names}), and are ranked on one scale.")
    return Population(entries, fetch, list(probes.values()), notes, locations)


def _holds_logs(location: str) -> bool:
    return is_url(location) or location.endswith((".eval", ".json")) or Path(location).is_dir()


def _read_file(location: str) -> Population:
    check_exists(location)
    if is_audit(location):
        raise ProbeMonitorError(f"{location} is an audit. Give the logs or scores that it was made from.")
    if location.lower().endswith((".jsonl", ".ndjson")):
        from probe_monitor.episodes.read.score_rows import read_score_lines

        return read_score_lines(location)
    return read_score_table(location)
