"""A fitted probe, before it is a file."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from probe_monitor.probes.activations import Activations
from probe_monitor.probes.card import TurnRisk
from probe_monitor.training.calibration import Calibration
from probe_monitor.training.graph import Graph


class Readout(Protocol):
    """One recipe's fitted weights: a single member, or one for each fold."""

    @property
    def layers(self) -> Sequence[int]: ...

    @property
    def members(self) -> int: ...

    @property
    def pooling(self) -> str: ...

    @property
    def turn_risk(self) -> TurnRisk: ...

    def logits(self, activations: Activations) -> np.ndarray:
        """[tokens, members], each from its token and those before it."""

    def emit(self, graph: Graph) -> str:
        """`logits`, in the graph."""


@dataclass(frozen=True)
class Detector:
    """A readout whose members' mean logit is calibrated, with a threshold."""

    head: str
    readout: Readout
    calibration: Calibration
    threshold: float

    @property
    def layers(self) -> Sequence[int]:
        return self.readout.layers

    @property
    def pooling(self) -> str:
        return self.readout.pooling

    @property
    def turn_risk(self) -> TurnRisk:
        return self.readout.turn_risk

    def scores(self, activations: Activations) -> np.ndarray:
        """Each token's score, from the trained model itself."""
        return self.calibration.probabilities(self.readout.logits(activations).mean(axis=1))

    def emit(self, graph: Graph) -> tuple[str, str | None]:
        """The score and, if there are several members, their disagreement."""
        logits = self.readout.emit(graph)
        each = self.calibration.emit(graph, logits)
        if self.readout.members == 1:
            return each, None
        return self.calibration.emit(graph, graph.mean(logits)), graph.deviation(each)
