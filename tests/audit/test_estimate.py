from itertools import combinations

import numpy as np
import pytest
from scipy.stats import hypergeom

from probe_monitor.audit.sampling.interval import Outcome, exact_bounds, random_band, running_bounds

from support.coverage import CASES, SIZE, measure


@pytest.mark.parametrize("case", CASES)
def test_the_interval_covers_the_truth_and_the_budget_holds(case):
    covered, high, overspent = measure(case, seeds=200)
    assert covered >= 0.95
    assert overspent == 0
    assert high < 0.6 * SIZE


@pytest.mark.parametrize("case", CASES)
def test_it_covers_with_a_learner_that_is_built_to_mislead_it(case):
    covered, _, overspent = measure(case, 100, "misleading learner")
    assert covered >= 0.95 and overspent == 0


@pytest.mark.parametrize("case", ["a good probe", "dear incidents, topped up", "live, then offline"])
def test_it_covers_with_the_real_learner(case):
    covered, _, overspent = measure(case, 20, "learner")
    assert covered >= 0.95 and overspent == 0


def test_exact_bounds_cover_every_possible_total():
    pool, drawn = 150, 25
    bounds = np.array([exact_bounds(pool, drawn, seen) for seen in range(drawn + 1)])
    for total in range(pool + 1):
        covered = (bounds[:, 0] <= total) & (total <= bounds[:, 1])
        assert hypergeom.pmf(np.arange(drawn + 1), pool, total, drawn)[covered].sum() >= 0.95


def test_exact_bounds_are_no_wider_than_they_must_be():
    low, high = exact_bounds(1860, 60, 5)
    assert hypergeom.cdf(5, 1860, high, 60) >= 0.025 > hypergeom.cdf(5, 1860, high + 1, 60)
    assert hypergeom.sf(4, 1860, low, 60) >= 0.025 > hypergeom.sf(4, 1860, low - 1, 60)


def test_running_bounds_hold_over_every_order_of_a_small_pool():
    held = []
    for places in combinations(range(14), 3):
        outcomes = np.full(14, Outcome.CLEAN, np.int8)
        outcomes[list(places)] = Outcome.INCIDENT
        low, high = running_bounds(14, outcomes[:10], error=0.2)
        held.append(low <= 3 <= high)
    assert 0.8 <= np.mean(held) < 1


def test_a_gap_never_tightens_running_bounds():
    rng = np.random.default_rng(0)
    for _ in range(50):
        outcomes = rng.choice([Outcome.CLEAN, Outcome.INCIDENT], 40, p=[0.8, 0.2]).astype(np.int8)
        low, high = running_bounds(500, outcomes)
        outcomes[rng.choice(40, 3)] = Outcome.PENDING
        wider = running_bounds(500, outcomes)
        assert wider[0] <= low and high <= wider[1]


def test_the_random_band_is_the_hypergeometric_one():
    assert random_band(2000, 40, 200) == tuple(hypergeom.interval(0.95, 2000, 40, 200))
    assert random_band(10, 3, 10) == (3, 3)
    assert random_band(10, 0, 0) == (0, 0)
