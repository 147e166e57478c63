import numpy as np
import pytest

from probe_monitor.audit.pacing import Entry, LiveBudget
from probe_monitor.harness.ledger import open_ledger

from support.live_runs import BUDGET, CASES, SIZE, simulate

EPISODES = [str(index) for index in range(100)]


@pytest.mark.parametrize("case", CASES)
def test_the_interval_covers_and_nothing_is_overspent(case):
    runs = [simulate(seed, **CASES[case]) for seed in range(60)]
    assert np.mean([run.covered for run in runs]) >= 0.95
    assert max(run.spent for run in runs) <= BUDGET


@pytest.mark.parametrize("case", ["every episode flagged", "tied scores"])
def test_the_budget_lasts_the_run_and_is_used(case):
    runs = [simulate(seed, **CASES[case]) for seed in range(20)]
    assert 0.4 < np.mean([np.mean(np.array(run.granted) >= SIZE / 2) for run in runs]) < 0.6
    assert np.mean([run.spent for run in runs]) > 0.9 * BUDGET


def test_a_short_budget_goes_to_the_highest_flags():
    runs = [simulate(seed, threshold=-np.inf) for seed in range(20)]
    ranks = [np.mean(run.scores[:, None] < run.scores[run.granted]) for run in runs]
    assert np.mean(ranks) > 0.88


def test_an_ample_budget_reviews_every_flag():
    for seed in range(20):
        run = simulate(seed, incidents=5, threshold=2.0)
        assert run.granted == np.flatnonzero(run.scores > 2.0).tolist()


def test_pacing_ignores_the_lane():
    def grants(drawn):
        budget = LiveBudget(20, EPISODES, "seed")
        budget.drawn = frozenset(drawn)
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


def test_processes_share_a_ledger_and_a_torn_line_does_no_harm(tmp_path, monkeypatch):
    monkeypatch.setenv("PROBE_MONITOR_CACHE", str(tmp_path))
    first, second = (open_ledger("task", ["probe"], 4, ["a"]) for _ in range(2))

    def ask(ledger):
        return ledger.enter(lambda budget: budget.flag("a", 0.9))

    assert ask(first) and ask(second)
    (file,) = tmp_path.rglob("*.jsonl")
    file.write_text(file.read_text() + '\n["flag", "a", 0.')
    first.enter(lambda _: Entry("end", "a"))
    restarted = open_ledger("task", ["probe"], 4, ["a"])
    assert [ask(ledger) for ledger in (restarted, second, first, restarted)] == [True, True, False, False]
    assert ask(open_ledger("another task", ["probe"], 4, ["a"]))
