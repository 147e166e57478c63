"""Finding the episode that each row of another monitor's table is about."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import replace

from probe_monitor.episodes.episode import Episode, Origin
from probe_monitor.episodes.population import Population
from probe_monitor.errors import ProbeMonitorError
from probe_monitor.files.labels import field_value

UUID_NAMES = ("uuid", "sample_uuid", "transcript_id")
ID_NAMES = ("id", "sample_id", *UUID_NAMES)
"""The columns that can name an episode. Inspect's dataframes keep a sample's uuid in `sample_id`."""


class EpisodeIndex:
    """Episodes by their ids, and for those of Inspect logs by their samples' ids and uuids."""

    def __init__(self, episodes: Iterable[Episode]) -> None:
        self._ids: dict[str, str] = {}
        self._samples: dict[str, dict[str, Origin]] = defaultdict(dict)
        for episode in episodes:
            self._ids[episode.id] = episode.id
            if episode.origin and episode.origin.is_log:
                self._samples[str(episode.origin.sample_id)][episode.id] = episode.origin
            if episode.origin and episode.origin.uuid:
                self._ids[episode.origin.uuid] = episode.id

    def match(self, table: Population) -> Population:
        """The table's rows under their episodes' ids. Those that match none are left out, and counted."""
        found = [(row, self._find(row)) for row in table.episodes]
        rows = [replace(row, id=id) for row, id in found if id is not None]
        unmatched = [row.id for row, id in found if id is None]
        if not rows:
            theirs = f"its first is {unmatched[0]!r}" if unmatched else "it has no rows"
            raise ProbeMonitorError(
                f"No id in {table.inputs[0]} is that of an episode in the other inputs: {theirs}, and theirs "
                f"look like {next(iter(self._ids))!r}. Give those ids, or for Inspect logs each sample's "
                "`uuid`, or its `sample_id` and `epoch`."
            )
        notes = list(table.notes)
        if unmatched:
            notes.append(
                f"{len(unmatched):,} of the {len(found):,} rows of {table.inputs[0]} match no episode, "
                f"and are left out. The first is {unmatched[0]!r}."
            )
        return replace(table, episodes=rows, notes=notes)

    def _find(self, row: Episode) -> str | None:
        if row.id in self._ids:
            return self._ids[row.id]
        for name in ID_NAMES:
            if (cell := _cell(row, name)) in self._ids:
                return self._ids[cell]
        samples = self._samples.get(_cell(row, "sample_id") or row.id, {})
        if epoch := _cell(row, "epoch").removesuffix(".0"):
            samples = {id: origin for id, origin in samples.items() if str(origin.epoch) == epoch}
        if any(_cell(row, name) for name in UUID_NAMES):
            # Its uuid matched nothing, so a sample that has one is from another run.
            samples = {id: origin for id, origin in samples.items() if origin.uuid is None}
        for name in ("task", "model"):
            if len(samples) > 1 and (cell := _cell(row, name)):
                samples = {id: origin for id, origin in samples.items() if getattr(origin, name) == cell}
        if len(samples) > 1:
            first, second, *_ = samples
            raise ProbeMonitorError(
                f"{row.where}: {row.id!r} could be {first!r} or {second!r}. "
                "Give each row its sample's `uuid`, or add the columns `epoch` and `task`."
            )
        return next(iter(samples), None)


def _cell(row: Episode, name: str) -> str:
    value = field_value(row.fields, name)
    return "" if value is None else str(value).strip()
