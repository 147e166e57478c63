"""Probes that pool a turn into one vector and classify that."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import compress, product
from typing import Self

import numpy as np
from sklearn.base import BaseEstimator, clone

from probe_monitor.probes.activations import Activations
from probe_monitor.probes.card import TurnRisk
from probe_monitor.training.data.examples import Example, ReadTurn, incidents_of
from probe_monitor.training.data.reading import require_finite
from probe_monitor.training.graph import Graph
from probe_monitor.training.heads.classifiers import Classifier
from probe_monitor.training.heads.search import Candidate, Search, Trainer

POOLINGS = ("last_token", "mean", "before_answer")
DEFAULT_POOLING = "last_token"


def pool(activations: Activations, layers: Sequence[int], pooling: str) -> np.ndarray:
    """For each token, the turn's vector if it ended there: [tokens, layers * width]."""
    states = activations.at(tuple(layers)).reshape(len(activations) + 1, -1)
    if pooling == "mean":
        return states[1:].cumsum(axis=0, dtype=np.float64) / np.arange(1, len(states))[:, None]
    return states[1:] if pooling == "last_token" else np.broadcast_to(states[0], states[1:].shape)


def _rows(example: Example, turns: Sequence[ReadTurn], layers: Sequence[int], pooling: str) -> np.ndarray:
    """[turns, layers * width]"""
    for turn, layer in product(turns, layers):
        if (layer, pooling) not in turn.pooled:
            turn.pooled[layer, pooling] = pool(turn.load([layer]), [layer], pooling)[-1].astype(np.float32)
    rows = np.array([np.concatenate([turn.pooled[layer, pooling] for layer in layers]) for turn in turns])
    require_finite(rows, example.episode)
    return rows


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
            is_first = graph.op("Less", graph.position(), 1.5)
            return graph.running(graph.op("Where", is_first, value, 0.0), size)
        return value


@dataclass(frozen=True)
class ClassifierTrainer(Trainer):
    """Fits a scikit-learn classifier, which must be linear or an MLP and take `sample_weight`."""

    estimator: BaseEstimator
    gives_probabilities: bool = True
    takes_pooling = True

    def fit(self, examples: Sequence[Example], layers: Sequence[int], pooling: str, seed: int) -> Classifier:
        rows, weights = [], []
        labels: list[bool] = []
        for example in examples:
            turns, incidents, shares = zip(*example.labelled_turns(), strict=True)
            rows.append(_rows(example, turns, layers, pooling))
            labels += incidents
            weights += [share * example.weight for share in shares]
        estimator = clone(self.estimator)
        if "random_state" in estimator.get_params():
            estimator.set_params(random_state=seed)
        return Classifier.fit(estimator, np.concatenate(rows), np.array(labels), np.array(weights))

    @classmethod
    def cross_validate(cls, heads: Mapping[str, Self], search: Search) -> list[Candidate]:
        examples, pooling = search.examples, search.pooling or DEFAULT_POOLING
        settings, candidates = list(product(heads, search.layer_choices)), []
        with search.progress("Fitting", len(settings) * search.n_folds) as advance:
            for name, layers in settings:
                members = []
                for fold in range(search.n_folds):
                    others = list(compress(examples, search.folds != fold))
                    members.append(heads[name].fit(others, layers, pooling, search.seed))
                    advance(1)
                risks = [
                    members[fold].logits(_rows(example, example.turns, layers, pooling)).max()
                    for example, fold in zip(examples, search.folds, strict=True)
                ]
                readout = PooledReadout(members, layers, pooling)
                candidates.append(Candidate(name, None, readout, np.array(risks), incidents_of(examples)))
        return candidates
