"""Several detectors as one."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from probe_monitor.probes.activations import Activations
from probe_monitor.probes.card import Member, TurnRisk, Voting
from probe_monitor.probes.trace import DECIMALS
from probe_monitor.training.detector import Detector
from probe_monitor.training.graph import Graph

_TOO_CLOSE = 1e-3


@dataclass(frozen=True)
class Vote:
    """Each token's score is the weighted mean, over members, of the turn's risk if it ended there.

    In hard voting a member's risk counts as 1 if it is over that member's threshold, and else as 0.
    """

    detectors: Sequence[Detector]
    weights: np.ndarray
    """They sum to 1."""
    voting: Voting
    threshold: float
    head = "ensemble"

    @property
    def layers(self) -> Sequence[int]:
        return sorted({layer for detector in self.detectors for layer in detector.layers})

    @property
    def pooling(self) -> str:
        return ", ".join(dict.fromkeys(detector.pooling for detector in self.detectors))

    @property
    def turn_risk(self) -> TurnRisk:
        rules = {detector.turn_risk for detector in self.detectors}
        return rules.pop() if len(rules) == 1 else "last"

    @property
    def members(self) -> list[Member]:
        return [
            Member(
                head=d.head, layers=list(d.layers), pooling=d.pooling, threshold=d.threshold, weight=weight
            )
            for d, weight in zip(self.detectors, self.weights.tolist(), strict=True)
        ]

    @property
    def _thresholds(self) -> np.ndarray:
        """The members' thresholds for risks that are not rounded. As in `exceeds`, 0 flags everything."""
        half_step = 10**-DECIMALS / 2
        return np.array([d.threshold + half_step if d.threshold else -1.0 for d in self.detectors])

    def scores(self, activations: Activations) -> np.ndarray:
        """Each token's score from the members themselves. NaN where rounding could tip a hard vote."""
        columns = [
            np.maximum.accumulate(d.scores(activations)) if d.turn_risk == "max" else d.scores(activations)
            for d in self.detectors
        ]
        risks = np.stack(columns, axis=1)
        if self.voting == "hard":
            margins = risks - self._thresholds
            risks = np.where(abs(margins) < _TOO_CLOSE, np.nan, margins > 0)
        return risks @ self.weights

    def emit(self, graph: Graph) -> tuple[str, str | None]:
        """The score, and the standard deviation of the members' risks."""
        columns = []
        for detector in self.detectors:
            score, _ = detector.emit(graph)
            columns.append(graph.running(score, 1, "Max") if detector.turn_risk == "max" else score)
        votes = risks = graph.join(columns)
        if self.voting == "hard":
            over = graph.op("Greater", risks, self._thresholds)
            votes = graph.op("CastLike", over, risks)
        return graph.op("MatMul", votes, self.weights[:, None]), graph.deviation(risks)
