"""Attention over sequences packed end to end, each with keys and values of its own."""

from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import Any

import torch
from torch.nn.functional import scaled_dot_product_attention
from transformers import AttentionInterface

from probe_monitor.engine.local.drafting import MAX_DRAFT
from probe_monitor.engine.local.kv import new_buffer
from probe_monitor.engine.local.linear import CACHED_SHAPES, onednn_linear, uses_onednn
from probe_monitor.engine.local.requests import Chunk

PACKED = "probe_monitor_packed"

_CPU_BATCH_BYTES, _GPU_BATCH_BYTES = 3 << 20, 1 << 30
"""Copying keys side by side costs less than a call for each sequence: on a CPU, while they fit its cache."""
_QUERY_BLOCK = 128
_MIN_BLOCKED_LOGITS = 4096
"""With fewer logits for each head than this, one fused call beats several faster ones."""
_MAX_BLOCKED = CACHED_SHAPES // 4
"""Each such sequence has its own shapes, and a step's kernels must stay cached from one layer to the next."""


class Packing:
    """One step's chunks, and the masks and batches that all of its layers share."""

    def __init__(self, chunks: Sequence[Chunk], dtype: torch.dtype) -> None:
        self._chunks = chunks
        self._dtype = dtype
        self._sizes = [chunk.stop - chunk.start for chunk in chunks]
        self._rows = [range(*ends) for ends in pairwise([0, *accumulate(self._sizes)])]
        self._calls: dict[tuple[Any, ...], list[_Call]] = {}

    def attend(
        self, layer: int, query: torch.Tensor, pairs: torch.Tensor, scale: float | None, window: int | None
    ) -> torch.Tensor:
        """Store `pairs` [tokens, 2, kv heads, size], then attend with `query` [tokens, heads, size]."""
        query, pairs = query.to(self._dtype).contiguous(), pairs.to(self._dtype)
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

    def _plan(self, visible: list[torch.Tensor], heads: int, window: int | None) -> list["_Call"]:
        """A prefill goes alone. Sequences that are decoding go with others of about their length."""
        like, lengths = visible[0], [buffer.shape[0] for buffer in visible]
        room = (_CPU_BATCH_BYTES if like.device.type == "cpu" else _GPU_BATCH_BYTES) // like[0].nbytes
        blocked_left = _MAX_BLOCKED if uses_onednn(like.device, like.dtype) else 0
        calls: list[_Call] = []
        groups: list[list[int]] = []
        for index in sorted(range(len(visible)), key=lambda index: -lengths[index]):
            longest = lengths[groups[-1][0]] if groups else 0
            if blocked_left and self._sizes[index] * lengths[index] >= _MIN_BLOCKED_LOGITS:
                blocked_left -= 1
                calls.append(_Blocked(index, self._rows[index], visible, window))
            elif self._sizes[index] > MAX_DRAFT + 1:
                calls.append(_Alone(index, self._rows[index], visible, window))
            elif groups and longest <= 2 * lengths[index] and longest * (len(groups[-1]) + 1) <= room:
                groups[-1].append(index)
            else:
                groups.append([index])
        for group in groups:
            rows = [self._rows[index] for index in group]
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
            # Heads that share keys are treated as positions, so that the keys are read once.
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


class _Blocked:
    """One long sequence on a CPU, as two matrix products for each block of queries.

    oneDNN's products are two to five times as fast as those inside torch's fused attention. Unlike it,
    this holds each head's attention weights, a block at a time.
    """

    def __init__(self, index: int, rows: range, visible: list[torch.Tensor], window: int | None) -> None:
        self._index, self._rows = index, slice(rows.start, rows.stop)
        self._blocks: list[tuple[slice, slice, torch.Tensor]] = []
        keys = visible[index]
        cached = len(keys) - len(rows)
        for start in range(cached, len(keys), _QUERY_BLOCK):
            stop = min(start + _QUERY_BLOCK, len(keys))
            first_key = max(start + 1 - window, 0) if window else 0
            # Without a sliding window, every query sees all the keys before its block.
            first_masked = first_key if window else start
            mask = _causal_mask(torch.arange(start, stop) - first_masked, keys[first_masked:stop], window)
            self._blocks.append((slice(start - cached, stop - cached), slice(first_key, stop), mask[:, None]))

    def attend(
        self, query: torch.Tensor, visible: list[torch.Tensor], scale: float | None, output: torch.Tensor
    ) -> None:
        keys, values = visible[self._index].permute(1, 2, 0, 3).unbind()
        scaled = query[self._rows] * (scale or query.shape[2] ** -0.5)
        # Both are [kv heads, tokens, heads that share those keys, size].
        queries = scaled.unflatten(1, (len(keys), -1)).transpose(0, 1).contiguous()
        outputs = output[self._rows].unflatten(1, (len(keys), -1)).transpose(0, 1)
        for head in range(len(keys)):
            for rows, seen, mask in self._blocks:
                weights = onednn_linear(queries[head, rows], keys[head, seen])
                weights[..., -mask.shape[-1] :].add_(mask)
                torch.softmax(weights, -1, out=weights)
                outputs[head, rows] = onednn_linear(weights, values[head, seen].T)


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
        _copy_each(self._targets, [visible[index] for index in self._indices])
        # As for a lone token, heads that share keys are treated as positions.
        grouped = query[self._gather].unflatten(2, (self._keys.shape[1], -1)).transpose(1, 2)
        attended = scaled_dot_product_attention(
            grouped.flatten(2, 3), self._keys, self._values, self._mask, scale=scale
        )
        by_token = attended.unflatten(2, grouped.shape[2:4]).transpose(1, 2).reshape(-1, *query.shape[1:])
        output[self._rows] = by_token[self._real]


_Call = _Alone | _Blocked | _Together


def _copy_each(targets: list[torch.Tensor], sources: list[torch.Tensor]) -> None:
    if hasattr(torch, "_foreach_copy_"):  # private, and on a GPU one kernel for them all
        torch._foreach_copy_(targets, sources)
        return
    for target, source in zip(targets, sources, strict=True):
        target.copy_(source)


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
    queries = query[0].transpose(0, 1)
    return packing.attend(module.layer_idx, queries, pairs, scaling, sliding_window)[None], None


AttentionInterface.register(PACKED, _packed_attention)
