"""Attention over sequences packed end to end, each with keys and values of its own."""

from collections.abc import Sequence
from itertools import accumulate
from typing import Any

import torch
from torch.nn.functional import scaled_dot_product_attention
from transformers import AttentionInterface

from probe_monitor.engine.local.drafting import MAX_DRAFT
from probe_monitor.engine.local.kv import new_buffer
from probe_monitor.engine.local.requests import Chunk

PACKED = "probe_monitor_packed"

_CPU_BATCH_BYTES, _GPU_BATCH_BYTES = 3 << 20, 1 << 30
"""Copying keys side by side costs less than a call for each sequence: on a CPU, while they fit its cache."""


class Packing:
    """One step's chunks, and the masks and batches that all of its layers share."""

    def __init__(self, chunks: Sequence[Chunk]) -> None:
        self._chunks = chunks
        self._sizes = [chunk.stop - chunk.start for chunk in chunks]
        self._offsets = [0, *accumulate(self._sizes)]
        self._calls: dict[tuple[Any, ...], list[_Alone | _Together]] = {}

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

        if (window, query.device) not in self._calls:
            self._calls[window, query.device] = self._plan(visible, query.shape[1], window)
        output = torch.empty_like(query)
        for call in self._calls[window, query.device]:
            call.attend(query, visible, scale, output)
        return output

    def _plan(
        self, visible: list[torch.Tensor], heads: int, window: int | None
    ) -> list["_Alone | _Together"]:
        """A prefill goes alone. Sequences that are decoding go with others of about their length."""
        like, lengths = visible[0], [buffer.shape[0] for buffer in visible]
        room = (_CPU_BATCH_BYTES if like.device.type == "cpu" else _GPU_BATCH_BYTES) // like[0].nbytes
        alone: list[list[int]] = []
        groups: list[list[int]] = []
        for index in sorted(range(len(visible)), key=lambda index: -lengths[index]):
            longest = lengths[groups[-1][0]] if groups else 0
            if self._sizes[index] > MAX_DRAFT + 1:
                alone.append([index])
            elif groups and longest <= 2 * lengths[index] and longest * (len(groups[-1]) + 1) <= room:
                groups[-1].append(index)
            else:
                groups.append([index])
        calls: list[_Alone | _Together] = []
        for group in alone + groups:
            rows = [range(self._offsets[index], self._offsets[index + 1]) for index in group]
            if len(group) == 1:
                calls.append(_Alone(group[0], rows[0], visible, window))
            else:
                calls.append(_Together(group, rows, visible, heads, window))
        return calls


class _Alone:
    """One sequence, which attends to its keys where they lie."""

    def __init__(self, index: int, rows: range, visible: list[torch.Tensor], window: int | None) -> None:
        self._index, self._rows, self._mask = index, slice(rows.start, rows.stop), None
        keys = len(visible[index])
        if len(rows) > 1 and (len(rows) < keys or (window and keys > window)):
            self._mask = _causal_mask(torch.arange(keys - len(rows), keys), visible[index], window)

    def attend(
        self, query: torch.Tensor, visible: list[torch.Tensor], scale: float | None, output: torch.Tensor
    ) -> None:
        keys, values = visible[self._index][None].permute(2, 0, 3, 1, 4).unbind()
        own = query[self._rows]
        if own.shape[0] == 1:
            # Heads that share keys are posed as positions, so that the keys are read once.
            grouped = own.view(1, keys.shape[1], -1, own.shape[2])
            output[self._rows] = scaled_dot_product_attention(grouped, keys, values, scale=scale).flatten(
                1, 2
            )
            return
        attended = scaled_dot_product_attention(
            own[None].transpose(1, 2),
            keys,
            values,
            attn_mask=self._mask,
            is_causal=self._mask is None,
            scale=scale,
            enable_gqa=True,
        )
        output[self._rows] = attended[0].transpose(0, 1)


class _Together:
    """Sequences with a few new tokens each, longest first. Each layer copies their keys into one tensor."""

    def __init__(
        self,
        indices: list[int],
        rows: list[range],
        visible: list[torch.Tensor],
        heads: int,
        window: int | None,
    ) -> None:
        like, lengths = visible[indices[0]], [visible[index].shape[0] for index in indices]
        self._indices = indices
        batch = new_buffer(like, len(indices) * lengths[0]).zero_().unflatten(0, (len(indices), -1))
        self._targets = [part[:length] for part, length in zip(batch, lengths, strict=True)]
        self._keys, self._values = batch.permute(2, 0, 3, 1, 4).unbind()

        # A sequence with fewer new tokens than the others repeats its last.
        width = max(map(len, rows))
        first, sizes, ends = torch.tensor([[r.start for r in rows], [*map(len, rows)], lengths])[..., None]
        steps = torch.minimum(torch.arange(width), sizes - 1)
        self._gather = (first + steps).to(like.device)
        self._real = (torch.arange(width) < sizes).flatten().nonzero()[:, 0].to(like.device)
        self._rows = self._gather.flatten()[self._real]
        mask = _causal_mask(ends - sizes + steps, like, window)
        self._mask = mask.repeat_interleave(heads // like.shape[2], dim=1)[:, None]

    def attend(
        self, query: torch.Tensor, visible: list[torch.Tensor], scale: float | None, output: torch.Tensor
    ) -> None:
        torch._foreach_copy_(self._targets, [visible[index] for index in self._indices])
        # As for a lone token, heads that share keys are posed as positions.
        grouped = query[self._gather].unflatten(2, (self._keys.shape[1], -1)).transpose(1, 2)
        attended = scaled_dot_product_attention(
            grouped.flatten(2, 3), self._keys, self._values, self._mask, scale=scale
        )
        by_token = attended.unflatten(2, grouped.shape[2:4]).transpose(1, 2).reshape(-1, *query.shape[1:])
        output[self._rows] = by_token[self._real]


def _causal_mask(positions: torch.Tensor, keys: torch.Tensor, window: int | None) -> torch.Tensor:
    """What to add to the attention logits of queries at `positions` among `keys`."""
    own, others = positions[..., None].to(keys.device), torch.arange(len(keys), device=keys.device)
    blocked = others > own
    if window:
        blocked |= others <= own - window
    return keys.new_zeros(blocked.shape).masked_fill_(blocked, -torch.inf)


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
