"""Probes that pool a turn into one vector and classify that."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from probe_monitor.probes.activations import Activations
from probe_monitor.probes.card import TurnRisk
from probe_monitor.training.data.examples import Example, ReadTurn
from probe_monitor.training.data.reading import require_finite
from probe_monitor.training.graph import Graph
from probe_monitor.training.heads.classifiers import Classifier

POOLINGS = ("last_token", "mean", "before_answer")


def pool(activations: Activations, layers: Sequence[int], pooling: str) -> np.ndarray:
    """For each token, the turn's vector if it ended there: [tokens, layers * width]."""
    states = activations.at(tuple(layers)).reshape(len(activations) + 1, -1)
    if pooling == "mean":
        return states[1:].cumsum(axis=0, dtype=np.float64) / np.arange(1, len(states))[:, None]
    return states[1:] if pooling == "last_token" else np.broadcast_to(states[0], states[1:].shape)


class PooledTurns:
    """Turns' vectors, each read from the cache once however many classifiers use it."""

    def __init__(self) -> None:
        self._vectors: dict[tuple[int, int, str], np.ndarray] = {}

    def rows(
        self, example: Example, turns: Sequence[ReadTurn], layers: Sequence[int], pooling: str
    ) -> np.ndarray:
        """[turns, layers * width]"""
        rows = np.array(
            [np.concatenate([self._vector(r, layer, pooling) for layer in layers]) for r in turns]
        )
        require_finite(rows, example.episode)
        return rows

    def fit(
        self, name: str, examples: Sequence[Example], layers: Sequence[int], pooling: str, seed: int
    ) -> Classifier:
        rows, weights = [], []
        labels: list[bool] = []
        for example in examples:
            turns, incidents, shares = zip(*example.labelled_turns(), strict=True)
            rows.append(self.rows(example, turns, layers, pooling))
            labels += incidents
            weights += [share * example.weight for share in shares]
        return Classifier.fit(name, np.concatenate(rows), np.array(labels), np.array(weights), seed)

    def _vector(self, read: ReadTurn, layer: int, pooling: str) -> np.ndarray:
        key = id(read), layer, pooling
        if key not in self._vectors:
            self._vectors[key] = pool(read.load([layer]), [layer], pooling)[-1].astype(np.float32)
        return self._vectors[key]


@dataclass(frozen=True)
class PooledReadout:
    """Classifiers of the pooled turn, applied at each token to the turn so far."""

    classifiers: Sequence[Classifier]
    layers: Sequence[int]
    pooling: str

    @property
    def members(self) -> int:
        return len(self.classifiers)

    @property
    def turn_risk(self) -> TurnRisk:
        return "first" if self.pooling == "before_answer" else "last"

    def logits(self, activations: Activations) -> np.ndarray:
        rows = pool(activations, self.layers, self.pooling)
        return np.stack([classifier.logits(rows) for classifier in self.classifiers], axis=1)

    def emit(self, graph: Graph) -> str:
        states = graph.states(self.layers, "before" if self.pooling == "before_answer" else "hidden")
        logits = []
        for classifier in self.classifiers:
            (weight, bias), *rest = classifier.dense_layers()
            # Pooling commutes with the first layer, and after it the state is small.
            value = graph.affine(graph.op("Sub", states, classifier.standardiser.mean), weight, bias)
            value = self._emit_pooling(graph, value, weight.shape[1])
            for weight, bias in rest:
                value = graph.affine(graph.op("Relu", value), weight, bias)
            logits.append(value)
        return graph.join(logits)

    def _emit_pooling(self, graph: Graph, value: str, size: int) -> str:
        if self.pooling == "mean":
            return graph.op("Div", graph.running(value, size), graph.position())
        if self.pooling == "before_answer":
            return graph.running(graph.op("Where", graph.op("Less", graph.position(), 1.5), value, 0.0), size)
        return value
