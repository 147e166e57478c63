"""Token ids: from a text of any length, in bounded memory."""

from bisect import bisect_left
from typing import Any

import numpy as np
from numpy.typing import NDArray

TokenIds = NDArray[np.int32]

SEGMENT = 1 << 16
"""How many characters are tokenized at once. The tokenizer takes some 200 bytes for each."""
_OVERLAP_TOKENS = 64


def encode(tokenizer: Any, text: str) -> TokenIds:
    """The ids that a `tokenizers.Tokenizer` gives for the whole text, worked out a segment at a time.

    Segments are cut between words, which no token spans. They overlap, and where the two disagree, as when
    a tokenizer marks the start of a text, the first is made longer instead.
    """
    parts: list[TokenIds] = []
    start, size = 0, SEGMENT
    while True:
        encoding = tokenizer.encode(text[start : start + size], add_special_tokens=False)
        ids = np.array(encoding.ids, np.int32)
        if start + size >= len(text):
            return np.concatenate([*parts, ids])
        words = encoding.word_ids
        cut = bisect_left(words, words[-_OVERLAP_TOKENS]) if len(words) > _OVERLAP_TOKENS else 0
        # Not the token's own start, from which some tokenizers trim a space.
        offset = encoding.token_to_chars(cut - 1)[1] if cut else 0
        overlap = text[start + offset : start + size]
        if cut and tokenizer.encode(overlap, add_special_tokens=False).ids == ids[cut:].tolist():
            parts.append(ids[:cut])
            start, size = start + offset, SEGMENT
        else:
            size *= 2


def shared_length(first: TokenIds, second: TokenIds) -> int:
    """The length of the common prefix."""
    length = min(len(first), len(second))
    if not length:
        return 0
    differs = first[:length] != second[:length]
    index = int(differs.argmax())
    return index if differs[index] else length
