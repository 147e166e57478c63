"""Scored Inspect logs as an audit's population. Whole samples are read only where a summary is not enough."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from inspect_ai.log import EvalSample, EvalSampleSummary
from inspect_ai.scorer import Score

from probe_monitor.episodes.episode import Episode, Origin
from probe_monitor.episodes.population import Entry, Fetched, LiveEntry, LiveVerdict, Population, ProbeNote
from probe_monitor.episodes.read.audits import keep
from probe_monitor.episodes.read.logs import Log, list_samples
from probe_monitor.episodes.read.score_table import CHARACTERS_A_TOKEN
from probe_monitor.episodes.records import (
    LIVE_KEY,
    Live,
    OfflineTrace,
    Reading,
    read_live,
    read_offline_traces,
    read_reading,
    turn_traces,
)
from probe_monitor.episodes.transcript import Source
from probe_monitor.errors import ProbeMonitorError
from probe_monitor.probes.trace import read_traces
from probe_monitor.scoring.episode import reading_of

BENIGN_SHARES = (0.1, 0.25, 0.5, 0.75, 0.9)


def read_scored_logs(locations: Sequence[str], probe: str | None) -> list[Population]:
    """A population for each log."""
    return [_LogScores(log, probe).read(summaries) for log, summaries in list_samples(locations)]


def entry_of(
    id_: str,
    reading: Reading | None,
    live: Live | None,
    origin: Origin | None,
    run: str,
    fields: Mapping[str, Any],
) -> Entry:
    entry = Entry(id_, None, live=_live_entry(live, run) if live else None, fields=fields)
    if origin:
        entry.task, entry.model = origin.task, origin.model
        entry.source = Source(origin.location, origin.line, origin.sample_id, origin.epoch, origin.uuid)
    if reading:
        entry.score, entry.spread, entry.flagged = reading.score, reading.spread, reading.flagged
        entry.tokens = reading.characters / CHARACTERS_A_TOKEN
        entry.monitored = "live" if reading.live_turns >= reading.turns else "afterwards"
    return entry


def probe_note(reading: Reading) -> ProbeNote:
    return ProbeNote(
        name=reading.probe,
        hash=reading.probe_hash,
        benign_quantiles=dict(zip(BENIGN_SHARES, reading.benign_quantiles or (), strict=False)),
        benign_episodes=reading.benign_episodes or 0,
    )


def fetched(entry: Entry, episode: Episode, probe_hash: str, offline: Iterable[OfflineTrace]) -> Fetched:
    return Fetched(entry, keep(episode, turn_traces(episode.turns, probe_hash, offline)), episode.group)


def samples_of(log: Log, entries: Sequence[Entry]) -> Iterator[tuple[Entry, EvalSample]]:
    keys = [
        (e.source.sample_id, e.source.epoch or 1)
        for e in entries
        if e.source and e.source.sample_id is not None
    ]
    return zip(entries, log.samples(keys), strict=True)


def _live_entry(live: Live, run: str) -> LiveEntry:
    verdict = None
    if given := live.review:
        verdict = LiveVerdict(
            given.verdict, given.reviewer, given.note, given.time, live.tokens, live.dollars
        )
    # Episodes that passed through different gates were drawn at different rates.
    stratum = f"{run} {live.lane}" if live.lane else run
    return LiveEntry(stratum, live.drawn, live.ranked, live.gated, verdict, live.hides_outcome)


class _LogScores:
    def __init__(self, log: Log, probe: str | None) -> None:
        self._log, self._probe = log, probe
        self._notes: dict[str, ProbeNote] = {}
        self._hashes: dict[str, str] = {}
        """The probe behind each episode's score."""

    def read(self, summaries: list[EvalSampleSummary]) -> Population:
        entries, unread = [], []
        for summary in summaries:
            # The first release's scorer did not count the attempts that failed.
            if (score := self._score(summary)) and not summary.retries:
                entries.append(self._entry(summary, read_reading(score), read_live(score)))
            else:
                unread.append((summary.id, summary.epoch))
        # With no probe_scorer, or after an error, a sample's model events may still hold its traces.
        for sample in self._log.samples(unread):
            episode = self._log.episode(sample)
            entry = self._entry(sample, self._whole_reading(sample, episode), episode.fields.get(LIVE_KEY))
            if entry.tokens is None:
                entry.tokens = sum(len(message.text) for message in episode.messages) / CHARACTERS_A_TOKEN
            entries.append(entry)
        unscored = entries and all(entry.score is None for entry in entries)
        notes = [f"{self._log.location} holds no probe scores. Its episodes count as unscored."]
        return Population(entries, self._fetch, list(self._notes.values()), notes if unscored else [])

    def _entry(
        self, sample: EvalSample | EvalSampleSummary, reading: Reading | None, live: Live | None
    ) -> Entry:
        log = self._log
        id_ = log.episode_id(sample.id, sample.epoch)
        if reading:
            self._hashes[id_] = reading.probe_hash
            if reading.probe_hash not in self._notes:
                self._notes[reading.probe_hash] = probe_note(reading)
        return entry_of(
            id_, reading, live, log.origin(sample), log.spec.task_id + log.suffix, log.fields(sample)
        )

    def _score(self, sample: EvalSample | EvalSampleSummary) -> Score | None:
        """The probe's score. Where one probe scored a sample twice, the later stands."""
        scores = {}
        for scorer, score in (sample.scores or {}).items():
            if (reading := read_reading(score)) and self._probe in (None, scorer, reading.probe):
                scores[reading.probe_hash] = (f"{scorer} ({reading.probe})", score)
        self._check_one([name for name, _ in scores.values()])
        return next((score for _, score in scores.values()), None)

    def _whole_reading(self, sample: EvalSample, episode: Episode) -> Reading | None:
        score = self._score(sample)
        stored = read_reading(score) if score else None
        if score is None or stored is None:
            return self._live_reading(episode)
        traces = turn_traces(episode.turns, stored.probe_hash, read_offline_traces(score))
        risks = [trace.risk for trace in traces if trace and trace.flagged and trace.risk is not None]
        if risks and max(risks) > (stored.score or 0):
            return stored.model_copy(update={"score": max(risks), "flagged": True, "unscored": None})
        return stored

    def _live_reading(self, episode: Episode) -> Reading | None:
        seen = {name: trace for turn in episode.turns for name, trace in read_traces(turn.metadata).items()}
        names = [name for name in seen if self._probe in (None, name)]
        self._check_one(names)
        if not names:
            return None
        last = seen[names[0]]
        unread = last.model_copy(update={"scores": [], "unscored": "it was not monitored"})
        traces = [trace or unread for trace in turn_traces(episode.turns, last.probe_hash, ())]
        return reading_of(episode, traces, names[0], last.probe_hash, last.threshold, len(traces))

    def _check_one(self, names: list[str]) -> None:
        if len(names) > 1:
            raise ProbeMonitorError(
                f"{self._log.location} holds the scores of several probes: {', '.join(names)}. "
                "Name one with --probe."
            )

    def _fetch(self, entries: Sequence[Entry]) -> Iterator[Fetched]:
        for entry, sample in samples_of(self._log, entries):
            score = self._score(sample)
            offline = read_offline_traces(score) if score else []
            yield fetched(entry, self._log.episode(sample), self._hashes.get(entry.id, ""), offline)
