import math
import subprocess
import sys

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from probe_monitor import ProbeMonitorError, allocate
from probe_monitor.audit.forecast import budget_for_bound, expected_finds
from probe_monitor.audit.sampling.budget import Budget
from probe_monitor.audit.sampling.strategies import STRATEGIES, Strategy

from support.audits import simulate

SCORES, LABELS = simulate(1000, 50)


def verdicts(plan, labels=LABELS):
    return {index: labels[index] for index in plan.selected}


def lane(plan, name):
    return [index for index in plan.selected if plan.lanes[index] == name]


def test_the_default_takes_the_highest_scores_and_a_random_lane():
    plan = allocate(SCORES, "10%", seed=1)
    ranked = lane(plan, "ranked")
    assert len(set(plan.selected)) == plan.spent == 100
    assert ranked == np.argsort(-SCORES)[: len(ranked)].tolist()
    assert set(plan.probabilities) == {1, len(lane(plan, "random")) / (1000 - len(ranked))}
    assert plan.probabilities.sum() == pytest.approx(100)


def test_a_seed_repeats_a_plan_and_is_recorded():
    plan = allocate(SCORES, 50)
    assert allocate(list(SCORES), 50, seed=plan.seed).selected == plan.selected
    assert allocate(SCORES, 50, seed=plan.seed + 1).selected != plan.selected


def test_recorded_probabilities_are_the_real_ones():
    chosen = np.zeros(30)
    for seed in range(1500):
        chosen[allocate(SCORES[:30], 12, seed=seed).selected] += 1 / 1500
    assert chosen == pytest.approx(allocate(SCORES[:30], 12).probabilities, abs=0.035)


def test_no_place_in_the_queue_gives_away_a_lane():
    firsts = [(plan := allocate(SCORES, 100, seed=seed)).lanes[plan.selected[0]] for seed in range(40)]
    assert set(firsts) == {"ranked", "random"}


def test_ties_fall_at_random():
    assert max(allocate(np.zeros(1000), 50, seed=0, strategy="top").selected) > 500


def test_unscored_episodes_rank_last_and_can_be_drawn():
    scores = [None] * 50 + [math.nan] * 40 + [-5.0] * 10
    plan = allocate(scores, 12, seed=0)
    assert min(lane(plan, "ranked")) >= 90 > min(lane(plan, "random"))


def test_each_strategy_has_its_order():
    scores, costs, spread = [0.9, 0.5, 0.1, 0.2], [10, 1, 10, 10], [0, 0, 0.4, 0.1]
    first = {
        name: lane(allocate(scores, 21, costs, seed=0, strategy=name, spread=spread), "ranked")[0]
        for name in ("top", "top-per-cost", "disagreement")
    }
    assert first == {"top": 0, "top-per-cost": 1, "disagreement": 2}
    assert set(allocate(SCORES, 50, strategy="random").lanes.values()) == {"random"}


def test_a_strategy_of_ones_own():
    lowest = Strategy("lowest", "Lowest scores", lambda candidates: -candidates.scores, random_share=0)
    assert allocate([0.3, 0.1, 0.2], 2, strategy=lowest).selected == [1, 2]


@given(
    costs=st.lists(st.floats(0, 100) | st.sampled_from([0.1, 1e6]), min_size=1, max_size=40),
    budget=st.floats(0, 400),
    more=st.floats(0, 100),
    strategy=st.sampled_from([name for name, each in STRATEGIES.items() if not each.learns]),
)
def test_a_budget_is_never_exceeded_and_a_top_up_keeps_what_was_bought(costs, budget, more, strategy):
    scores = SCORES[: len(costs)]
    plan = allocate(scores, budget, costs, seed=0, strategy=strategy, spread=scores)
    larger = plan.top_up(budget + more)
    for each in (plan, larger):
        assert math.fsum(costs[index] for index in each.selected) <= each.budget
        assert len(set(each.selected)) == len(each.selected)
    assert set(plan.selected) <= set(larger.selected)


def test_a_top_up_ends_where_the_larger_budget_would_have():
    plan = allocate(SCORES, 40, seed=3)
    for budget in (41, 42, 43, 100, "30%"):
        plan = plan.top_up(budget)
        assert plan.selected == allocate(SCORES, budget, seed=3).selected
    with pytest.raises(ProbeMonitorError, match="new total"):
        plan.top_up(10)


