"""The scored episodes that an audit chooses from, whatever they were read from."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np

from probe_monitor.episodes.episode import Episode
from probe_monitor.episodes.score import EpisodeScore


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

    def column(self, name: Literal["risk", "cost", "spread", "tokens"]) -> np.ndarray:
        """A number of each episode, NaN where it has none."""
        return np.array([getattr(episode, name) for episode in self.episodes], float)

    def score_columns(self) -> list[np.ndarray]:
        """Each monitor's scores, for a learner to weigh."""
        risks = self.column("risk")
        return [] if np.isnan(risks).all() else [risks]

    def probes(self) -> list[EpisodeScore]:
        """A score by each of the probes that gave any."""
        scores = (episode.score for episode in self.episodes)
        return list({score.probe_hash: score for score in scores if score and score.probe_hash}.values())
