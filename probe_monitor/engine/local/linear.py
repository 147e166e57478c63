"""Float32 linear layers on a CPU, in oneDNN's blocked layout: twice as fast as torch's own."""

from typing import Any

import torch
from torch import nn

_SAME_INPUT: list[tuple[str, ...]] = [("q_proj", "k_proj", "v_proj"), ("gate_proj", "up_proj")]
"""Layers that transformers calls one after another on one tensor. One wide product beats several narrow."""


class _Product:
    """Layers with one input, as one matrix."""

    def __init__(self, layers: list[nn.Linear]) -> None:
        self._layers = layers
        self._sizes = [layer.out_features for layer in layers]
        self._packed: tuple[torch.Tensor, torch.Tensor | None] | None = None
        self._input: torch.Tensor | None = None
        self._unclaimed: dict[int, torch.Tensor] = {}

    def part(self, index: int, input: torch.Tensor) -> torch.Tensor:
        if input is not self._input or index not in self._unclaimed:
            # Packed on first use, since an observer never runs the later blocks.
            self._packed = self._packed or self._pack()
            output = torch.ops.mkldnn._linear_pointwise.default(input, *self._packed, "none", [], "")
            self._unclaimed = dict(enumerate(output.split_with_sizes(self._sizes, -1)))
        part = self._unclaimed.pop(index)
        self._input = input if self._unclaimed else None
        return part

    def _pack(self) -> tuple[torch.Tensor, torch.Tensor | None]:
        weight = torch.ops.mkldnn._reorder_linear_weight(torch.cat([x.weight for x in self._layers]), None)
        bias = None if self._layers[0].bias is None else torch.cat([x.bias for x in self._layers])
        self._layers = []
        return weight, bias


class _Part(nn.Module):
    """Stands in for one layer of a product."""

    def __init__(self, product: _Product, index: int) -> None:
        super().__init__()
        self._product, self._index = product, index

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        return self._product.part(self._index, input)


def pack_linear_layers(model: Any) -> None:
    """Only for models known to call their layers, not read them."""
    if model.device.type != "cpu" or model.dtype != torch.float32 or not torch.backends.mkldnn.is_available():
        return
    for parent in list(model.modules()):
        layers = {name: child for name, child in parent.named_children() if type(child) is nn.Linear}
        groups = [names for names in _SAME_INPUT if set(names) <= set(layers)]
        groups += [(name,) for name in layers if not any(name in names for names in groups)]
        for names in groups:
            product = _Product([layers[name] for name in names])
            for index, name in enumerate(names):
                setattr(parent, name, _Part(product, index))
