"""Llama's attention and MLP on a CPU, in fewer passes over memory than transformers makes."""

from typing import Any

import torch
from torch import nn

from probe_monitor.engine.local.attention import Packing
from probe_monitor.engine.local.linear import PackedLinear

_LLAMA_LIKE = frozenset({"llama", "granite", "granitemoehybrid"})


class _Attention(nn.Module):
    """RoPE as one complex product in float32, as in Meta's reference code.

    transformers pairs element i of a head with element i + size / 2. Here the rows of the query and key
    weights are reordered to put each pair side by side, which changes no dot product.
    """

    def __init__(self, original: Any) -> None:
        super().__init__()
        self._layer, self._scale, self._size = original.layer_idx, original.scaling, original.head_dim
        self._heads = original.config.num_attention_heads
        self._kv_heads = original.config.num_key_value_heads
        rows = torch.arange((self._heads + 2 * self._kv_heads) * self._size).view(-1, self._size)
        rotated, values = rows.split([self._heads + self._kv_heads, self._kv_heads])
        paired = rotated.unflatten(1, (2, -1)).mT
        order = torch.cat([paired.flatten(), values.flatten()])
        self._qkv = PackedLinear([original.q_proj, original.k_proj, original.v_proj], order)
        self._output = PackedLinear([original.o_proj])

    def forward(
        self,
        hidden_states: torch.Tensor,
        position_embeddings: tuple[torch.Tensor, torch.Tensor] | None,
        packing: Packing,
        **unused: Any,
    ) -> tuple[torch.Tensor, None]:
        heads = self._qkv(hidden_states[0]).unflatten(1, (-1, self._size))
        if position_embeddings is not None:
            cos, sin = (part[0, :, None, : self._size // 2] for part in position_embeddings)
            queries_and_keys = heads[:, : self._heads + self._kv_heads].unflatten(2, (-1, 2))
            rotated = torch.view_as_complex(queries_and_keys.float()) * torch.complex(cos, sin)
            queries_and_keys.copy_(torch.view_as_real(rotated))
        query, pairs = heads[:, : self._heads], heads[:, self._heads :].unflatten(1, (2, -1))
        attended = packing.attend(self._layer, query, pairs, self._scale, window=None)
        return self._output(attended.flatten(1))[None], None


class _GatedMlp(nn.Module):
    """oneDNN applies the activation and the gate before it rounds each product."""

    def __init__(self, original: Any) -> None:
        super().__init__()
        self._gate = PackedLinear([original.gate_proj])
        self._up = PackedLinear([original.up_proj])
        self._down = PackedLinear([original.down_proj])

    def forward(self, hidden: torch.Tensor) -> torch.Tensor:
        hidden = hidden.to(self._gate.dtype)
        return self._down(self._up.times(hidden, self._gate.silu(hidden)))


def fuse_blocks(config: Any, blocks: Any) -> None:
    """Replace the parts of the blocks that have a fused form. The model must run on oneDNN."""
    if config.model_type not in _LLAMA_LIKE:
        return
    for block in blocks:
        block.self_attn = _Attention(block.self_attn)
        if hasattr(block, "mlp") and config.hidden_act == "silu":
            block.mlp = _GatedMlp(block.mlp)
