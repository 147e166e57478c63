"""The episodes that an audit chooses from, whatever they were read from, and the scores that they have."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np

from probe_monitor.episodes.episode import Episode
from probe_monitor.episodes.score import EpisodeScore


@dataclass(frozen=True)
class ScoreColumn:
    """What one probe, one monitor's table or one scorer made of the episodes."""

    kind: Literal["probe", "table", "scorer"]
    name: str
    scores: dict[str, EpisodeScore]
    """By episode id."""

    def __str__(self) -> str:
        return f"the {self.kind} {self.name}"

    @property
    def scored(self) -> int:
        return sum(score.score is not None for score in self.scores.values())


def leading_columns(columns: Sequence[ScoreColumn]) -> list[ScoreColumn]:
    """The first column, with those of its kind that score other episodes, and so can share its scale."""
    leading, covered = [], set[str]()
    for column in columns:
        if column.kind == columns[0].kind and covered.isdisjoint(column.scores):
            leading.append(column)
            covered.update(column.scores)
    return leading


@dataclass(frozen=True)
class Population:
    episodes: list[Episode]
    """Without transcripts, and in order of id, so that no plan depends on the order of rows or files."""
    fetch: Callable[[Sequence[Episode]], Iterator[Episode]]
    """Gives those of some episodes that have a transcript, with that transcript and its traces."""
    notes: Sequence[str] = ()
    """What the user should know about how it was read."""
    inputs: Sequence[str] = ()
    has_transcripts: bool = True
    """Whether `fetch` can give any."""
    columns: Sequence[ScoreColumn] = ()
    """Every source of scores. An episode's own `score` is from the `leading_columns`."""

    @property
    def has_one_score(self) -> bool:
        """Whether the episodes' own scores are all that there are, so that they alone give an order."""
        return bool(self.columns) and len(leading_columns(self.columns)) == len(self.columns)

    def column(self, name: Literal["risk", "cost", "spread", "tokens"]) -> np.ndarray:
        """A number of each episode, NaN where it has none."""
        return np.array([getattr(episode, name) for episode in self.episodes], float)

    def score_columns(self) -> list[np.ndarray]:
        """Each column's scores, NaN where it has none, for a learner to weigh."""
        missing = EpisodeScore(score=None)
        return [
            np.array([column.scores.get(episode.id, missing).score for episode in self.episodes], float)
            for column in self.columns
        ]

    def unscored(self) -> int:
        """How many episodes have a score in no column."""
        return int(np.isnan([self.column("risk"), *self.score_columns()]).all(axis=0).sum())

    def probes(self) -> list[EpisodeScore]:
        """A score by each of the probes that gave the episodes their own."""
        scores = (episode.score for episode in self.episodes)
        return list({score.probe_hash: score for score in scores if score and score.probe_hash}.values())
