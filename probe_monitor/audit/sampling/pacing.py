"""Spending a review budget while the episodes are still running.

Part of the budget is set aside for a random lane, which is drawn before the run. The rest goes to flagged
turns. A flag's review never depends on which unsettled episodes are in the lane, or on what was found there.
So the lane stays a uniform sample of the episodes that the gate did not settle, and the audit's interval
stays exact.
"""

import math
import random
from bisect import bisect_left, bisect_right, insort
from collections import Counter
from collections.abc import Sequence
from typing import Literal, NamedTuple

from probe_monitor.audit.sampling.strategies import RANDOM_SHARE


class BudgetEntry(NamedTuple):
    """One thing that happened. Replaying a run's entries in order restores its budget."""

    kind: Literal["flag", "settled", "end", "lane"]
    """`settled` is a verdict at the gate that speaks for the whole episode."""
    episode: str
    score: float | None = None
    paid: bool = False
    """A review was granted."""


class LiveBudget:
    """A hard cap on a run's reviews. `flag` and `lane` only decide: nothing is spent until `record`.

    Args:
        reviews: The cap.
        episodes: Every episode of the run.
        seed: Fixes the random lane. Of two lanes with one seed, the larger holds the smaller.
        paced: Keep reviews for higher flags that are likely to come. They may not come, so this suits only
            a gate that lets an unreviewed turn run. Otherwise flags are reviewed in order of arrival.
    """

    def __init__(self, reviews: int, episodes: Sequence[str], seed: str, paced: bool = True) -> None:
        size = min(math.floor(reviews * RANDOM_SHARE), len(episodes))
        self.drawn = frozenset(random.Random(seed).sample(sorted(episodes), len(episodes))[:size])
        self.paid: Counter[str] = Counter()
        """How many reviews each episode has had."""
        # If the budget has a review for every episode, each one's first flag must get one. The lane starts
        # with the spare reviews, and is owed the rest, which it gets from episodes that end unflagged.
        spare = reviews - len(episodes)
        self._lane_left = size if spare < 0 else min(size, spare)
        self._lane_owed = size - self._lane_left
        self.left = reviews - self._lane_left
        """How many more flagged turns can be reviewed."""
        self._seed = seed
        self._paced = paced
        self._planned = len(episodes)
        self._due = set(self.drawn)
        """The drawn episodes that have no verdict yet."""
        # As if this many episodes had passed unflagged, so that a few early flags are not taken for a flood.
        self._prior = len(episodes) / max(self.left, 1) + 1
        self._seen: set[str] = set()
        self._scores: list[float] = []

    def flag(self, episode: str, score: float) -> BudgetEntry:
        """Grant a flagged turn a review, if one is left for it."""
        kept = self._higher_flags_to_come(episode, score) if self._paced else 0
        return BudgetEntry("flag", episode, score, paid=kept < self.left)

    def lane(self, episode: str) -> BudgetEntry:
        """Grant a finished episode its one review, if it was drawn."""
        return BudgetEntry("lane", episode, paid=episode in self._due and self._lane_left > 0)

    def record(self, entry: BudgetEntry) -> None:
        self.paid[entry.episode] += entry.paid
        match entry:
            case BudgetEntry("flag", episode, float() | int() as score, paid):
                self.left -= paid
                self._seen.add(episode)
                insort(self._scores, score)
            case BudgetEntry("lane", episode, paid=True):
                self._lane_left -= 1
                self._due.discard(episode)
            case BudgetEntry("settled", episode) if episode in self._due:
                self._due.remove(episode)
                self._release_lane_review()
            case BudgetEntry("end", episode) if episode not in self._seen:
                self._seen.add(episode)
                self._fund_lane_review()

    def _higher_flags_to_come(self, episode: str, score: float) -> float:
        """At the rate seen so far. Ties are broken at random."""
        below, above = bisect_left(self._scores, score), bisect_right(self._scores, score)
        among_ties = random.Random(f"{self._seed} {episode} {len(self._scores)}").random()
        outranking = len(self._scores) - above + among_ties * (above - below)
        seen = len(self._seen) + (episode not in self._seen)
        return outranking / (seen + self._prior) * max(self._planned - seen, 0)

    def _release_lane_review(self) -> None:
        if self._lane_owed:
            self._lane_owed -= 1
        else:
            self._lane_left -= 1
            self.left += 1

    def _fund_lane_review(self) -> None:
        if self._lane_owed and self.left:
            self._lane_owed -= 1
            self._lane_left += 1
            self.left -= 1
