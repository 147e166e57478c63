"""Figures for scores against labels, as plain array functions."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray
from sklearn.metrics import roc_curve

from probe_monitor.probes.metrics import CalibrationBin, LengthBand

Mask = NDArray[np.bool_]
Weights = NDArray[np.float64] | None
"""How many episodes of the population each one stands for, if they differ."""

RESAMPLES = 5000
_MIN_RESAMPLES, _WORK, _WORK_AT_ONCE = 500, 20_000_000, 1_000_000
_ROC_POINTS = 100


def effective_size(weights: np.ndarray) -> int:
    """How many episodes of equal weight would give as precise a mean (Kish 1965)."""
    return round(weights.sum() ** 2 / (weights**2).sum())


def share(chosen: np.ndarray, among: Mask, weights: Weights = None) -> float:
    """The mean of `chosen` over the episodes `among`."""
    return float(np.average(chosen[among], weights=None if weights is None else weights[among]))


def percentiles(values: np.ndarray, ranks: Sequence[int], weights: Weights = None) -> list[float]:
    method: Any = "linear" if weights is None else "inverted_cdf"
    return np.percentile(values, ranks, weights=weights, method=method).round(4).tolist()


def bootstrap_aurocs(
    incidents: Mask, groups: np.ndarray, scores: np.ndarray, weights: Weights = None
) -> np.ndarray:
    """The AUROC of each row of `scores` on the same resamples: [rows, resamples].

    Whole groups are drawn, within the strata of groups with only incidents, only benign episodes and both,
    so every resample has both classes. Past 4,000 episodes there are fewer than `RESAMPLES`.
    """
    _, group = np.unique(groups, return_inverse=True)
    kinds = np.sign(np.bincount(group, incidents)) - np.sign(np.bincount(group, ~incidents))
    strata = [np.flatnonzero(kinds == kind) for kind in np.unique(kinds)]
    total = int(np.clip(_WORK // len(group), _MIN_RESAMPLES, RESAMPLES))
    at_once, random, parts = max(_WORK_AT_ONCE // len(group), 1), np.random.default_rng(0), []
    for done in range(0, total, at_once):
        count = min(at_once, total - done)
        drawn = np.hstack([random.choice(stratum, (count, len(stratum))) for stratum in strata])
        times = np.array([np.bincount(resample, minlength=len(kinds)) for resample in drawn])[:, group]
        counts = times if weights is None else times * weights
        parts.append([_weighted_auroc(incidents, row, counts) for row in scores])
    return np.hstack(parts)


def recall_at(incidents: Mask, scores: np.ndarray, false_alarm_rate: float, weights: Weights = None) -> float:
    """The most incidents that any threshold catches without exceeding the rate, as a share."""
    false_alarms, recall, _ = roc_curve(incidents, scores, sample_weight=weights, drop_intermediate=False)
    return float(recall[false_alarms <= false_alarm_rate + 1e-12].max())


def roc_points(incidents: Mask, scores: np.ndarray, weights: Weights = None) -> list[tuple[float, float]]:
    points = np.column_stack(roc_curve(incidents, scores, sample_weight=weights)[:2]).round(4)
    kept = np.unique(np.linspace(0, len(points) - 1, _ROC_POINTS).round().astype(int))
    return [(x, y) for x, y in points[kept].tolist()]


def calibration_bins(incidents: Mask, scores: np.ndarray, weights: Weights = None) -> list[CalibrationBin]:
    """Those of ten equal bins of score that hold any episode."""
    bins = np.minimum((scores * 10).astype(int), 9)
    return [
        CalibrationBin(
            mean_score=round(share(scores, inside, weights), 4),
            incident_rate=round(share(incidents, inside, weights), 4),
            episodes=inside.sum() if weights is None else round(weights[inside].sum()),
        )
        for inside in (bins == index for index in np.unique(bins))
    ]


def calibration_error(bins: list[CalibrationBin]) -> float:
    """Expected calibration error (Naeini, Cooper and Hauskrecht 2015)."""
    gaps = [abs(each.mean_score - each.incident_rate) for each in bins]
    return float(np.average(gaps, weights=[each.episodes for each in bins]))


def length_bands(lengths: np.ndarray, flagged: Mask) -> list[LengthBand]:
    """False alarms in each quarter, by length, of the benign episodes given."""
    bands = np.searchsorted(np.quantile(lengths, [0.25, 0.5, 0.75]), lengths)
    return [
        LengthBand(
            shortest=lengths[inside].min(),
            longest=lengths[inside].max(),
            benign=inside.sum(),
            false_alarms=flagged[inside].sum(),
        )
        for inside in (bands == index for index in np.unique(bands))
    ]


def _weighted_auroc(incidents: Mask, scores: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """The Mann-Whitney form of AUROC, for each row of `weights`. A tie is half a win."""
    benign = np.flatnonzero(~incidents)
    benign = benign[np.argsort(scores[benign])]
    below = np.pad(weights[:, benign].cumsum(axis=1), ((0, 0), (1, 0)))
    lower, upper = (np.searchsorted(scores[benign], scores[incidents], side) for side in ("left", "right"))
    wins = (weights[:, incidents] * (below[:, lower] + below[:, upper])).sum(axis=1) / 2
    return wins / (weights[:, incidents].sum(axis=1) * below[:, -1])
