import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from probe_monitor.audit.sampling.pacing import BudgetEntry, LiveBudget
from probe_monitor.harness.gate.ledger import Ledger

EPISODES = [str(index) for index in range(100)]


def granted(scores, threshold=-np.inf, seed=0):
    """Which of 500 episodes a paced budget of 60 reviews goes to."""
    budget = LiveBudget(60, [str(index) for index in range(len(scores))], str(seed))
    for index, score in enumerate(scores.tolist()):
        if score > threshold:
            budget.record(budget.flag(str(index), score))
        budget.record(BudgetEntry("end", str(index)))
    return np.array(sorted(int(episode) for episode, paid in budget.paid.items() if paid))


def normal(seed):
    return np.random.default_rng(seed).normal(size=500)


@pytest.mark.parametrize("scores", [normal, lambda seed: np.ones(500)], ids=["spread", "tied"])
def test_a_paced_budget_lasts_the_run_and_is_used(scores):
    runs = [granted(scores(seed), seed=seed) for seed in range(20)]
    assert 0.35 < np.mean([np.mean(run >= 250) for run in runs]) < 0.6
    assert np.mean([len(run) for run in runs]) > 0.9 * 48


def test_a_short_paced_budget_goes_to_the_highest_flags():
    ranks = [np.mean(normal(seed)[:, None] < normal(seed)[granted(normal(seed))]) for seed in range(20)]
    assert np.mean(ranks) > 0.88


def test_an_ample_budget_reviews_every_flag():
    for seed in range(20):
        assert granted(normal(seed), 2.0).tolist() == np.flatnonzero(normal(seed) > 2.0).tolist()


@given(st.lists(st.tuples(st.integers(0, 2), st.booleans()), min_size=1, max_size=30), st.integers(0, 40))
def test_the_cap_holds_and_a_flag_goes_without_only_when_nothing_is_free(episodes, reviews):
    budget = LiveBudget(reviews, [str(index) for index in range(len(episodes))], "seed", paced=False)
    for index, (flags, is_incident) in enumerate(episodes):
        for _ in range(min(flags, 1) if is_incident else flags):
            budget.record(entry := budget.flag(str(index), 1.0))
            assert entry.paid or budget.paid.total() + len(budget.drawn) >= reviews
            assert entry.paid or reviews < len(episodes) or any(flags > 1 for flags, _ in episodes)
            if entry.paid and is_incident:
                budget.record(BudgetEntry("settled", str(index)))
        budget.record(BudgetEntry("end", str(index)))
        budget.record(budget.lane(str(index)))
    assert budget.paid.total() <= reviews


def test_pacing_ignores_the_lane():
    def grants(drawn):
        budget = LiveBudget(20, EPISODES, "seed")
        budget._due = set(drawn)
        for episode, score in zip(EPISODES, np.random.default_rng(0).random(100).round(1), strict=True):
            budget.record(entry := budget.flag(episode, score))
            budget.record(budget.lane(episode))
            yield entry.paid

    assert list(grants(EPISODES[:4])) == list(grants(EPISODES[-4:]))


def test_the_lane_is_uniform_and_follows_from_the_seed():
    lanes = [LiveBudget(50, EPISODES, str(seed)).drawn for seed in range(1000)]
    counts = np.bincount([int(episode) for lane in lanes for episode in lane])
    assert counts.min() > 60 and counts.max() < 140
    assert LiveBudget(50, EPISODES[::-1], "0").drawn == lanes[0]


def test_processes_share_a_ledger_that_is_not_in_the_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("PROBE_MONITOR_CACHE", str(tmp_path))

    def process(task="shared", gate="gate"):
        ledger, budget = Ledger(task), LiveBudget(4, ["a"], task)
        return lambda: ledger.enter(gate, budget, lambda: budget.flag("a", 0.9))

    first, second, restarted = process(), process(), process()
    assert [ask() for ask in (first, second, restarted, second, first, restarted)] == [True] * 4 + [False] * 2
    assert process(task="another")() and process(gate="another")()
    assert not list(tmp_path.iterdir())
