"""The family of streaming heads, which score each token and so can stop a turn part of the way through."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import product
from typing import Self

import numpy as np
import torch

from probe_monitor.probes.activations import Activations
from probe_monitor.probes.card import TurnRisk
from probe_monitor.training.data.examples import Example, incidents_of
from probe_monitor.training.graph import Graph
from probe_monitor.training.heads.base import Head
from probe_monitor.training.heads.descent import GradientDescent
from probe_monitor.training.heads.features import Features
from probe_monitor.training.heads.search import Candidate, Search, Trainer

_MIN_MEMORY, _MAX_MEMORY = 8, 64


@dataclass(frozen=True)
class StreamingReadout:
    """The mean logit of one or more heads, each with a member for every fold."""

    features: Features
    heads: Sequence[Head]
    turn_risk: TurnRisk = "max"

    @property
    def layers(self) -> Sequence[int]:
        return self.features.layers

    @property
    def members(self) -> int:
        return self.heads[0].members

    @property
    def pooling(self) -> str:
        return " and ".join(head.POOLING for head in self.heads)

    def logits(self, activations: Activations) -> np.ndarray:
        features, position = self.features(activations), torch.arange(len(activations))
        return torch.stack([head(features, position) for head in self.heads]).mean(0).numpy()

    def emit(self, graph: Graph) -> str:
        features = self.features.emit(graph)
        return graph.op("Mean", *(head.emit(graph, features) for head in self.heads))


@dataclass(frozen=True)
class _Setting:
    """One choice of layers and penalty for a head, and the head's members that try it: one for each fold."""

    name: str
    layers: list[int]
    penalty: float
    head: Head
    members: slice


@dataclass(frozen=True)
class StreamingTrainer(Trainer):
    """Fits a `Head` by gradient descent."""

    design: type[Head]
    takes_penalty = True

    def competes(self, search: Search) -> bool:
        return True

    @classmethod
    def cross_validate(cls, heads: Mapping[str, Self], search: Search) -> list[Candidate]:
        """Each head at each of its settings and, for several heads, a blend of each one's best."""
        random = torch.Generator().manual_seed(search.seed)
        settings = [s for name, trainer in heads.items() for s in trainer._settings(name, search, random)]
        modules = list(dict.fromkeys(setting.head for setting in settings))
        descent = GradientDescent(search, modules, [setting.penalty for setting in settings])
        descent.fit()
        logits = list(descent.out_of_fold_logits())

        def candidate(*indices: int) -> Candidate:
            parts = [settings[index] for index in indices]
            layers = sorted({layer for part in parts for layer in part.layers})
            fitted = [part.head.only(part.members, search.features.columns(layers)) for part in parts]
            return Candidate(
                "+".join(part.name for part in parts),
                parts[0].penalty if len(parts) == 1 else None,
                StreamingReadout(search.features.only(layers), fitted),
                np.array([tokens[:, indices].mean(axis=1).max() for tokens in logits]),
                incidents_of(search.examples),
            )

        found = [candidate(index) for index in range(len(settings))]
        if len(heads) > 1:
            by_loss = sorted(range(len(found)), key=lambda index: found[index].loss)
            best_of_each = [next(index for index in by_loss if found[index].head == name) for name in heads]
            found.append(candidate(*best_of_each))
        return found

    def _settings(self, name: str, search: Search, random: torch.Generator) -> list[_Setting]:
        choices = search.layer_choices if self.design.SWEEPS_LAYERS else [search.layers]
        grid, folds = list(product(choices, search.penalties(self.design.PENALTIES))), search.n_folds
        feature_mask = torch.stack([search.features.columns(layers) for layers, _ in grid])
        head = self.design(feature_mask.repeat_interleave(folds, dim=0), _memory(search.examples), random)
        return [
            _Setting(name, layers, penalty, head, slice(index * folds, (index + 1) * folds))
            for index, (layers, penalty) in enumerate(grid)
        ]


def _memory(examples: Sequence[Example]) -> float:
    """Short enough to fill up within the turns seen, so that a longer turn cannot dilute what was learned."""
    long_turn = np.quantile([len(read) for example in examples for read in example.turns], 0.9)
    return float(np.clip(long_turn / 2, _MIN_MEMORY, _MAX_MEMORY))
