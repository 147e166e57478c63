"""Joining inputs by id into one population, which has each episode once with all of its scores."""

import os
from collections import ChainMap, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial

from probe_monitor.episodes.digests import content_digest
from probe_monitor.episodes.episode import Episode
from probe_monitor.episodes.population import Population, leading_columns
from probe_monitor.episodes.read.joining.columns import probe_columns, scorer_column, table_columns
from probe_monitor.episodes.read.joining.matching import EpisodeIndex
from probe_monitor.errors import ProbeMonitorError

_FILLED_IN = ("gate", "tokens", "cost", "target", "digest", "observer")
"""What an episode takes from the first input that knows it."""


def join(parts: Sequence[Population], scorers: Sequence[str]) -> Population:
    """The inputs that have transcripts say which episodes there are, and a table without any adds its scores.

    Args:
        parts: What each input holds, with at most one score for an episode.
        scorers: The fields to take as further scores.
    """
    parts = sorted(parts, key=lambda part: list(part.inputs))
    sources = [part for part in parts if part.has_transcripts and part.episodes]
    tables = [part for part in parts if not part.has_transcripts]
    if not sources:
        _refuse_repeats(episode for table in tables for episode in table.episodes)
    else:
        index = EpisodeIndex(episode for source in sources for episode in source.episodes)
        tables = list(map(index.match, tables))
        for part in (*sources, *tables):
            _refuse_repeats(part.episodes)
        _refuse_different_transcripts(sources)
    parts = [*sources, *tables]
    notes = [*(note for part in parts for note in part.notes), *_further_episodes(sources)]

    columns = [column for column in (*probe_columns(parts), *table_columns(parts)) if column.scored]
    own = {id: score for column in leading_columns(columns) for id, score in column.scores.items()}
    # A transcript is fetched from where its own score is, so that it comes with that score's traces.
    sources.sort(key=lambda source: not any(e.score is own[e.id] for e in source.episodes if e.id in own))
    episodes = _merged([*sources, *tables])
    by_scorers = [scorer_column(episodes, name) for name in dict.fromkeys(scorers)]
    columns += [column for column in by_scorers if column.scored]
    if columns:
        own = own or columns[0].scores
        episodes = [e if e.score is own.get(e.id) else replace(e, score=own.get(e.id)) for e in episodes]
    return Population(episodes, partial(_fetch, sources), notes, (), bool(sources), columns)


def _fetch(sources: Sequence[Population], wanted: Sequence[Episode]) -> Iterator[Episode]:
    left = {episode.id for episode in wanted}
    for source in sources:
        if outlines := [outline for outline in source.episodes if outline.id in left]:
            for episode in source.fetch(outlines):
                left.discard(episode.id)
                yield episode


def _merged(parts: Sequence[Population]) -> list[Episode]:
    """Each episode once, in order of id."""
    merged: dict[str, Episode] = {}
    for episode in (episode for part in parts for episode in part.episodes):
        first = merged.setdefault(episode.id, episode)
        if first is not episode:
            merged[episode.id] = replace(
                first,
                fields=dict(ChainMap(dict(first.fields), dict(episode.fields))),
                scorers=list(dict.fromkeys([*first.scorers, *episode.scorers])),
                **{name: getattr(episode, name) for name in _FILLED_IN if getattr(first, name) is None},
            )
    return [merged[id] for id in sorted(merged)]


def _further_episodes(sources: Sequence[Population]) -> Iterator[str]:
    """A table of scores that has its own texts adds episodes, where it may have been meant to add scores."""
    tables = [source for source in sources if table_columns([source])]
    others = [source for source in sources if not any(source is table for table in tables)]
    ids = {episode.id for source in others for episode in source.episodes} if tables else set()
    for table in tables if others else []:
        if further := sum(episode.id not in ids for episode in table.episodes):
            yield (
                f"{further:,} of the {len(table.episodes):,} rows of {table.inputs[0]} match no episode of "
                "the other inputs. They have their own text, so they count as further episodes."
            )


def _refuse_repeats(episodes: Iterable[Episode]) -> None:
    seen: dict[str, Episode] = {}
    for episode in episodes:
        if (first := seen.setdefault(episode.id, episode)) is not episode:
            raise ProbeMonitorError(
                f"{episode.where}: the id {episode.id!r} is also at {first.where}. Each episode needs its "
                "own. To weigh two monitors' scores, give each in its own file, with the transcripts."
            )


def _refuse_different_transcripts(sources: Sequence[Population]) -> None:
    """Inputs may share an id only if it stands for one transcript in them all."""
    places = defaultdict(set)
    for episode in (episode for source in sources for episode in source.episodes):
        places[episode.id].add(_place(episode))
    seen: dict[str, tuple[str, Episode]] = {}
    for source in sources:
        in_doubt = {episode.id: episode for episode in source.episodes if len(places[episode.id]) > 1}
        digests = {id: episode.digest for id, episode in in_doubt.items() if episode.digest}
        if unread := [episode for episode in in_doubt.values() if episode.digest is None]:
            digests |= {episode.id: content_digest(episode) for episode in source.fetch(unread)}
        for id, digest in digests.items():
            first_digest, first = seen.setdefault(id, (digest, in_doubt[id]))
            if digest != first_digest:
                raise ProbeMonitorError(
                    f"{in_doubt[id].where}: the id {id!r} is also at {first.where}, with another transcript. "
                    "Each episode needs its own id. If a file has changed since its scan, run `scan` again."
                )


def _place(episode: Episode) -> object:
    """It is equal for two outlines only if they are of one sample of a log, which need not then be read."""
    if episode.origin and episode.origin.is_log:
        return episode.origin.uuid or os.path.abspath(episode.origin.location)
    return id(episode)
