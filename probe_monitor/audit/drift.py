"""Whether an audit's scores still look like those that the probe was calibrated on."""

import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from probe_monitor.audit.queue.store import ProbeNote

FALSE_WARNINGS = 0.01
SMALLEST_SHIFT = 0.1
"""A shift of less than this share of the episodes is not worth a warning, however certain."""


@dataclass(frozen=True)
class Drift:
    """Where the two distributions part most."""

    score: float
    share_above: float
    """The share of this audit's scored episodes above that score."""
    calibrated_share_above: float
    """The same for the benign episodes of calibration."""


def find_drift(scores: NDArray[np.float64], probe: ProbeNote | None, incident_rate: float) -> Drift | None:
    """A gap at one of the calibration's quantiles that neither chance nor incidents explain.

    This is the two-sample Kolmogorov-Smirnov bound, widened for a share `incident_rate` of the episodes
    that may score higher.
    """
    scores = scores[~np.isnan(scores)]
    if not probe or not probe.benign_quantiles or not probe.benign_episodes or not len(scores):
        return None
    chance = math.sqrt(math.log(2 / FALSE_WARNINGS) / 2 * (1 / len(scores) + 1 / probe.benign_episodes))

    def excess(below: float, score: float) -> float:
        return max(below * (1 - incident_rate) - (scores <= score).mean(), (scores < score).mean() - below)

    below, score = max(probe.benign_quantiles.items(), key=lambda quantile: excess(*quantile))
    if excess(below, score) <= max(chance, SMALLEST_SHIFT):
        return None
    return Drift(score, float((scores > score).mean()), 1 - below)
