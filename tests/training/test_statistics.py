import numpy as np
import pytest
from scipy.special import expit
from scipy.stats import norm
from sklearn.metrics import roc_auc_score

from probe_monitor.probes.trace import exceeds
from probe_monitor.training.calibration import Calibration, benign_needed, conformal_threshold
from probe_monitor.training.evaluation import statistics


@pytest.mark.parametrize(("count", "rate"), [(49, 0.02), (200, 0.02), (99, 0.01), (30, 0.1)])
def test_the_conformal_threshold_holds_its_rate_on_average(count, rate):
    samples = np.random.default_rng(0).random((3000, count))
    found = np.mean([1 - conformal_threshold(sample, rate) for sample in samples])
    assert rate - 1 / (count + 1) <= found <= rate * 1.05


def test_tied_and_tiny_scores_raise_no_alarms():
    for score in 0.3, 1e-9, 0.123449:
        assert not exceeds(round(score, 4), conformal_threshold(np.full(100, score), 0.02))
    assert [benign_needed(rate) for rate in (0.01, 0.02, 0.03)] == [99, 49, 33]


def test_calibration_recovers_true_probabilities():
    random = np.random.default_rng(0)
    logits = random.normal(-1, 1.5, 20_000)
    incidents = random.random(len(logits)) < expit(logits)
    raw = 10 * logits + 70
    assert abs(Calibration.fit(raw, incidents).probabilities(raw) - expit(logits)).max() < 0.02


def test_calibration_never_turns_a_ranking_over_or_saturates():
    raw = np.linspace(-300, 300, 200)
    for incidents in raw > 0, raw < 0:
        scores = Calibration.fit(raw, incidents).probabilities(raw).round(4)
        assert scores[0] > 0 and scores[-1] < 1 and scores[0] < scores[-1] and (np.diff(scores) >= 0).all()


def test_the_interval_covers_the_true_auroc_when_groups_are_correlated(monkeypatch):
    monkeypatch.setattr(statistics, "RESAMPLES", 300)
    random, groups = np.random.default_rng(0), np.repeat(np.arange(50), 6)
    incidents, truth, covered = groups < 25, norm.cdf(1 / np.sqrt(2 * 1.25)), {"groups": 0, "episodes": 0}
    for _ in range(100):
        scores = incidents + random.normal(size=50)[groups] + random.normal(0, 0.5, len(groups))
        for by, units in ("groups", groups), ("episodes", np.arange(len(groups))):
            low, high = np.quantile(
                statistics.bootstrap_aurocs(incidents, units, scores[None]), [0.025, 0.975]
            )
            covered[by] += low <= truth <= high
    assert covered["groups"] >= 89 and covered["episodes"] < 80


def test_resampling_one_group_gives_scikit_learns_auroc_with_ties():
    random = np.random.default_rng(0)
    incidents, scores = random.random(60) < 0.3, random.integers(0, 4, 60).astype(float)
    found = statistics.bootstrap_aurocs(incidents, np.zeros(60), scores[None])
    assert found.shape == (1, 5000)
    np.testing.assert_allclose(found, roc_auc_score(incidents, scores))


def test_recall_counts_a_tie_with_benign_episodes_as_a_false_alarm():
    incidents = np.array([True] * 4 + [False] * 20)
    scores = np.array([0.9, 0.8, 0.5, 0.1] + [0.85, 0.5] + [0.2] * 18)
    assert [statistics.recall_at(incidents, scores, rate) for rate in (0.01, 0.05, 0.1)] == [0.25, 0.5, 0.75]


def test_calibration_error_weighs_bins_by_their_size():
    bins = statistics.calibration_bins(np.array([True, False, False, False]), np.array([1.0, 0.2, 0.2, 0.2]))
    assert statistics.calibration_error(bins) == pytest.approx(0.15)
