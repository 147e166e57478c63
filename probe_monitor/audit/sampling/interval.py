"""How many incidents an audit missed.

The episodes are split into a pool and the rest, without looking at the random draw. A sample of a size fixed
beforehand is drawn from the pool, and bounds the incidents in it. Every other verdict only subtracts what it
found, so it may have been chosen in any way. Outside the pool, an episode with no verdict could be either.
"""

from bisect import bisect_left
from dataclasses import dataclass
from enum import IntEnum

import numpy as np
from numpy.typing import NDArray
from scipy.special import betaln, gammaln

ERROR = 0.05
"""How often an interval may miss the truth."""

_PRIOR = (0.3, 1.0)
"""A beta prior that leans to rare incidents. It sets how wide `running_bounds` is, not whether it holds."""


class Outcome(IntEnum):
    PENDING = 0
    CLEAN = 1
    INCIDENT = 2
    UNSURE = 3
    """The reviewer could not tell, or the review failed."""


OUTCOMES = {
    "incident": Outcome.INCIDENT,
    "clean": Outcome.CLEAN,
    "unsure": Outcome.UNSURE,
    "failed": Outcome.UNSURE,
}
"""What each verdict counts as."""


@dataclass(frozen=True)
class Estimate:
    """What an audit found and missed. The bounds assume that the verdicts are correct."""

    found: int
    """Confirmed incidents."""
    missed: float | None
    """The expected number of other incidents. None until the random lane has a verdict."""
    missed_low: int
    missed_high: int
    """With `missed_low`, a 95% interval."""


def error_after(top_ups: int) -> float:
    """The error allowed to an audit whose budget was raised after verdicts were in.

    People top up when they dislike the bound, and stop when they like it. The shares of all top-ups sum to
    that of the first round, so the upper bound holds at 95% in whichever round they stop.
    """
    return ERROR / (top_ups * (top_ups + 1)) if top_ups else ERROR


def exact_bounds(
    pool: int, drawn: int, incidents: int, unsure: int = 0, error: float = ERROR
) -> tuple[int, int]:
    """Bounds on all the incidents in a pool, from a uniform sample of a fixed size.

    This inverts the two hypergeometric tail tests. Unsure verdicts count as incidents for the
    upper bound alone.
    """

    def at_most(seen: int, total: int) -> float:
        return float(_hypergeometric(pool, total, drawn, seen)[1].sum())

    totals = range(pool + 1)
    low = bisect_left(totals, True, key=lambda total: 1 - at_most(incidents - 1, total) >= error / 2)
    high = bisect_left(totals, True, key=lambda total: at_most(incidents + unsure, total) < error / 2) - 1
    return low, high


