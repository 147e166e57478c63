"""What every streaming head has in common."""

import copy
from abc import ABC, abstractmethod
from typing import ClassVar, Self

import torch
from torch import Tensor, nn
from torch.nn import functional

from probe_monitor.training.graph import Graph

_CHUNK = 32


class Head(nn.Module, ABC):
    """Many members of one design, trained side by side so that they share one large matrix product.

    Each member maps a token's features to a few units. A subclass turns those of the turn so far into a
    logit, once in torch and once in ONNX. The first axis of every parameter is the member.
    """

    POOLING: ClassVar[str]
    """For the card."""
    PENALTIES: ClassVar[tuple[float, ...]]
    """The strengths of L2 regularisation to choose from."""
    LEARNING_RATE: ClassVar[float]
    SWEEPS_LAYERS: ClassVar[bool] = False
    """Whether it is cheap enough to try on each layer alone, as well as on all together."""

    def __init__(self, feature_mask: Tensor, memory: float, random: torch.Generator, units: int = 1) -> None:
        """Start untrained.

        Args:
            feature_mask: [members, features]: which features each member may use.
            memory: About how many tokens back pooling should reach.
            random: For the starting weights.
            units: How many numbers each member makes of a token.
        """
        super().__init__()
        members, features = feature_mask.shape
        self.feature_mask = feature_mask[:, None]
        self.memory = memory
        self.decay = 1 - 1 / memory
        self.weight = nn.Parameter(torch.zeros(members, units, features))
        self.bias = nn.Parameter(torch.zeros(members, units))

    @abstractmethod
    def logits(self, units: Tensor, position: Tensor) -> Tensor:
        """[tokens, members] from [tokens, members, units]. Turns lie end to end, each from position 0."""

    @abstractmethod
    def emit_logits(self, graph: Graph, units: str) -> str:
        """`logits` in the graph: [batch, tokens, members] from [batch, tokens, members * units]."""

    @property
    def members(self) -> int:
        return len(self.weight)

    def forward(self, features: Tensor, position: Tensor) -> Tensor:
        weight = (self.weight * self.feature_mask).flatten(0, 1)
        units = functional.linear(features, weight, self.bias.flatten())
        return self.logits(units.unflatten(1, self.bias.shape), position)

    def emit(self, graph: Graph, features: str) -> str:
        weight = (self.weight * self.feature_mask).flatten(0, 1).T
        return self.emit_logits(graph, graph.affine(features, weight.numpy(), self.bias.flatten().numpy()))

    def squared_norm(self) -> Tensor:
        """[members]: of every parameter but the biases."""
        weights = [value for name, value in self.named_parameters() if "bias" not in name]
        return torch.stack([weight.square().flatten(1).sum(1) for weight in weights]).sum(0)

    def only(self, members: slice, columns: Tensor) -> Self:
        """A frozen copy of some members, for features that have only some columns."""
        part = copy.deepcopy(self)
        for name, value in self.named_parameters():
            kept = value[members][..., columns] if name == "weight" else value[members]
            setattr(part, name, nn.Parameter(kept.detach().clone(), requires_grad=False))
        part.feature_mask = self.feature_mask[members][..., columns]
        return part.eval()


def running_sum(values: Tensor, position: Tensor, decay: float) -> Tensor:
    """`Graph.running` for turns that lie end to end: [tokens, size] from [tokens, size].

    A matrix product sums within chunks, and the chunks' totals are then summed in the same way.
    """
    count, size = values.shape
    padding = -count % _CHUNK
    values = functional.pad(values, (0, 0, 0, padding)).view(-1, _CHUNK, size)
    position = functional.pad(position, (0, padding)).view(-1, _CHUNK, 1)
    steps = torch.arange(_CHUNK)
    distance = steps[:, None] - steps
    same_turn = distance <= position
    sums = (_faded(decay, distance).tril() * same_turn) @ values
    if len(sums) > 1:
        totals = running_sum(sums[:, -1], position[:, -1, 0] // _CHUNK, decay**_CHUNK)
        carried = functional.pad(totals[:-1], (0, 0, 1, 0))[:, None]
        began_earlier = steps[:, None] < position
        sums = torch.addcmul(sums, _faded(decay, steps[:, None] + 1) * began_earlier, carried)
    return sums.flatten(0, 1)[:count]


def _faded(decay: float, distance: Tensor) -> Tensor:
    factors = decay ** distance.clamp(min=0)
    return factors * (factors > 1e-20)  # subnormal numbers are many times slower
