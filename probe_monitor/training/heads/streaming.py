"""Candidate probes with streaming heads."""

from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass

import numpy as np
import torch

from probe_monitor.probes.activations import Activations
from probe_monitor.probes.card import TurnRisk
from probe_monitor.training.data.examples import Example, incidents_of
from probe_monitor.training.data.reading import Progress
from probe_monitor.training.graph import Graph
from probe_monitor.training.heads import HEADS, Head
from probe_monitor.training.heads.candidates import Candidate, layer_choices
from probe_monitor.training.heads.descent import Bank, Descent
from probe_monitor.training.heads.features import FeatureFile, Features
from probe_monitor.training.heads.turn_mean import TURN_MEAN, turn_mean_candidates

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
class _Recipe:
    head: str
    layers: list[int]
    penalty: float
    bank: Head
    members: slice


def streaming_candidates(
    names: Sequence[str],
    examples: Sequence[Example],
    folds: np.ndarray,
    layers: Sequence[int],
    penalties: Sequence[float],
    own: bool,
    seed: int,
    progress: Progress,
) -> list[Candidate]:
    """Each head at each of its layers and penalties and, for several heads, a blend of each one's best.

    With no `penalties`, each head tries its own.
    """
    features = Features.fit(examples, layers, own, seed)
    with progress("Preparing features", len(examples)) as advance:
        file = FeatureFile(features, examples, advance)
    heads = [name for name in names if name in HEADS]
    with closing(file):
        found = _descend(heads, examples, folds, features, file, penalties, seed, progress) if heads else []
        if TURN_MEAN in names:
            found += turn_mean_candidates(examples, folds, features, file, penalties)
    return found


def _descend(
    names: Sequence[str],
    examples: Sequence[Example],
    folds: np.ndarray,
    features: Features,
    file: FeatureFile,
    penalties: Sequence[float],
    seed: int,
    progress: Progress,
) -> list[Candidate]:
    random = torch.Generator().manual_seed(seed)
    banks, recipes = [], []
    for name in names:
        bank, its_recipes = _bank(name, features, penalties, _memory(examples), int(folds.max()) + 1, random)
        banks.append(bank)
        recipes += its_recipes
    with torch.enable_grad():
        descent = Descent(examples, folds, file, seed)
        with progress("Fitting", descent.steps) as advance:
            descent.fit(banks, advance)
        logits = list(descent.unseen_logits(banks))

    def candidate(*chosen: int) -> Candidate:
        parts = [recipes[index] for index in chosen]
        used = sorted({layer for part in parts for layer in part.layers})
        heads = [part.bank.only(part.members, features.columns(used)) for part in parts]
        return Candidate(
            "+".join(part.head for part in parts),
            parts[0].penalty if len(parts) == 1 else None,
            StreamingReadout(features.only(used), heads),
            np.array([tokens[:, chosen].mean(axis=1).max() for tokens in logits]),
            incidents_of(examples),
        )

    found = [candidate(index) for index in range(len(recipes))]
    if len(names) > 1:
        by_loss = sorted(range(len(found)), key=lambda index: found[index].loss)
        found.append(candidate(*(next(i for i in by_loss if found[i].head == name) for name in names)))
    return found


def _memory(examples: Sequence[Example]) -> float:
    """Short enough to fill up within the turns seen, so that a longer turn cannot dilute what was learned."""
    long_turn = np.quantile([len(read) for example in examples for read in example.turns], 0.9)
    return float(np.clip(long_turn / 2, _MIN_MEMORY, _MAX_MEMORY))


def _bank(
    name: str,
    features: Features,
    penalties: Sequence[float],
    memory: float,
    folds: int,
    random: torch.Generator,
) -> tuple[Bank, list[_Recipe]]:
    kind = HEADS[name]
    choices = layer_choices(features.layers) if kind.SWEEPS_LAYERS else [features.layers]
    settings = [(layers, penalty) for layers in choices for penalty in penalties or kind.PENALTIES]
    reads = torch.stack([features.columns(layers) for layers, _ in settings for _ in range(folds)])
    head = kind(reads, memory, random)
    strengths = torch.tensor([penalty for _, penalty in settings]).repeat_interleave(folds)
    recipes = [
        _Recipe(name, layers, penalty, head, slice(index * folds, (index + 1) * folds))
        for index, (layers, penalty) in enumerate(settings)
    ]
    return Bank(head, strengths, torch.arange(folds).repeat(len(settings))), recipes