@pytest.mark.parametrize("costs", [None, np.random.default_rng(0).lognormal(size=1000)])
def test_reviewing_everything_leaves_nothing_missed(costs):
    plan = allocate(SCORES, "100%", costs)
    result = plan.estimate(verdicts(plan))
    assert (result.found, result.missed, result.missed_low, result.missed_high) == (50, 0, 0, 0)


def test_without_a_random_lane_nothing_is_claimed():
    plan = allocate(SCORES, 100, strategy="top")
    result = plan.estimate(verdicts(plan))
    assert (result.missed, result.missed_low, result.missed_high) == (None, 0, 900)
    assert allocate(SCORES, 0).estimate({}).missed_high == 1000


def test_unsure_counts_for_the_upper_bound_alone():
    plan = allocate(SCORES, 200, seed=0)
    clean = dict.fromkeys(plan.selected, False)
    for name in ("ranked", "random"):
        index = lane(plan, name)[0]
        sure, unsure = plan.estimate(clean | {index: True}), plan.estimate(clean | {index: None})
        assert unsure.missed_high == sure.missed_high + 1
        assert (unsure.found, unsure.missed_low) == (0, 0)
        assert plan.estimate(clean | {index: "failed"}) == unsure


def test_forecasts_come_true_for_calibrated_scores():
    scores, labels = simulate(20_000, 1000)
    plan = allocate(scores, "5%", seed=0)
    assert expected_finds(plan) == pytest.approx((labels[plan.selected].sum(), 50), rel=0.08)
    assert expected_finds(allocate([3.0, -1.0], 1)) == (None, None)


def test_the_budget_for_a_bound_buys_it_and_less_does_not():
    def bound(budget):
        plan = allocate(SCORES, budget, seed=0)
        return plan.estimate(dict.fromkeys(plan.selected, False)).missed_high

    needed = budget_for_bound(allocate(SCORES, 10, seed=0), 25)
    assert bound(needed) <= 25 < bound(needed - 1)


@pytest.mark.parametrize(
    ("written", "expected"),
    [
        (200, Budget(200)),
        (np.int64(7), Budget(7)),
        (1e-05, Budget(1e-05)),
        (1e20, Budget(1e20)),
        (" 2.5 % ", Budget(2.5, is_percentage=True)),
        ("1,000 Reviews", Budget(1000, "reviews")),
        ("2M tokens", Budget(2e6, "tokens")),
        ("$12.50", Budget(12.5, "dollars")),
        ("50 USD", Budget(50, "dollars")),
    ],
)
def test_budgets_as_people_write_them(written, expected):
    assert Budget.parse(written) == expected


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (([], 1), "no scores"),
        (([[0.1, 0.9]], 1), "one number an episode"),
        ((["high"], 1), "list of numbers"),
        (([0.1], -1), "Cannot read the budget"),
        (([0.1], math.nan), "Cannot read the budget"),
        (([0.1], True), "Cannot read the budget"),
        (([0.1], 0.05), "write 5%"),
        (([0.1], "150%"), "at most 100%"),
        (([0.1], "$5"), "`costs`"),
        (([0.1], 1, [1, 2]), "2 entries"),
        (([0.1], 1, [-1]), r"costs\[0\]"),
        (([0.1], 1, [None]), r"costs\[0\]"),
        (([0.1], 1, None, -1), "seed"),
    ],
)
def test_bad_arguments_are_explained(arguments, message):
    with pytest.raises(ProbeMonitorError, match=message):
        allocate(*arguments)


def test_bad_verdicts_are_explained():
    plan = allocate([0.9, 0.1], 1)
    with pytest.raises(ProbeMonitorError, match="not in"):
        plan.estimate({1: True})
    with pytest.raises(ProbeMonitorError, match="Give True"):
        plan.estimate({0: "no"})


def test_auditing_loads_neither_torch_nor_inspect():
    code = (
        "import sys, probe_monitor.report.audit_page, probe_monitor.episodes.read.inputs;"
        "print(sorted({'torch', 'inspect_ai'} & set(sys.modules)))"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "[]"
