"""A linear probe on a moving average."""

from torch import Tensor

from probe_monitor.training.graph import Graph
from probe_monitor.training.heads.base import Head, running_sum


class LinearHead(Head):
    """The logit is linear in an exponential moving average of the features, from zero in each turn."""

    POOLING = "moving average"
    UNITS = 1
    PENALTIES = (1e-1, 1e-2)
    LEARNING_RATE = 5e-3
    SWEEPS_LAYERS = True
    DECAY = 1 - 1 / 16

    def logits(self, units: Tensor, position: Tensor) -> Tensor:
        bias = self.bias[:, 0]
        return running_sum(units[..., 0] - bias, position, self.DECAY) * (1 - self.DECAY) + bias

    def emit_logits(self, graph: Graph, units: str) -> str:
        bias = self.bias[:, 0].numpy()
        total = graph.running(graph.op("Sub", units, bias), self.members, decay=self.DECAY)
        return graph.op("Add", graph.op("Mul", total, 1 - self.DECAY), bias)
