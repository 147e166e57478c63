"""Reading a transcript that is longer than the observer's window."""

import numpy as np

from probe_monitor.engine.chat.encoding import TokenIds

Pass = tuple[TokenIds, int]
"""Tokens to run, and the index of the first whose activations are wanted."""


def split_into_windows(tokens: TokenIds, start: int, task: int, window: int) -> list[Pass]:
    """Passes of at most `window` tokens that cover `tokens[start:]` once, in order.

    Every pass after the first opens with the task, the first `task` tokens. If those take more than a
    third of the window, their middle is left out. A token's window follows from its position alone, so
    scores stay causal, and the turns of one episode share windows and their keys and values.
    """
    room = window // 3
    head = tokens[:task]
    if task > room:
        head = np.concatenate([head[: room // 2], head[task - (room - room // 2) :]])
    span = window - len(head)
    stride = span - max(span // 4, 1)
    passes = []
    while start < len(tokens):
        if start < window:
            passes.append((tokens[:window], start))
            start = window
            continue
        stop = window + ((start - window) // stride + 1) * stride
        passes.append((np.concatenate([head, tokens[stop - span : stop]]), window - (stop - start)))
        start = stop
    return passes
