"""The least time that this machine could take: the blocks' weights alone, at its best rate of arithmetic."""

import time
from collections.abc import Iterable
from itertools import pairwise

import torch

from probe_monitor.engine.chat.encoding import shared_length
from probe_monitor.engine.reader import Reader
from probe_monitor.episodes.episode import Episode


def flops_per_second(dtype: torch.dtype) -> float:
    rows, weight, best = (
        torch.randn(1024, 1024, dtype=dtype),
        torch.randn(2048, 1024, dtype=dtype),
        float("inf"),
    )
    packed = torch.ops.mkldnn._reorder_linear_weight(weight, None)
    for _ in range(30):
        began = time.perf_counter()
        torch.ops.mkldnn._linear_pointwise(rows, packed, None, "none", [], "")
        best = min(best, time.perf_counter() - began)
    return 2 * len(rows) * weight.numel() / best


def floor_seconds(reader: Reader, episodes: Iterable[Episode], blocks: int) -> float:
    """Each distinct prefix goes through `blocks` blocks once. Attention and start-up count as free."""
    passes = [tokens for e in episodes for turn in e.turns for tokens, _ in reader.lay_out(turn).passes]
    passes.sort(key=lambda tokens: tokens.tobytes())
    tokens = sum(map(len, passes)) - sum(shared_length(*pair) for pair in pairwise(passes))
    config = reader.checkpoint.config
    heads = 2 * (config.num_attention_heads + config.num_key_value_heads) * config.head_dim
    weights = config.hidden_size * (heads + 3 * config.intermediate_size)
    return 2 * tokens * blocks * weights / flops_per_second(getattr(torch, reader.dtype))
