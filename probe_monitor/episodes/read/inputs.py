"""The way in for every kind of input: `read_episodes` for transcripts, and `read_scores` for an audit.

The readers that need Inspect are imported when they are used, so that a table of scores is read at once.
"""

import os
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, pairwise
from pathlib import Path

from probe_monitor.episodes.episode import Episode
from probe_monitor.episodes.population import Population
from probe_monitor.episodes.read.kinds import kind_of
from probe_monitor.episodes.read.rows import read_rows
from probe_monitor.episodes.read.score_tables import read_score_table
from probe_monitor.errors import ProbeMonitorError


def read_episodes(locations: Iterable[str | Path]) -> Iterator[Episode]:
    """The episodes of Inspect logs, chat transcripts, texts and audits, one at a time.

    Args:
        locations: Files, folders of logs, and the URLs of logs.
    """
    from probe_monitor.episodes.read.logs import read_logs

    logs, files = _split(locations)
    return chain(read_logs(logs), chain.from_iterable(map(_read_file, files)))


def read_scores(locations: Sequence[str], probe: str | None = None) -> Population:
    """Every episode of scored logs, scans and other monitors' tables, without the transcripts.

    Args:
        locations: Files, folders of logs, and the URLs of logs.
        probe: Whose scores to take, where a log holds those of several probes.
    """
    logs, files = _split(dict.fromkeys(locations))
    parts = list(map(_read_score_file, files))
    if logs:
        from probe_monitor.episodes.read.scored_logs import read_scored_logs

        parts += read_scored_logs(logs, probe)

    episodes = sorted((episode for part in parts for episode in part.episodes), key=lambda each: each.id)
    for first, second in pairwise(episodes):
        if first.id == second.id:
            raise ProbeMonitorError(
                f"{second.where}: the id {second.id!r} is also at {first.where}. Each episode needs its own."
            )
    if all(episode.risk is None for episode in episodes):
        what = f"none of the {len(episodes):,} episodes has a score" if episodes else "there are no episodes"
        raise ProbeMonitorError(
            f"In {', '.join(locations)}, {what}. Logs and transcripts get scores from `probe-monitor scan`."
        )

    def fetch(wanted: Sequence[Episode]) -> Iterator[Episode]:
        ids = {episode.id for episode in wanted}
        for part in parts:
            yield from part.fetch([episode for episode in part.episodes if episode.id in ids])

    notes = [note for part in parts for note in part.notes]
    population = Population(episodes, fetch, notes, locations, any(part.has_transcripts for part in parts))
    if len(probes := population.probes()) > 1:
        names = ", ".join(sorted(score.probe for score in probes))
        notes.append(f"The scores come from {len(probes)} probes ({names}), and are ranked on one scale.")
    return population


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


def _read_score_file(path: Path) -> Population:
    """The first row says whether a file of JSON is the output of `scan`."""
    kind = kind_of(path)
    if kind == "audit":
        raise ProbeMonitorError(f"{path} is an audit. Give the logs or scores that it was made from.")
    first = None if kind == "table" else next(read_rows(path), None)
    if first and "probe_hash" in first.values:
        from probe_monitor.episodes.read.scans import read_scan

        return read_scan(path, _read_file)
    return read_score_table(path, is_json=kind != "table")
