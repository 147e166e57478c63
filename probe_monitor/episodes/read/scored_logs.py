"""Inspect logs as an audit's population. Whole samples are read only where a summary is not enough."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial

from inspect_ai.log import EvalSample, EvalSampleSummary
from inspect_ai.scorer import Score

from probe_monitor.episodes.episode import Episode
from probe_monitor.episodes.population import Population
from probe_monitor.episodes.read.joining.columns import ProbeChoice
from probe_monitor.episodes.read.logs import AnySample, Log, list_samples
from probe_monitor.episodes.read.outlines import outline_of
from probe_monitor.episodes.records import read_gate, read_offline_traces, read_score, turn_traces
from probe_monitor.episodes.score import EpisodeScore
from probe_monitor.probes.trace import Trace

_Found = dict[str, tuple[EpisodeScore, Score | None]]
"""By probe hash, what a sample says of each probe, with the scorer's score if there is one."""


def read_scored_logs(locations: Sequence[str], probes: ProbeChoice) -> list[Population]:
    """For each log, a population for each probe that scored it, and one of the samples that none did."""
    logs = ((_LogScores(log, probes), summaries) for log, summaries in list_samples(locations))
    return [part for log, summaries in logs for part in log.read(summaries)]


@dataclass(frozen=True)
class _LogScores:
    log: Log
    probes: ProbeChoice

    def read(self, summaries: list[EvalSampleSummary]) -> list[Population]:
        by_probe: dict[str | None, list[Episode]] = defaultdict(list)
        unread = []
        for summary in summaries:
            outline, found = self.log.outline(summary), self._by_scorers(summary)
            # The first release's scorer did not count the attempts that failed.
            if summary.retries or not self._has_all(found):
                unread.append(outline)
                continue
            for probe_hash, (stored, score) in found.items():
                gate = read_gate(score) if score else None
                by_probe[probe_hash].append(replace(outline, gate=gate).with_score(stored))
        # With no probe_scorer, or after an error, a sample's model events may still hold its traces.
        for sample in self.log.samples_of(unread):
            episode = self.log.episode(sample)
            outline, found = outline_of(episode), self._by_any(sample, episode)
            for probe_hash, scoring in found.items():
                by_probe[probe_hash].append(replace(outline, score=_scored(episode, *scoring).score))
            if not found:
                by_probe[None].append(outline)
        return [
            Population(episodes, partial(self._fetch, probe_hash), inputs=[self.log.location])
            for probe_hash, episodes in by_probe.items()
        ]

    def _fetch(self, probe_hash: str | None, outlines: Sequence[Episode]) -> Iterator[Episode]:
        for sample in self.log.samples_of(outlines):
            episode = self.log.episode(sample)
            yield _scored(episode, *self._by_any(sample, episode)[probe_hash]) if probe_hash else episode

    def _has_all(self, found: _Found) -> bool:
        return len(found) >= max(len(set(self.probes.names)), 1)

    def _by_scorers(self, sample: AnySample) -> _Found:
        """Where one probe scored a sample twice, the later score stands."""
        found: _Found = {}
        for scorer, score in (sample.scores or {}).items():
            if (stored := read_score(score)) and self.probes.takes(scorer, stored.probe):
                found[stored.probe_hash] = stored, score
        return found

    def _by_any(self, sample: EvalSample, episode: Episode) -> _Found:
        """If the scorers are not enough, also the probes whose traces are on the turns."""
        found = self._by_scorers(sample)
        if self._has_all(found):
            return found
        traces = {name: trace for turn in episode.turns for name, trace in turn.live_traces.items()}
        for name, trace in traces.items():
            if self.probes.takes(name):
                named = EpisodeScore(
                    score=None, probe=name, probe_hash=trace.probe_hash, threshold=trace.threshold
                )
                found.setdefault(trace.probe_hash, (named, None))
        return found


def _scored(episode: Episode, stored: EpisodeScore, score: Score | None) -> Episode:
    """The episode with one probe's traces, and the score that they come to."""
    threshold = stored.threshold or 0
    unread = Trace(
        probe_hash=stored.probe_hash, turn_risk="max", threshold=threshold, unscored="it was not monitored"
    )
    traces = turn_traces(episode.turns, stored.probe_hash, read_offline_traces(score) if score else [])
    scored = episode.scored_by(
        [each or unread for each in traces], stored.probe, stored.probe_hash, threshold
    )
    assert scored.score
    scored.score.benign_quantiles = stored.benign_quantiles
    scored.score.benign_episodes = stored.benign_episodes
    return scored.with_traces(traces)
