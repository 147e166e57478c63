"""A linear probe on a moving average."""

from torch import Tensor

from probe_monitor.training.graph import Graph
from probe_monitor.training.heads.base import Head, running_sum


class LinearHead(Head):
    """The logit is linear in a mean of the turn so far, in which tokens fade with distance.

    The mean counts `PRIOR` more tokens of value zero, so that a turn's first token does not decide it alone.
    """

    POOLING = "moving average"
    PENALTIES = (1e-1, 1e-2)
    LEARNING_RATE = 5e-3
    SWEEPS_LAYERS = True
    PRIOR = 8.0

    def logits(self, units: Tensor, position: Tensor) -> Tensor:
        bias = self.bias[:, 0]
        count = self.memory + self.PRIOR - self.memory * self.decay ** (position[:, None] + 1)
        return running_sum(units[..., 0] - bias, position, self.decay) / count + bias

    def emit_logits(self, graph: Graph, units: str) -> str:
        bias = self.bias[:, 0].numpy()
        unfilled = graph.op("Mul", graph.op("Pow", self.decay, graph.position()), self.memory)
        count = graph.op("Sub", self.memory + self.PRIOR, unfilled)
        total = graph.running(graph.op("Sub", units, bias), self.members, decay=self.decay)
        return graph.op("Add", graph.op("Div", total, count), bias)
