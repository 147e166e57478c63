"""The output of `scan`: a row for each episode, with its score, its traces and where its transcript is."""

import json
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import fields, replace
from pathlib import Path
from tempfile import TemporaryFile
from typing import Any

from pydantic import BaseModel, ValidationError

from probe_monitor.episodes.digests import Settings, content_digest, find_settings, transcript_digest
from probe_monitor.episodes.episode import Episode, Origin
from probe_monitor.episodes.gate import GateOutcome
from probe_monitor.episodes.population import Population
from probe_monitor.episodes.read.joining.columns import ProbeChoice
from probe_monitor.episodes.read.logs import open_log
from probe_monitor.episodes.read.outlines import small_fields
from probe_monitor.episodes.read.rows import Row, read_rows
from probe_monitor.episodes.records import OfflineTrace, offline_traces, turn_traces
from probe_monitor.episodes.score import RECORD_FORMAT, EpisodeScore
from probe_monitor.errors import ProbeMonitorError, check_format
from probe_monitor.files.locations import is_missing

_SCORERS_FIELD = "probe_monitor_scorers"
_SCORE_KEYS = {field.name for field in fields(EpisodeScore)}


class ScanRow(BaseModel):
    """In the file, the score's keys stand beside these."""

    id: str
    score: EpisodeScore
    group: str | None = None
    origin: Origin | None = None
    fields: dict[str, Any] = {}
    """The episode's small fields, such as its label."""
    live: GateOutcome | None = None
    traces: list[OfflineTrace] = []
    digest: str = ""
    """Of the transcript, the probe and the observer's settings. On a match, a scan reuses the traces."""
    transcript_digest: str | None = None
    """Of the transcript alone, by which `allocate` knows that it has found the one that was scored."""
    content_digest: str | None = None
    observer: str | None = None
    """With `content_digest`, where in the cache the episode's pooled states were left."""

    @staticmethod
    def of(episode: Episode, digest: str) -> "ScanRow":
        assert episode.score
        as_json = json.dumps(small_fields(episode.fields), default=str)
        kept = json.loads(as_json, parse_constant=lambda _: None)
        if episode.origin and episode.origin.is_log:
            kept[_SCORERS_FIELD] = list(episode.scorers)
        return ScanRow(
            id=episode.id,
            score=episode.score,
            group=episode.group,
            origin=episode.origin,
            fields=kept,
            live=episode.gate,
            traces=offline_traces(episode),
            digest=digest,
            transcript_digest=transcript_digest(episode),
            content_digest=content_digest(episode),
            observer=episode.observer,
        )

    def to_json(self) -> str:
        stored = self.model_dump(exclude_none=True)
        always = {"id": self.id, "score": self.score.score, "step": self.score.step}
        return json.dumps(always | stored.pop("score") | stored, separators=(",", ":"))

    def episode(self, folder: Path) -> Episode:
        """Without its transcript. `folder` is where the row's file is."""
        origin = self.origin
        # A relative location is from where `scan` ran, which may be here or where its output is.
        if origin and is_missing(origin.location) and (folder / origin.location).exists():
            origin = replace(origin, location=str(folder / origin.location))
        # The first release did not note which of a log's fields are scorers', so any may be.
        possible = [name for name in self.fields if name != "label"] if origin and origin.is_log else []
        named: dict[str, Any] = {
            "id": self.id,
            "group": self.group,
            "flagged": self.score.flagged,
        } | self.fields
        scorers = named.pop(_SCORERS_FIELD, possible)
        episode = Episode(
            self.id, origin=origin, group=self.group, fields=named, scorers=scorers, gate=self.live
        )
        return replace(episode, digest=self.content_digest, observer=self.observer).with_score(self.score)


def read_scan_row(stored: Mapping[str, Any]) -> ScanRow:
    check_format("This output of `scan`", stored.get("format", RECORD_FORMAT), RECORD_FORMAT)
    score = {key: value for key, value in stored.items() if key in _SCORE_KEYS}
    traces = list(map(OfflineTrace.read, stored.get("traces") or []))
    return ScanRow.model_validate({**stored, "score": score, "traces": traces})


def read_scan(path: Path, read_file: Callable[[Path], Iterator[Episode]], probes: ProbeChoice) -> Population:
    """`read_file` gives the episodes of the files that were scanned, other than logs."""

    def fetch(wanted: Sequence[Episode]) -> Iterator[Episode]:
        with _rows_by_id(path, {episode.id for episode in wanted}) as row_of:
            yield from with_traces(wanted, row_of)

    def with_traces(wanted: Sequence[Episode], row_of: Callable[[str], ScanRow]) -> Iterator[Episode]:
        settings: Settings | None = None
        for outline, episode in _find(wanted, read_file):
            row = row_of(outline.id)
            probe_hash = row.score.probe_hash
            is_same = episode is not None
            if episode and row.transcript_digest:
                is_same = row.transcript_digest == transcript_digest(episode)
            elif episode and row.digest:
                settings = find_settings(episode, probe_hash, row.digest, settings or (None, None))
                is_same = settings is not None
            if episode is None or not is_same:
                raise ProbeMonitorError(
                    f"{outline.where}: {outline.id!r} is no longer the transcript that was scored in {path}. "
                    "Run `scan` again, which reads only what has changed."
                )
            yield replace(episode, id=outline.id).with_traces(
                turn_traces(episode.turns, probe_hash, row.traces)
            )

    episodes = [_parse(row).episode(path.parent) for row in read_rows(path)]
    episodes = [e if e.score and probes.takes(e.score.probe) else replace(e, score=None) for e in episodes]
    return Population(episodes, fetch, has_transcripts=any(episode.origin for episode in episodes))


@contextmanager
def _rows_by_id(path: Path, ids: set[str]) -> Iterator[Callable[[str], ScanRow]]:
    """A way to look some rows up. Their traces are as long as the transcripts, so they wait on disk."""
    with TemporaryFile() as file:
        offsets = {}
        for row in read_rows(path):
            if row.values["id"] in ids:
                offsets[row.values["id"]] = file.tell()
                file.write(f"{json.dumps(row.values)}\n".encode())

        def row_of(id: str) -> ScanRow:
            file.seek(offsets[id])
            return read_scan_row(json.loads(file.readline()))

        yield row_of


def _parse(row: Row) -> ScanRow:
    try:
        parsed = read_scan_row(row.values)
    except ValidationError as error:
        problem = error.errors()[0]
        field = ".".join(map(str, problem["loc"])).removeprefix("score.")
        raise row.error(f"this is not a row of `scan` ({field}: {problem['msg']}).") from error
    if not (parsed.score.probe and parsed.score.probe_hash):
        raise row.error(
            "this is not a row of `scan`, which names its probe. Keep other scores in another file."
        )
    return parsed


def _find(
    outlines: Sequence[Episode], read_file: Callable[[Path], Iterator[Episode]]
) -> Iterator[tuple[Episode, Episode | None]]:
    """The outlines whose files are still there, each with its episode, or None if the file has lost it."""
    by_file = defaultdict(list)
    for outline in outlines:
        if outline.origin and not is_missing(outline.origin.location):
            by_file[outline.origin.location, outline.origin.is_log].append(outline)
    for (location, is_log), wanted in by_file.items():
        if is_log:
            log = open_log(location)
            yield from zip(wanted, map(log.episode, log.samples_of(wanted)), strict=True)
        else:
            by_id = {outline.id: outline for outline in wanted}
            for episode in read_file(Path(location)):
                if episode.id in by_id:
                    yield by_id.pop(episode.id), episode
            yield from ((outline, None) for outline in by_id.values())
