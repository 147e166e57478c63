"""Matrix products on a CPU through oneDNN, which is up to twice as fast as torch's default."""

import os
from functools import cached_property
from typing import Any

import torch
from torch import nn

_SAME_INPUT: list[tuple[str, ...]] = [("q_proj", "k_proj", "v_proj"), ("gate_proj", "up_proj")]
"""Layers that transformers calls one after another on one tensor. One wide product beats several narrow."""

CACHED_SHAPES = 64

# oneDNN compiles a kernel for each shape, in under a millisecond, and by default keeps 1,024 of them at
# 0.6 MB each. It and torch each have a cache, and read these sizes when they run their first product.
os.environ.setdefault("ONEDNN_PRIMITIVE_CACHE_CAPACITY", str(2 * CACHED_SHAPES))  # a product and a reorder
os.environ.setdefault("LRU_CACHE_CAPACITY", str(CACHED_SHAPES))


def uses_onednn(device: torch.device, dtype: torch.dtype) -> bool:
    """Whether `onednn_linear` works on such tensors. Its ops are private, so a torch may lack them."""
    ops = ("_linear_pointwise", "_reorder_linear_weight", "_is_mkldnn_bf16_supported")
    if device.type != "cpu" or not all(hasattr(torch.ops.mkldnn, op) for op in ops):
        return False
    if dtype == torch.bfloat16:
        return torch.ops.mkldnn._is_mkldnn_bf16_supported()
    return dtype == torch.float32 and torch.backends.mkldnn.is_available()


def onednn_linear(
    input: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None = None
) -> torch.Tensor:
    """The same as `torch.nn.functional.linear`."""
    return torch.ops.mkldnn._linear_pointwise.default(input, weight, bias, "none", [], "")


class PackedLinear:
    """Layers with one input, as one matrix in oneDNN's blocked layout. `order` rearranges their outputs."""

    def __init__(self, layers: list[nn.Linear], order: torch.Tensor | slice = slice(None)) -> None:
        self.dtype = layers[0].weight.dtype
        self._layers, self._order = layers, order

    def __call__(self, input: torch.Tensor) -> torch.Tensor:
        return onednn_linear(input.to(self.dtype), *self._packed)

    def silu(self, input: torch.Tensor) -> torch.Tensor:
        return torch.ops.mkldnn._linear_pointwise.default(input, *self._packed, "swish", [], "")

    def times(self, input: torch.Tensor, factor: torch.Tensor) -> torch.Tensor:
        return torch.ops.mkldnn._linear_pointwise.binary(input, factor, *self._packed, "mul")

    @cached_property
    def _packed(self) -> tuple[torch.Tensor, torch.Tensor | None]:
        """Packed on first use, since an observer never runs the later blocks."""
        weight = torch.cat([layer.weight for layer in self._layers])[self._order]
        biases: list[torch.Tensor] = [layer.bias for layer in self._layers if layer.bias is not None]
        bias = torch.cat(biases)[self._order] if biases else None
        packed = torch.ops.mkldnn._reorder_linear_weight(weight, None)
        self._layers = []
        return packed, bias


class _SharedProduct:
    """Hands out the outputs of layers with one input. The first layer to be called computes them all."""

    def __init__(self, layers: list[nn.Linear]) -> None:
        self._linear = PackedLinear(layers)
        self._sizes = [layer.out_features for layer in layers]
        self._input: torch.Tensor | None = None
        self._unclaimed: dict[int, torch.Tensor] = {}

    def part(self, index: int, input: torch.Tensor) -> torch.Tensor:
        if input is not self._input or index not in self._unclaimed:
            self._unclaimed = dict(enumerate(self._linear(input).split_with_sizes(self._sizes, -1)))
        part = self._unclaimed.pop(index)
        self._input = input if self._unclaimed else None
        return part


class _Part(nn.Module):
    """Stands in for one layer of a shared product."""

    def __init__(self, product: _SharedProduct, index: int) -> None:
        super().__init__()
        self._product, self._index = product, index

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        return self._product.part(self._index, input)


def pack_linear_layers(model: Any) -> None:
    """Move a model's linear layers to oneDNN. The model must call them, and never read their weights."""
    for parent in list(model.modules()):
        layers = {name: child for name, child in parent.named_children() if type(child) is nn.Linear}
        groups = [names for names in _SAME_INPUT if set(names) <= set(layers)]
        groups += [(name,) for name in layers if not any(name in names for names in groups)]
        for names in groups:
            product = _SharedProduct([layers[name] for name in names])
            for index, name in enumerate(names):
                setattr(parent, name, _Part(product, index))
