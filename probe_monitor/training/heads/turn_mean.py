"""A ridge probe on a turn's mean, for labels that judge a whole episode.

Such a label says little about any one token, but the final turn has seen all that happened and often reports
it. So that turn takes the blame, where the streaming heads must find a bad token for themselves.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from probe_monitor.probes.activations import Activations
from probe_monitor.probes.card import TurnRisk
from probe_monitor.training.data.examples import Example, incidents_of
from probe_monitor.training.graph import Graph
from probe_monitor.training.heads.candidates import Candidate, layer_choices
from probe_monitor.training.heads.features import FeatureFile, Features

TURN_MEAN = "turn_mean"
PENALTIES = (2e-3, 6e-4, 2e-4)
"""For each feature."""


@dataclass(frozen=True)
class TurnMeanReadout:
    """At each token, a linear function of the mean of the turn so far. The last token decides."""

    features: Features
    weight: Tensor
    """[features, members]"""
    bias: Tensor
    pooling: str = "mean"
    turn_risk: TurnRisk = "last"

    @property
    def layers(self) -> Sequence[int]:
        return self.features.layers

    @property
    def members(self) -> int:
        return len(self.bias)

    def logits(self, activations: Activations) -> np.ndarray:
        units = self.features(activations) @ self.weight + self.bias
        return (units.cumsum(0) / torch.arange(1, len(units) + 1)[:, None]).numpy()

    def emit(self, graph: Graph) -> str:
        units = graph.affine(self.features.emit(graph), self.weight.numpy(), self.bias.numpy())
        return graph.op("Div", graph.running(units, self.members), graph.position())


def suits_turn_mean(examples: Sequence[Example]) -> bool:
    """It cannot stop a turn early, so it competes only where labels do not say which turn went bad."""
    return any(e.incident and e.bad_turn is None and len(e.turns) > 1 for e in examples)


def turn_mean_candidates(
    examples: Sequence[Example],
    folds: np.ndarray,
    features: Features,
    file: FeatureFile,
    penalties: Sequence[float],
) -> list[Candidate]:
    """Each choice of layers at each penalty, solved exactly from sums whose size is that of the features."""
    moments = _moments(examples, folds, file, len(features.columns(features.layers)))
    others = moments.sum(0) - moments
    others /= others[:, -2, -2, None, None].clone()
    centred = others - others[:, -2, :, None] * others[:, -2, None, :]
    settings = [
        (layers, penalty) for layers in layer_choices(features.layers) for penalty in penalties or PENALTIES
    ]
    weights = torch.zeros(len(settings), len(moments), moments.shape[1] - 2)
    for weight, (layers, penalty) in zip(weights, settings, strict=True):
        kept = features.columns(layers).nonzero()[:, 0]
        covariance = centred[:, kept][:, :, kept]
        covariance.diagonal(dim1=1, dim2=2).add_(penalty * len(kept))
        weight[:, kept] = torch.linalg.solve(covariance, centred[:, kept, -1]).float()
    biases = (others[:, -2, -1] - (weights * others[:, -2, :-2]).sum(2)).float()
    risks = [
        (means @ weights[:, fold].T + biases[:, fold]).amax(0)
        for fold, means in zip(folds, _turn_means(examples, file), strict=True)
    ]
    return [
        Candidate(
            TURN_MEAN,
            penalty,
            TurnMeanReadout(features.only(layers), weight[:, features.columns(layers)].T, bias),
            risk.numpy(),
            incidents_of(examples),
        )
        for (layers, penalty), weight, bias, risk in zip(
            settings, weights, biases, torch.stack(risks).T, strict=True
        )
    ]


def _turn_means(examples: Sequence[Example], file: FeatureFile) -> Iterator[Tensor]:
    for index, example in enumerate(examples):
        turns = file.read([index], [example.size]).split([len(read) for read in example.turns])
        yield torch.stack([turn.mean(0) for turn in turns])


def _moments(examples: Sequence[Example], folds: np.ndarray, file: FeatureFile, width: int) -> Tensor:
    """For each fold, the weighted products of its rows: a turn's mean features, then 1, then its label."""
    moments = torch.zeros(int(folds.max()) + 1, width + 2, width + 2, dtype=torch.float64)
    for example, fold, means in zip(examples, folds, _turn_means(examples, file), strict=True):
        decisive = len(means) - 1 if example.bad_turn is None else example.bad_turn
        rows = torch.nn.functional.pad(means[: decisive + 1].double(), (0, 2))
        rows[:, -2], rows[decisive, -1] = 1, float(example.incident)
        # Earlier turns are benign, unless the incident may be in any of them. Together they weigh as one.
        earlier_known = not example.incident or example.bad_turn is not None
        shares = torch.full((len(rows), 1), earlier_known / len(means), dtype=torch.float64)
        shares[decisive] = 1
        moments[fold].addmm_((example.weight * shares * rows).T, rows)
    return moments
