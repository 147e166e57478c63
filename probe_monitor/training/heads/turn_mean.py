"""A ridge probe on a turn's mean, for labels that judge a whole episode.

Such a label says little about any one token, but the final turn has seen all that happened and often reports
it. So that turn takes the label, whereas the streaming heads must find a bad token for themselves.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import product
from typing import Self

import numpy as np
import torch
from torch import Tensor

from probe_monitor.probes.activations import Activations
from probe_monitor.probes.card import TurnRisk
from probe_monitor.training.data.examples import incidents_of
from probe_monitor.training.graph import Graph
from probe_monitor.training.heads.features import Features
from probe_monitor.training.heads.search import Candidate, Search, Trainer

PENALTIES = (2e-3, 6e-4, 2e-4)
"""Each is multiplied by the number of features."""
_ONE, _LABEL = -2, -1
"""A row of the regression holds a turn's mean features, then a constant 1, then its label."""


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


class TurnMeanTrainer(Trainer):
    """Solves ridge regression exactly, from sums whose size is that of the features."""

    takes_penalty = True

    def competes(self, search: Search) -> bool:
        """It cannot stop a turn early, so it is for an observer whose labels do not name the bad turn."""
        long_incidents = [e for e in search.examples if e.incident and len(e.turns) > 1]
        return not search.own and any(example.bad_turn is None for example in long_incidents)

    @classmethod
    def cross_validate(cls, heads: Mapping[str, Self], search: Search) -> list[Candidate]:
        features, (mean, covariance) = search.features, _training_statistics(search)
        settings = list(product(heads, search.layer_choices, search.penalties(PENALTIES)))
        weights = torch.zeros(len(settings), search.n_folds, mean.shape[1] - 2)
        for weight, (_, layers, penalty) in zip(weights, settings, strict=True):
            kept = features.columns(layers).nonzero()[:, 0]
            penalised = covariance[:, kept][:, :, kept]
            penalised.diagonal(dim1=1, dim2=2).add_(penalty * len(kept))
            weight[:, kept] = torch.linalg.solve(penalised, covariance[:, kept, _LABEL]).float()
        biases = (mean[:, _LABEL] - (weights * mean[:, :_ONE]).sum(2)).float()
        risks = torch.zeros(len(settings), len(search.examples))
        for index, (fold, means) in enumerate(zip(search.folds, _turn_means(search), strict=True)):
            risks[:, index] = (means @ weights[:, fold].T + biases[:, fold]).amax(0)
        candidates = []
        for (name, layers, penalty), weight, bias, risk in zip(settings, weights, biases, risks, strict=True):
            readout = TurnMeanReadout(features.only(layers), weight[:, features.columns(layers)].T, bias)
            candidates.append(Candidate(name, penalty, readout, risk.numpy(), incidents_of(search.examples)))
        return candidates


def _turn_means(search: Search) -> Iterator[Tensor]:
    """For each example: [turns, features]."""
    for index, example in enumerate(search.examples):
        tokens = search.feature_file.read([index], [example.size])
        yield torch.stack([turn.mean(0) for turn in tokens.split([len(turn) for turn in example.turns])])


def _training_statistics(search: Search) -> tuple[Tensor, Tensor]:
    """For each fold, the weighted mean and covariance of all the other folds' rows."""
    width = len(search.features.columns(search.layers)) + 2
    products = torch.zeros(search.n_folds, width, width, dtype=torch.float64)
    for example, fold, means in zip(search.examples, search.folds, _turn_means(search), strict=True):
        decisive = len(means) - 1 if example.bad_turn is None else example.bad_turn
        rows = torch.nn.functional.pad(means[: decisive + 1].double(), (0, 2))
        rows[:, _ONE], rows[decisive, _LABEL] = 1, float(example.incident)
        # Earlier turns are benign, unless the incident may be in any of them. Together they weigh as one.
        earlier_known = not example.incident or example.bad_turn is not None
        shares = torch.full((len(rows), 1), earlier_known / len(means), dtype=torch.float64)
        shares[decisive] = 1
        products[fold].addmm_((example.weight * shares * rows).T, rows)
    others = products.sum(0) - products
    moments = others / others[:, _ONE, _ONE, None, None]
    mean = moments[:, _ONE]
    return mean, moments - mean[:, :, None] * mean[:, None, :]
