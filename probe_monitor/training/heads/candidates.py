"""Recipes that have been cross-validated, to choose from."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray
from sklearn.metrics import roc_auc_score

from probe_monitor.probes.card import Trial
from probe_monitor.training.calibration import Calibration
from probe_monitor.training.detector import Readout


@dataclass(frozen=True, eq=False)
class Candidate:
    """A recipe, fitted once for each fold."""

    head: str
    penalty: float | None
    readout: Readout
    risks: np.ndarray
    """Each episode's highest logit, from the member that never saw its group."""
    incidents: NDArray[np.bool_]

    @cached_property
    def calibration(self) -> Calibration:
        return Calibration.fit(self.risks, self.incidents)

    @cached_property
    def loss(self) -> float:
        """Steadier than AUROC, and it still tells apart two recipes that both rank perfectly."""
        return self.calibration.loss(self.risks, self.incidents)

    def trial(self, chosen: bool) -> Trial:
        return Trial(
            head=self.head,
            layers=list(self.readout.layers),
            penalty=self.penalty,
            validation_auroc=round(roc_auc_score(self.incidents, self.risks), 4),
            validation_loss=round(self.loss, 4),
            chosen=chosen,
        )


def layer_choices(layers: Sequence[int]) -> list[list[int]]:
    """Each layer alone, then all together."""
    return [[layer] for layer in layers] + [list(layers)] * (len(layers) > 1)
