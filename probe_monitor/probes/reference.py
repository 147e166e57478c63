"""A sample of a model's activations, by which it is recognised where its weights cannot be seen."""

import numpy as np
from pydantic import BaseModel

from probe_monitor.probes.activations import Floats

_TOKENS, _DIMENSIONS = 8, 32
TOLERANCE = 0.1
"""The relative distance that half precision and other kernels may account for."""


class Reference(BaseModel):
    """One layer's output on the last tokens of a fixed text, at evenly spaced dimensions."""

    token_ids: list[int]
    layer: int
    values: list[float]

    @staticmethod
    def of(token_ids: list[int], layer: int, states: Floats) -> "Reference":
        """`states` is [positions, width], and ends with the last token."""
        values = [float(f"{value:.4g}") for value in _sample(states)]
        return Reference(token_ids=token_ids, layer=layer, values=values)

    def distance(self, states: Floats) -> float:
        """How far these states of the same tokens are from the reference, relative to its size."""
        sample = _sample(states)
        if len(sample) != len(self.values):
            return float("inf")
        return float(np.linalg.norm(sample - self.values) / np.linalg.norm(self.values))


def _sample(states: Floats) -> Floats:
    return states[-_TOKENS:, :: max(states.shape[1] // _DIMENSIONS, 1)].ravel()
