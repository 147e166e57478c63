"""The search for the best head and settings: what each family of heads is given, and what it returns."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np
from numpy.typing import NDArray
from sklearn.metrics import roc_auc_score

from probe_monitor.probes.card import Trial
from probe_monitor.training.calibration import Calibration
from probe_monitor.training.data.examples import Example
from probe_monitor.training.data.reading import Progress
from probe_monitor.training.detector import Readout
from probe_monitor.training.heads.features import FeatureFile, Features


@dataclass(frozen=True, eq=False)
class Search:
    """The data that heads are cross-validated on, and the settings that the user fixed."""

    examples: Sequence[Example]
    folds: np.ndarray
    """Each example's fold."""
    layers: list[int]
    own: bool
    """Whether the turns are the model's own."""
    pooling: str | None
    penalty: float | None
    seed: int
    progress: Progress
    cleanup: ExitStack

    @property
    def n_folds(self) -> int:
        return int(self.folds.max()) + 1

    @property
    def layer_choices(self) -> list[list[int]]:
        """Each layer alone, then all together."""
        alone = [[layer] for layer in self.layers]
        return [*alone, self.layers] if len(alone) > 1 else alone

    def penalties(self, defaults: Sequence[float]) -> Sequence[float]:
        return [self.penalty] if self.penalty else defaults

    @cached_property
    def features(self) -> Features:
        return Features.fit(self.examples, self.layers, self.own, self.seed)

    @cached_property
    def feature_file(self) -> FeatureFile:
        """Written on first use, and shared by all the heads that read tokens' features."""
        with self.progress("Preparing features", len(self.examples)) as advance:
            file = FeatureFile(self.features, self.examples, advance)
        self.cleanup.callback(file.close)
        return file


@dataclass(frozen=True, eq=False)
class Candidate:
    """A head at one setting, fitted once for each fold."""

    head: str
    penalty: float | None
    readout: Readout
    risks: np.ndarray
    """Each episode's highest logit, from the member that never saw its group."""
    incidents: NDArray[np.bool_]

    @cached_property
    def loss(self) -> float:
        """Steadier than AUROC, and it still tells apart two recipes that both rank perfectly."""
        return Calibration.fit(self.risks, self.incidents).loss(self.risks, self.incidents)

    def trial(self, chosen: bool) -> Trial:
        return Trial(
            head=self.head,
            layers=list(self.readout.layers),
            penalty=self.penalty,
            validation_auroc=round(roc_auc_score(self.incidents, self.risks), 4),
            validation_loss=round(self.loss, 4),
            chosen=chosen,
        )


class Trainer(ABC):
    """An entry of `HEADS`: how a head is fitted, and which options it takes. A subclass is a family."""

    takes_penalty = False
    takes_pooling = False
    gives_probabilities = True
    """Whether an ensemble may average its scores in a soft vote."""

    def competes(self, search: Search) -> bool:
        """Whether `auto` tries it."""
        return False

    @classmethod
    @abstractmethod
    def cross_validate(cls, heads: Mapping[str, Self], search: Search) -> list[Candidate]:
        """Try some heads of this family, given by name, at each of their settings."""
