"""Spending a review budget while the episodes are still running.

Part of the budget is set aside for a random lane, drawn before the run. The rest goes to flagged turns, paced
so that it lasts. Pacing never looks at who is in the lane or what was found there, so the lane stays a
uniform sample of the episodes that the gate did not settle, and the audit's interval stays exact.
"""

import math
import random
from bisect import bisect_left, bisect_right, insort
from collections import Counter
from collections.abc import Sequence
from typing import Literal, NamedTuple

from probe_monitor.audit.strategies import RANDOM_SHARE


class Entry(NamedTuple):
    """One thing that happened. Replaying a run's entries in order restores its budget."""

    kind: Literal["flag", "end", "lane"]
    episode: str
    score: float | None = None
    paid: bool = False
    """A review was granted."""


class LiveBudget:
    """A hard cap on a run's reviews. `flag` and `lane` only decide: nothing is spent until `record`."""

    def __init__(self, reviews: int, episodes: Sequence[str], seed: str) -> None:
        size = min(math.floor(reviews * RANDOM_SHARE), len(episodes))
        self.drawn = frozenset(random.Random(seed).sample(sorted(episodes), size))
        self.paid: Counter[str] = Counter()
        """How many reviews each episode has had."""
        self.left = reviews - size
        """How many more flagged turns can be reviewed."""
        self._seed = seed
        self._planned = len(episodes)
        self._lane_left = size
        self._lane_reviewed: set[str] = set()
        # As if this many episodes had passed unflagged, so that a few early flags are not taken for a flood.
        self._prior = len(episodes) / max(self.left, 1) + 1
        self._seen: set[str] = set()
        self._scores: list[float] = []

    def flag(self, episode: str, score: float) -> Entry:
        """Grant a review unless higher flags still to come are likely to use all that is left."""
        below, above = bisect_left(self._scores, score), bisect_right(self._scores, score)
        among_ties = random.Random(f"{self._seed} {episode} {len(self._scores)}").random()
        outranking = len(self._scores) - above + among_ties * (above - below)
        seen = len(self._seen) + (episode not in self._seen)
        to_come = outranking / (seen + self._prior) * max(self._planned - seen, 0)
        return Entry("flag", episode, score, paid=to_come < self.left)

    def lane(self, episode: str) -> Entry:
        """Grant a finished episode its one review, if it was drawn."""
        due = episode in self.drawn and episode not in self._lane_reviewed
        return Entry("lane", episode, paid=due and self._lane_left > 0)

    def record(self, entry: Entry) -> None:
        self.paid[entry.episode] += entry.paid
        if entry.kind == "lane":
            self._lane_left -= entry.paid
            self._lane_reviewed.add(entry.episode)
            return
        self._seen.add(entry.episode)
        self.left -= entry.paid
        if entry.score is not None:
            insort(self._scores, entry.score)
