"""Scored Inspect logs as an audit's population. Whole samples are read only where a summary is not enough."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from inspect_ai.log import EvalSample, EvalSampleSummary
from inspect_ai.scorer import Score

from probe_monitor.episodes.episode import CHARACTERS_A_TOKEN, Episode
from probe_monitor.episodes.population import Population
from probe_monitor.episodes.read.logs import AnySample, Log, list_samples
from probe_monitor.episodes.records import read_gate, read_offline_traces, read_score, turn_traces
from probe_monitor.episodes.score import EpisodeScore
from probe_monitor.errors import ProbeMonitorError
from probe_monitor.probes.trace import Trace


def read_scored_logs(locations: Sequence[str], probe: str | None) -> list[Population]:
    """A population for each log. `probe` says whose scores to take, where a log holds several probes'."""
    return [_LogScores(log, probe).read(summaries) for log, summaries in list_samples(locations)]


@dataclass(frozen=True)
class _LogScores:
    log: Log
    probe: str | None

    def read(self, summaries: list[EvalSampleSummary]) -> Population:
        episodes, unread = [], []
        for summary in summaries:
            outline, found = self.log.outline(summary), self._probe_score(summary)
            # The first release's scorer did not count the attempts that failed.
            if found and not summary.retries:
                episodes.append(replace(outline, gate=read_gate(found[1])).with_score(found[0]))
            else:
                unread.append(outline)
        # With no probe_scorer, or after an error, a sample's model events may still hold its traces.
        episodes += [replace(episode, messages=(), turns=()) for episode in self._fetch(unread)]
        is_unscored = episodes and all(episode.risk is None for episode in episodes)
        notes = [f"{self.log.location} holds no probe scores. Its episodes count as unscored."]
        return Population(episodes, self._fetch, notes if is_unscored else [])

    def _fetch(self, outlines: Sequence[Episode]) -> Iterator[Episode]:
        return map(self._with_traces, self.log.samples_of(outlines))

    def _with_traces(self, sample: EvalSample) -> Episode:
        episode = self.log.episode(sample)
        if found := self._probe_score(sample):
            stored, offline = found[0], read_offline_traces(found[1])
        elif live := self._live_probe(episode):
            stored, offline = live, []
        else:
            return replace(episode, tokens=episode.characters() / CHARACTERS_A_TOKEN)
        threshold = stored.threshold or 0
        unread = Trace(
            probe_hash=stored.probe_hash,
            turn_risk="max",
            threshold=threshold,
            unscored="it was not monitored",
        )
        traces = turn_traces(episode.turns, stored.probe_hash, offline)
        scored = episode.scored_by(
            [each or unread for each in traces], stored.probe, stored.probe_hash, threshold
        )
        assert scored.score
        scored.score.benign_quantiles = stored.benign_quantiles
        scored.score.benign_episodes = stored.benign_episodes
        return scored.with_traces(traces)

    def _probe_score(self, sample: AnySample) -> tuple[EpisodeScore, Score] | None:
        """Where one probe scored a sample twice, the later score stands."""
        found, names = {}, {}
        for scorer, score in (sample.scores or {}).items():
            if (stored := read_score(score)) and self.probe in (None, scorer, stored.probe):
                found[stored.probe_hash] = stored, score
                names[stored.probe_hash] = f"{scorer} ({stored.probe})"
        self._check_one(list(names.values()))
        return next(iter(found.values()), None)

    def _live_probe(self, episode: Episode) -> EpisodeScore | None:
        """A score that only names the probe whose traces are on the turns."""
        traces = {name: trace for turn in episode.turns for name, trace in turn.live_traces.items()}
        names = [name for name in traces if self.probe in (None, name)]
        self._check_one(names)
        if not names:
            return None
        trace = traces[names[0]]
        return EpisodeScore(
            score=None, probe=names[0], probe_hash=trace.probe_hash, threshold=trace.threshold
        )

    def _check_one(self, names: list[str]) -> None:
        if len(names) > 1:
            raise ProbeMonitorError(
                f"{self.log.location} holds the scores of several probes: {', '.join(names)}. "
                "Name one with --probe."
            )
