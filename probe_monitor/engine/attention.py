"""Attention over sequences packed end to end, each with keys and values of its own."""

from collections.abc import Sequence
from itertools import accumulate
from typing import Any

import torch
from torch.nn.functional import scaled_dot_product_attention
from transformers import AttentionInterface

from probe_monitor.engine.kv import new_buffer
from probe_monitor.engine.requests import Chunk

PACKED = "probe_monitor_packed"


class Packing:
    """One step's chunks, and the masks that all of its layers share."""

    def __init__(self, chunks: Sequence[Chunk], batch_decodes: bool) -> None:
        self._chunks = chunks
        self._sizes = [chunk.stop - chunk.start for chunk in chunks]
        self._offsets = [0, *accumulate(self._sizes)]
        singles = [index for index, size in enumerate(self._sizes) if size == 1]
        # On a GPU a launch for each sequence costs more than copying their keys side by side.
        self._batched = singles if batch_decodes and len(singles) > 1 else []
        self._separate = sorted(set(range(len(chunks))) - set(self._batched))
        self._masks: dict[tuple[Any, ...], Any] = {}

    def attend(
        self, layer: int, query: torch.Tensor, pairs: torch.Tensor, scale: float | None, window: int | None
    ) -> torch.Tensor:
        """Store `pairs` [tokens, 2, kv heads, size], then attend with `query` [tokens, heads, size]."""
        visible, targets = [], []
        for chunk in self._chunks:
            buffer = chunk.slot.layers.get(layer)
            if buffer is None:
                buffer = chunk.slot.layers[layer] = new_buffer(pairs, chunk.slot.capacity)
            targets.append(buffer[chunk.start : chunk.stop])
            visible.append(buffer[max(chunk.start + 1 - window, 0) if window else 0 : chunk.stop])
        torch.split_with_sizes_copy(pairs, self._sizes, out=targets)

        # A lone token's heads that share keys are posed as positions, so that the keys are read once.
        grouped = query.reshape(len(query), pairs.shape[2], -1, query.shape[-1])
        output = torch.empty_like(grouped)
        for index in self._separate:
            first, last = self._offsets[index], self._offsets[index + 1]
            keys, values = visible[index][None].permute(2, 0, 3, 1, 4).unbind()
            if last - first == 1:
                output[first:last] = scaled_dot_product_attention(
                    grouped[first:last], keys, values, scale=scale
                )
                continue
            mask = self._causal_mask(last - first, keys.shape[2], window, query)
            attended = scaled_dot_product_attention(
                query[None, first:last].transpose(1, 2),
                keys,
                values,
                attn_mask=mask,
                is_causal=mask is None,
                scale=scale,
                enable_gqa=True,
            )
            output.view(query.shape)[first:last] = attended[0].transpose(0, 1)
        if self._batched:
            buffers = [visible[index] for index in self._batched]
            rows, gather, mask = self._batch_layout(buffers, window)
            keys, values = torch.cat(buffers)[gather].permute(2, 0, 3, 1, 4).unbind()
            output[rows] = scaled_dot_product_attention(grouped[rows], keys, values, mask, scale=scale)
        return output.view(query.shape)

    def _causal_mask(self, queries: int, keys: int, window: int | None, like: torch.Tensor) -> Any:
        """The mask for queries that are the last of the keys, or None if it is the plain triangle."""
        if queries == keys and (not window or keys <= window):
            return None
        name = (queries, keys, window, like.device)
        if name not in self._masks:
            blocked = like.new_full((queries, keys), -torch.inf)
            mask = blocked.triu(keys - queries + 1)
            self._masks[name] = mask + blocked.tril(keys - queries - window) if window else mask
        return self._masks[name]

    def _batch_layout(self, buffers: list[torch.Tensor], window: int | None) -> Any:
        device = buffers[0].device
        if (window, device) not in self._masks:
            lengths = torch.tensor([len(buffer) for buffer in buffers])[:, None]
            positions = torch.arange(int(lengths.max()))[None]
            rows = torch.tensor([self._offsets[index] for index in self._batched])
            gather = lengths.cumsum(0) - lengths + torch.minimum(positions, lengths - 1)
            mask = (positions < lengths)[:, None, None]
            self._masks[window, device] = rows.to(device), gather.to(device), mask.to(device)
        return self._masks[window, device]


def _packed_attention(
    module: Any,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: torch.Tensor | None,
    *,
    packing: Packing,
    scaling: float | None = None,
    sliding_window: int | None = None,
    **unused: Any,
) -> tuple[torch.Tensor, None]:
    pairs = torch.stack([key[0].transpose(0, 1), value[0].transpose(0, 1)], dim=1)
    queries = query[0].transpose(0, 1).contiguous()
    return packing.attend(module.layer_idx, queries, pairs, scaling, sliding_window)[None], None


AttentionInterface.register(PACKED, _packed_attention)