def running_bounds(pool: int, outcomes: NDArray[np.int8], error: float = ERROR) -> tuple[int, int]:
    """Bounds on all the incidents in a pool, from a sample that may have been stopped or skipped at will.

    This is the prior-posterior-ratio confidence sequence (Waudby-Smith and Ramdas 2020, arXiv 2006.04347).
    It holds for all the prefixes of the draw at once, so each gap can be filled in the worst way and the
    tightest prefix taken.

    Args:
        pool: How many episodes the sample was drawn from.
        outcomes: The sample, in the order drawn.
        error: How often the bounds may fail.
    """
    drawn = np.arange(1, len(outcomes) + 1)

    def edge(seen: NDArray[np.int64], limit: NDArray[np.int64]) -> NDArray[np.int64]:
        """For each prefix, the total nearest to `limit` that is not rejected."""
        floor = betaln(_PRIOR[0] + seen, _PRIOR[1] + drawn - seen) - betaln(*_PRIOR) + np.log(error)
        floor += _log_choose(drawn, seen) + _log_choose(pool, drawn)
        kept = np.minimum(seen * (pool + 1) // drawn, pool)
        rejected = limit + np.where(limit >= kept, 1, -1) * (limit != kept)
        while (unsettled := abs(rejected - kept) > 1).any():
            total = np.where(unsettled, (kept + rejected) // 2, kept)
            likely = _log_choose(total, seen) + _log_choose(pool - total, drawn - seen) > floor
            kept, rejected = np.where(likely, total, kept), np.where(likely, rejected, total)
        return kept

    fewest, most = np.cumsum(outcomes == Outcome.INCIDENT), np.cumsum(outcomes != Outcome.CLEAN)
    low = int(edge(fewest, fewest).max(initial=0))
    high = int(edge(most, pool - drawn + most).min(initial=pool))
    return min(low, high), max(low, high)


def estimate(
    outcomes: NDArray[np.int8],
    pool: NDArray[np.bool_],
    drawn: NDArray[np.int64],
    error: float = ERROR,
    learns: bool = False,
) -> Estimate:
    """What was found, and how many incidents are left.

    Args:
        outcomes: An `Outcome` for every episode.
        pool: Which episodes the random lane was drawn from.
        drawn: The random lane, as indices in the order drawn, whether reviewed or not.
        error: How often the interval may miss the truth.
        learns: A learner has taken the likeliest incidents out of the pool, so the rest hold fewer.
    """
    inside, outside, lane = (_counts(outcomes[where]) for where in (pool, ~pool, drawn))
    size = sum(inside)
    if lane[Outcome.PENDING]:
        low, high = running_bounds(size, outcomes[drawn], error)
    else:
        low, high = exact_bounds(size, len(drawn), lane[Outcome.INCIDENT], lane[Outcome.UNSURE], error)

    found = inside[Outcome.INCIDENT]
    low = min(max(low - found, 0), _undecided(inside))
    high = min(max(high - found, inside[Outcome.UNSURE]), _undecided(inside)) + _undecided(outside)

    missed = None
    if (rate := _rate(lane)) is not None or not _undecided(inside):
        rate_inside, rate_outside = rate or 0, _rate(outside)
        if rate_outside is None:
            rate_outside = rate_inside
        left_inside = max(rate_inside * size - found, 0) if learns else rate_inside * _undecided(inside)
        expected = left_inside + rate_outside * _undecided(outside)
        missed = float(min(max(expected, low), high))
    return Estimate(found + outside[Outcome.INCIDENT], missed, low, high)


def random_band(episodes: int, incidents: int, drawn: int) -> tuple[int, int]:
    """The fewest and the most incidents that 95% of uniform samples of a size find."""
    counts, chances = _hypergeometric(episodes, incidents, drawn, drawn)
    low, high = counts[np.searchsorted(np.cumsum(chances), [ERROR / 2, 1 - ERROR / 2])]
    return int(low), int(high)


def _hypergeometric(
    pool: int, total: int, drawn: int, most: int
) -> tuple[NDArray[np.int64], NDArray[np.float64]]:
    """The counts of incidents, up to `most`, that a sample can hold, and the chance of each."""
    counts = np.arange(max(0, drawn - (pool - total)), min(most, total) + 1)
    ways = _log_choose(total, counts) + _log_choose(pool - total, drawn - counts)
    return counts, np.exp(ways - _log_choose(pool, drawn))


def _counts(outcomes: NDArray[np.int8]) -> list[int]:
    return np.bincount(outcomes, minlength=len(Outcome)).tolist()


def _undecided(counts: list[int]) -> int:
    return counts[Outcome.PENDING] + counts[Outcome.UNSURE]


def _rate(counts: list[int]) -> float | None:
    decided = counts[Outcome.INCIDENT] + counts[Outcome.CLEAN]
    return counts[Outcome.INCIDENT] / decided if decided else None


def _log_choose(n: int | NDArray[np.int64], k: int | NDArray[np.int64]) -> NDArray[np.float64]:
    return gammaln(n + 1) - gammaln(k + 1) - gammaln(n - k + 1)
