"""What a probe reads."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float32]


@dataclass(frozen=True)
class Activations:
    """A model's states over consecutive tokens of one turn."""

    layers: tuple[int, ...]
    states: Floats
    """[1 + tokens, layers, width]. Row 0 is the position just before the first token."""
    logprob: Floats | None = None
    """[tokens]: each token's log-probability at temperature 1, if it was asked for."""

    def __len__(self) -> int:
        return len(self.states) - 1

    def at(self, layers: list[int] | tuple[int, ...]) -> Floats:
        """`states` for some of the layers, in the order given."""
        if tuple(layers) == self.layers:
            return self.states
        return self.states[:, [self.layers.index(layer) for layer in layers]]


@dataclass(frozen=True)
class Tokens:
    """A turn's tokens, and where each ends in its text."""

    ids: list[int]
    text: str
    ends: list[int]
