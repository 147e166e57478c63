"""What a streaming head reads: each token's activations, standardised and reduced."""

import math
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate

import numpy as np
import torch

from probe_monitor.files.locations import default_cache_folder
from probe_monitor.probes.activations import Activations
from probe_monitor.training.data.examples import Example
from probe_monitor.training.data.reading import require_finite
from probe_monitor.training.graph import Graph
from probe_monitor.training.heads.classifiers import Standardiser

COMPONENTS = 768
"""How many principal components are kept, over all layers. So a wider model costs no more to fit."""
WHITENING = 0.5
"""Components are divided by this power of their deviation."""
CLIP = 6.0
"""In deviations. A few tokens have activations thousands of times the usual size."""

_SAMPLE_TOKENS, _SAMPLE_BYTES, _SAMPLE_PER_TURN = 16_000, 1 << 28, 32
_SURPRISAL_FLOOR, _SURPRISAL_CEILING = 1e-3, 10.0


@dataclass(frozen=True)
class LayerBasis:
    """One layer's leading directions."""

    standardiser: Standardiser
    axes: np.ndarray
    """[width, components]"""

    @staticmethod
    def fit(rows: np.ndarray, components: int) -> "LayerBasis":
        standardiser = Standardiser.fit(rows)
        scaled = torch.from_numpy(standardiser(rows).clip(-CLIP, CLIP))
        variances, axes = torch.linalg.eigh(scaled.T @ scaled / len(rows))
        count = min(components, *rows.shape)
        variances, axes = variances[-count:].clamp(min=1e-2), axes[:, -count:]
        scales = variances ** (-WHITENING / 2)
        return LayerBasis(standardiser, (axes * scales / (variances * scales**2).mean().sqrt()).numpy())

    def __call__(self, rows: np.ndarray) -> torch.Tensor:
        scaled = torch.from_numpy(self.standardiser(rows)).clamp_(-CLIP, CLIP)
        return scaled @ torch.from_numpy(self.axes)

    def emit(self, graph: Graph, states: str) -> str:
        scaled = graph.op("Div", graph.op("Sub", states, self.standardiser.mean), self.standardiser.scale)
        return graph.op("MatMul", graph.op("Clip", scaled, -CLIP, CLIP), self.axes)


@dataclass(frozen=True)
class Features:
    """Each layer's components at the token. If `own`, also those before it, and its log-probability."""

    bases: dict[int, LayerBasis]
    own: bool

    @staticmethod
    def fit(examples: Sequence[Example], layers: Sequence[int], own: bool, seed: int) -> "Features":
        """Learn the bases, without labels, from a bounded sample of tokens."""
        random = np.random.default_rng(seed)
        turns = [(example, read) for example in examples for read in example.turns]
        sample, tokens, size = [], 0, 0
        for index in random.permutation(len(turns)):
            example, read = turns[index]
            states = read.load(layers).states[0 if own else 1 :]
            sample.append(states[random.permutation(len(states))[:_SAMPLE_PER_TURN]])
            require_finite(sample[-1], example.episode)
            tokens, size = tokens + len(sample[-1]), size + sample[-1].nbytes
            if tokens >= _SAMPLE_TOKENS or size >= _SAMPLE_BYTES:
                break
        columns = (np.concatenate([rows[:, index] for rows in sample]) for index in range(len(layers)))
        bases = [LayerBasis.fit(rows, math.ceil(COMPONENTS / len(layers))) for rows in columns]
        return Features(dict(zip(layers, bases, strict=True)), own)

    @property
    def layers(self) -> list[int]:
        return list(self.bases)

    def only(self, layers: Sequence[int]) -> "Features":
        return replace(self, bases={layer: self.bases[layer] for layer in layers})

    def columns(self, layers: Sequence[int]) -> torch.Tensor:
        """Which of these features `only(layers)` keeps."""
        positions, surprisals = (2, 2) if self.own else (1, 0)
        kept = []
        for layer, basis in self.bases.items():
            kept += [layer in layers] * basis.axes.shape[1] * positions
        return torch.tensor(kept + [True] * surprisals)

    def __call__(self, activations: Activations) -> torch.Tensor:
        """[tokens, features]"""
        parts = []
        for layer, basis in self.bases.items():
            reduced = basis(activations.states[:, activations.layers.index(layer)])
            parts += [reduced[1:], reduced[:-1]] if self.own else [reduced[1:]]
        if self.own:
            # Most tokens are all but certain, so it is the logarithm of the surprisal that tells them apart.
            surprisal = -torch.tensor(activations.logprob)[:, None].clamp(-_SURPRISAL_CEILING, 0)
            parts += [surprisal, 2 * torch.log(surprisal + _SURPRISAL_FLOOR) + 8]
        return torch.cat(parts, dim=1)

    def emit(self, graph: Graph) -> str:
        parts = []
        for layer, basis in self.bases.items():
            parts.append(basis.emit(graph, graph.states([layer])))
            if self.own:
                parts.append(basis.emit(graph, graph.states([layer], "before")))
        if self.own:
            surprisal = graph.op("Neg", graph.op("Clip", graph.logprob(), -_SURPRISAL_CEILING, 0.0))
            log_surprisal = graph.op("Log", graph.op("Add", surprisal, _SURPRISAL_FLOOR))
            parts += [surprisal, graph.op("Add", graph.op("Mul", log_surprisal, 2.0), 8.0)]
        return graph.join(parts)


class FeatureFile:
    """Every token's features in a temporary file, so that they need not fit in memory."""

    def __init__(
        self, features: Features, examples: Sequence[Example], advance: Callable[[int], None]
    ) -> None:
        self._width = len(features.columns(features.layers))
        self._starts = [0, *accumulate(example.size for example in examples)]
        # Not the usual temporary folder, which is often itself in memory.
        self._file = tempfile.TemporaryFile(dir=default_cache_folder())  # noqa: SIM115
        for example in examples:
            for read in example.turns:
                values = features(read.load(features.layers)).numpy()
                require_finite(values, example.episode)
                self._file.write(values.data)
            advance(1)

    def read(self, examples: Sequence[int], sizes: Sequence[int]) -> torch.Tensor:
        """The first tokens of some examples, end to end."""
        values = np.empty((sum(sizes), self._width), np.float32)
        for example, size, stop in zip(examples, sizes, accumulate(sizes), strict=True):
            self._file.seek(self._starts[example] * values.strides[0])
            self._file.readinto(values[stop - size : stop].data)
        return torch.from_numpy(values)

    def close(self) -> None:
        self._file.close()
