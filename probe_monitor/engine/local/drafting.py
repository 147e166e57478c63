"""Speculative decoding by prompt lookup: drafting the next few tokens, so that one step can accept several.

Agents copy much of what they write: names, paths, the frame of a tool call. A CPU spends a decode step
reading weights, so a few more rows cost it little. Every token is still sampled from the model's own
logits, and a drafted token is accepted only if it is the one that was sampled.
"""

import numpy as np

from probe_monitor.engine.chat.encoding import TokenIds

MAX_DRAFT = 8
MAX_DRAFTING_BATCH = 16
"""A larger batch is bound by arithmetic, so rejected drafts cost more than accepted ones save."""


def draft(tokens: TokenIds, limit: int) -> TokenIds:
    """What followed the last time that the sequence's end occurred. A longer match gives a longer draft."""
    ends, matched = np.flatnonzero(tokens[:-1] == tokens[-1]), 1
    while matched <= MAX_DRAFT:
        longer = ends[ends >= matched]
        longer = longer[tokens[longer - matched] == tokens[-1 - matched]]
        if not len(longer):
            break
        ends, matched = longer, matched + 1
    return tokens[ends[-1] + 1 :][: min(matched - 1, limit)] if len(ends) else tokens[:0]
