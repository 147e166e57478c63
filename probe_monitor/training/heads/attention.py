"""A small MLP on each token, pooled by attention that fades."""

import numpy as np
import torch
from scipy.linalg import block_diag
from torch import Tensor, nn

from probe_monitor.training.graph import Graph
from probe_monitor.training.heads.base import Head, running_sum


class AttentionHead(Head):
    """Each of a few attention heads keeps a weighted mean of a value, and the logit is their sum.

    Weights fade with distance, so that a long turn cannot drown its last few tokens. A constant in the
    denominator acts as some tokens of value zero, so that a turn's first token does not decide it alone.
    """

    POOLING = "attention"
    MIN_UNITS = 16
    FEATURES_PER_UNIT = 48
    PENALTIES = (2e-2, 6e-3)
    LEARNING_RATE = 5e-3
    HEADS = 4
    PRIOR = 8.0
    SHARPNESS = 6.0
    """The bound on an attention logit, which keeps the running sums within float32."""

    def __init__(self, feature_mask: Tensor, memory: float, random: torch.Generator) -> None:
        units = max(self.MIN_UNITS, feature_mask.shape[1] // self.FEATURES_PER_UNIT)
        super().__init__(feature_mask, memory, random, units)
        nn.init.normal_(self.weight, std=0.5 * feature_mask.shape[1] ** -0.5, generator=random)
        self.output = nn.Parameter(0.1 * torch.randn(self.members, units, 2 * self.HEADS, generator=random))
        self.final_bias = nn.Parameter(torch.zeros(self.members))

    def logits(self, units: Tensor, position: Tensor) -> Tensor:
        keys, values = torch.einsum("tmu,muk->tmk", units.relu(), self.output).chunk(2, dim=2)
        weights = torch.exp(self.SHARPNESS * torch.tanh(keys / self.SHARPNESS))
        terms = torch.cat([(weights * values).flatten(1), weights.flatten(1)], dim=1)
        numerator, denominator = running_sum(terms, position, self.decay).chunk(2, dim=1)
        means = numerator / (denominator + self.PRIOR)
        return means.unflatten(1, (self.members, -1)).sum(2) + self.final_bias

    def emit_logits(self, graph: Graph, units: str) -> str:
        size, hidden = self.members * self.HEADS, graph.op("Relu", units)
        to_keys, to_values = (block_diag(*half.numpy()) for half in self.output.chunk(2, dim=2))
        keys = graph.op("Tanh", graph.op("MatMul", hidden, to_keys / self.SHARPNESS))
        weights = graph.op("Exp", graph.op("Mul", keys, self.SHARPNESS))
        terms = graph.join([graph.op("Mul", weights, graph.op("MatMul", hidden, to_values)), weights])
        sums = graph.running(terms, 2 * size, decay=self.decay)
        denominator = graph.op("Add", graph.columns(sums, size, 2 * size), self.PRIOR)
        means = graph.op("Div", graph.columns(sums, 0, size), denominator)
        sum_by_member = np.repeat(np.eye(self.members), self.HEADS, axis=0)
        return graph.affine(means, sum_by_member, self.final_bias.numpy())
