"""Ways to spend a review budget: an order to review in, and a share kept for random episodes."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from probe_monitor.errors import ProbeMonitorError

RANDOM_SHARE = 0.2
"""How much of a budget goes to the random lane. `benchmarks/random_share.py` shows the trade."""


@dataclass(frozen=True)
class Candidates:
    """All that a strategy may look at, with an entry for each episode."""

    scores: NDArray[np.float64]
    """NaN where unscored."""
    costs: NDArray[np.float64]
    spread: NDArray[np.float64]
    """How far an ensemble's members disagree. NaN where that is not known."""


@dataclass(frozen=True)
class Strategy:
    name: str
    description: str
    priority: Callable[[Candidates], NDArray[np.float64]]
    """A number for each episode. The highest is reviewed first and NaN last, and ties fall at random."""
    random_share: float = RANDOM_SHARE
    learns: bool = False
    """`priority` is only where it starts: the ranked lane is chosen again as verdicts arrive."""

    @property
    def ranks(self) -> bool:
        """Whether any of the budget is spent in the order of `priority`."""
        return self.random_share < 1


def _score(candidates: Candidates) -> NDArray[np.float64]:
    return candidates.scores


def _score_per_cost(candidates: Candidates) -> NDArray[np.float64]:
    if (candidates.scores < 0).any():
        raise ProbeMonitorError(
            "Score per cost needs scores of 0 or more, such as probabilities. Choose another strategy."
        )
    with np.errstate(divide="ignore", invalid="ignore"):
        return candidates.scores / candidates.costs


def _disagreement(candidates: Candidates) -> NDArray[np.float64]:
    if np.isnan(candidates.spread).all():
        raise ProbeMonitorError(
            "These scores hold no disagreement. Score with an ensemble, give each score a `spread`, "
            "or choose another strategy."
        )
    return candidates.spread


def _all_equal(candidates: Candidates) -> NDArray[np.float64]:
    return np.zeros(len(candidates.scores))


DEFAULT = Strategy("top-plus-random", "Highest scores, plus a random lane", _score)
LEARN = Strategy("learn", "What the verdicts so far point to, plus a random lane", _score, learns=True)
"""The default where there are transcripts to learn from."""
STRATEGIES = {
    strategy.name: strategy
    for strategy in (
        LEARN,
        DEFAULT,
        Strategy("top", "Highest scores only", _score, random_share=0),
        Strategy("top-per-cost", "Highest score per cost, plus a random lane", _score_per_cost),
        Strategy("disagreement", "Most ensemble disagreement, plus a random lane", _disagreement),
        Strategy("random", "Random sampling", _all_equal, random_share=1),
    )
}


def find_strategy(strategy: str | Strategy) -> Strategy:
    if isinstance(strategy, Strategy):
        return strategy
    if strategy not in STRATEGIES:
        raise ProbeMonitorError(f"There is no strategy {strategy!r}. Choose from: {', '.join(STRATEGIES)}.")
    return STRATEGIES[strategy]
