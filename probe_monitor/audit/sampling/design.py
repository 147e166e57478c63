"""Which episodes a budget buys.

The interval in `interval.py` needs the pool and the size of the random lane to be settled without looking at
the draw. So the ranked lane and that size come from the scores and costs alone. The random episodes are
bought first, and any budget left buys more episodes in order of rank.

A strategy that learns sees the random lane's verdicts, so its choices cannot be left out of the pool. Its
pool is every episode that was not settled beforehand, and stays so in every top-up.
"""

import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from probe_monitor.audit.sampling.strategies import Candidates, Strategy

Indices = NDArray[np.int64]
Mask = NDArray[np.bool_]

_DRAW, _TIES, _MIX = range(3)
"""The independent random streams of one seed."""
_ROUNDING = 1e-9
_OVERRUN = 2
"""A draw that happens to be dear may take this many times its share of the budget."""


@dataclass(frozen=True)
class LiveLanes:
    """What was reviewed before the audit, at the gate or elsewhere, with an entry for each episode."""

    run: Indices
    """Episodes of one run have one number."""
    drawn: Mask
    """In the random lane that the run drew in advance."""
    ranked: Mask
    """Chosen for review without regard to `drawn`."""
    gated: Mask
    """The gate wanted it reviewed, whether or not it was."""
    reviewed: Mask
    """It has a verdict that is already paid for."""

    @staticmethod
    def none(size: int) -> "LiveLanes":
        nothing = np.zeros(size, bool)
        return LiveLanes(np.zeros(size, np.int64), nothing, nothing, nothing, nothing)


@dataclass(frozen=True)
class Selection:
    queue: Indices
    """The episodes to review, in the order to review them."""
    pool: Mask
    """The episodes that the random lane is drawn from."""
    drawn: Indices
    """The random lane in the order drawn, with any that the budget could not cover."""


@dataclass(frozen=True)
class Design:
    """All that decides a selection but the budget. Selections for growing budgets share one draw."""

    candidates: Candidates
    strategy: Strategy
    seed: int
    live: LiveLanes

    @cached_property
    def prices(self) -> NDArray[np.float64]:
        """What is left to pay for each episode's review."""
        return np.where(self.live.reviewed, 0, self.candidates.costs)

    def select(self, budget: float, earlier: Indices | None = None) -> Selection:
        """Spend a budget, of which the `earlier` selection has already had its part."""
        costs, live = self.candidates.costs, self.live
        mean = costs.mean()
        for_lane = budget * self.strategy.random_share
        if mean and self.strategy.random_share < 1:
            for_lane = min(budget, math.floor(for_lane / mean + 0.5) * mean)
        # The pool must not depend on the live draw, so only reviews chosen by rank count as free here.
        list_prices = np.where(live.ranked & live.reviewed, 0, costs)
        if self.strategy.learns:
            ranked = np.flatnonzero(live.ranked & live.reviewed)
        else:
            ranked = _fill(self._ranking, list_prices, budget - for_lane)
            for_lane = max(0, budget - list_prices[ranked].sum()) if self.strategy.random_share else 0
        pool = np.ones(len(costs), bool)
        pool[ranked] = False

        limit = min(budget, _OVERRUN * for_lane)
        size = self._drawn_live(pool) + _lane_size(costs[pool], for_lane, limit)
        drawn = self._draw(pool)[:size]

        taken = live.reviewed.copy()
        if earlier is not None:
            taken[earlier] = True
        bought: list[int] = []
        for wanted, cap in ((drawn, limit), (ranked, budget), (self._ranking, budget)):
            already = taken[wanted]
            left = min(budget - self.prices[taken].sum(), cap - self.prices[wanted[already]].sum())
            more = _fill(wanted[~already], self.prices, left)
            taken[more] = True
            bought += more.tolist()
        while bought and math.fsum(self.prices[taken]) > budget:
            taken[bought.pop()] = False
        return Selection(self._queue(taken, drawn), pool, drawn)

    def _random(self, stream: int) -> np.random.Generator:
        return np.random.default_rng(np.random.SeedSequence(self.seed, spawn_key=[stream]))

    @cached_property
    def _ranking(self) -> Indices:
        order = self._random(_TIES).permutation(len(self.candidates.scores))
        order = order[np.argsort(-self.strategy.priority(self.candidates)[order], kind="stable")]
        gated = self.live.gated[order]
        return np.concatenate([order[gated], order[~gated]])

    @cached_property
    def _shuffled(self) -> Indices:
        return self._random(_DRAW).permutation(len(self.candidates.scores))

    def _draw(self, pool: Mask) -> Indices:
        """The pool in a uniformly random order, in which each run's live lane precedes the rest of that run.

        A live lane is itself uniform, so giving it its run's earliest places leaves the whole order uniform.
        """
        order = self._shuffled[pool[self._shuffled]]
        if self.live.drawn.any():
            runs = self.live.run[order]
            order[np.argsort(runs, kind="stable")] = order[np.lexsort((~self.live.drawn[order], runs))]
        return order

    def _drawn_live(self, pool: Mask) -> int:
        """How many of the draw's first places the live lanes fill.

        That is the pool's size at the lowest sampling rate of any run large enough to expect a place.
        """
        runs, drawn = self.live.run[pool], self.live.drawn[pool]
        sizes, lanes = np.bincount(runs), np.bincount(runs, drawn)
        large = sizes * drawn.sum() >= max(1, len(runs))
        if not large.any():
            return 0
        return min(int(drawn.sum()), round((lanes[large] / sizes[large]).min() * len(runs)))

    def _queue(self, taken: Mask, drawn: Indices) -> Indices:
        """Interleave the lanes at random, so that a reviewer cannot tell them apart and may stop early."""
        others = taken.copy()
        others[drawn] = False
        lane = drawn[taken[drawn]]
        in_lane = self._random(_MIX).permutation(int(taken.sum())) < len(lane)
        queue = np.empty(len(in_lane), np.int64)
        queue[in_lane], queue[~in_lane] = lane, self._ranking[others[self._ranking]]
        return queue


