"""From logits to probabilities, and from a false-alarm rate to a threshold."""

import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from scipy.optimize import minimize
from scipy.special import expit, log_expit

from probe_monitor.probes.trace import DECIMALS
from probe_monitor.training.graph import Graph

LOGIT_LIMIT = 9.0
"""Logits bend towards this, so that scores do not tie at 0 or 1 once they are rounded."""


@dataclass(frozen=True)
class Calibration:
    """An increasing map from a head's logit to the probability of an incident."""

    slope: float = 1.0
    offset: float = 0.0
    limit: float | None = None

    @staticmethod
    def fit(
        logits: np.ndarray,
        incidents: NDArray[np.bool_],
        keep_boundary: bool = False,
        weights: np.ndarray | None = None,
    ) -> "Calibration":
        """Platt scaling (Platt 1999), on logits from outside the fit. `keep_boundary` leaves 0 at 0.5."""
        positives, negatives = incidents.sum(), (~incidents).sum()
        # Platt's softened targets keep a small sample that happens to separate from claiming certainty.
        targets = np.where(incidents, (positives + 1) / (positives + 2), 1 / (negatives + 2))
        logits = logits.astype(np.float64)
        centre, scale = 0.0 if keep_boundary else float(logits.mean()), max(float(logits.std()), 1e-3)

        def candidate(point: np.ndarray) -> Calibration:
            slope = float(point[0]) / scale
            return Calibration(slope, float(point[1]) - slope * centre, LOGIT_LIMIT)

        bounds = [(0.05, None), (0, 0) if keep_boundary else (None, None)]
        best = minimize(
            lambda point: candidate(point).loss(logits, targets, weights), [1.0, 0.0], bounds=bounds
        )
        return candidate(best.x)

    def logits(self, raw: np.ndarray) -> np.ndarray:
        scaled = self.slope * raw + self.offset
        return scaled if self.limit is None else self.limit * np.tanh(scaled / self.limit)

    def probabilities(self, raw: np.ndarray) -> np.ndarray:
        return expit(self.logits(raw))

    def loss(self, raw: np.ndarray, targets: np.ndarray, weights: np.ndarray | None = None) -> float:
        logits = self.logits(raw)
        likelihoods = targets * log_expit(logits) + (1 - targets) * log_expit(-logits)
        return float(-np.average(likelihoods, weights=weights))

    def emit(self, graph: Graph, raw: str) -> str:
        """`probabilities`, in the graph."""
        limit = self.limit or 1.0
        scaled = graph.op("Add", graph.op("Mul", raw, self.slope / limit), self.offset / limit)
        return graph.op("Sigmoid", graph.op("Mul", graph.op("Tanh", scaled), limit) if self.limit else scaled)


def benign_needed(rate: float) -> int:
    """The fewest benign episodes that can support a false-alarm rate."""
    return math.ceil(1 / rate - 1e-9) - 1


def conformal_threshold(benign: np.ndarray, rate: float, weights: np.ndarray | None = None) -> float:
    """The threshold that a new benign episode's risk exceeds with probability at most `rate`.

    That is the ceil((n + 1)(1 - rate))-th lowest of n risks (Vovk, Gammerman and Shafer 2005), rounded as a
    trace rounds them. With fewer than `benign_needed` it is the highest, and the rate is 1 / (n + 1).
    With `weights`, each risk counts as that many, and the new episode as the heaviest that reaches the
    threshold. The rate is then approximate.
    """
    falling = np.argsort(benign)[::-1]
    counts = np.ones(len(benign)) if weights is None else weights[falling]
    weight_above, new_weight = counts.cumsum() - counts, np.maximum.accumulate(counts)
    within_rate = weight_above + new_weight <= rate * (counts.sum() + new_weight) + 1e-9
    rank = max(int(within_rate.sum()), 1)
    threshold = round(float(benign[falling[rank - 1]]), DECIMALS)
    return max(threshold, 10**-DECIMALS)  # 0 would flag everything