def choose_again(
    queue: Indices, movable: Mask, priority: NDArray[np.float64], prices: NDArray[np.float64], budget: float
) -> Indices:
    """The queue with its movable places given to the highest priorities that the budget covers.

    Args:
        queue: The episodes in it now.
        movable: For each of its places, whether another episode may take it.
        priority: For every episode. One whose priority is NaN is not chosen.
        prices: What is left to pay for each episode's review.
        budget: The total, with the episodes that stay.
    """
    staying = queue[~movable]
    eligible = ~np.isnan(priority)
    eligible[staying] = False
    order = np.argsort(-priority, kind="stable")
    chosen = _fill(order[eligible[order]], prices, budget - math.fsum(prices[staying]))
    while len(chosen) and math.fsum(prices[np.concatenate([staying, chosen])]) > budget:
        chosen = chosen[:-1]
    # With unequal costs, the new choices may be fewer or more than the places.
    places = np.flatnonzero(movable)
    filled = min(len(places), len(chosen))
    renewed = queue.copy()
    renewed[places[:filled]] = chosen[:filled]
    return np.concatenate([np.delete(renewed, places[filled:]), chosen[filled:]])


def _fill(order: Indices, prices: NDArray[np.float64], money: float) -> Indices:
    """Go down `order`, taking whatever still fits."""
    money = max(money, 0) * (1 + _ROUNDING)
    totals = np.cumsum(prices[order])
    fits = int(np.searchsorted(totals, money, side="right"))
    money -= totals[fits - 1] if fits else 0
    rest = order[fits:][prices[order[fits:]] <= money]
    more = []
    for index, price in zip(rest.tolist(), prices[rest].tolist(), strict=True):
        if price <= money:
            more.append(index)
            money -= price
    return np.concatenate([order[:fits], np.array(more, np.int64)])


def _lane_size(costs: NDArray[np.float64], money: float, limit: float) -> int:
    """The largest draw that costs `money` on average, and stays within `limit` by two standard deviations."""
    affordable = costs[costs <= limit]
    if costs.sum() <= money * (1 + _ROUNDING):
        return len(costs)
    if not len(affordable) or not (mean := affordable.mean()):
        return 0
    deviation = affordable.std()
    within_limit = ((math.sqrt(deviation**2 + mean * limit) - deviation) / mean) ** 2
    return int(min(money / mean, within_limit) * (1 + _ROUNDING))
