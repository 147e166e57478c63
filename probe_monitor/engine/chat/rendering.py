"""From messages to token ids: the one path that training, live scoring and offline scoring share."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache, partial
from itertools import accumulate
from typing import Any

import numpy as np
from inspect_ai.model import ChatMessage
from inspect_ai.tool import ToolInfo
from transformers import AutoTokenizer

from probe_monitor.engine.chat.detokenize import Detokenizer
from probe_monitor.engine.chat.encoding import SEGMENT, TokenIds, encode
from probe_monitor.engine.chat.incremental import IncrementalPrompts
from probe_monitor.engine.chat.templates import Template
from probe_monitor.engine.checkpoint import Checkpoint
from probe_monitor.engine.once import once
from probe_monitor.episodes.episode import ChatOptions, Turn
from probe_monitor.episodes.text import turn_text
from probe_monitor.probes.activations import Tokens

_CUT = "\ufdd0"
"""A noncharacter, put inside any special token that a transcript spells out. No token spans it."""
_UNENCODABLE = re.compile(f"[{_CUT}\ud800-\udfff]")


@dataclass(frozen=True)
class Rendered:
    """A turn as the model reads it."""

    prompt: TokenIds
    tokens: Tokens
    """The tokens to score, which follow the prompt."""
    own: bool
    """These are the very tokens that this model sampled."""


class Renderer:
    """A tokenizer and a chat template. Safe to share between threads."""

    def __init__(self, checkpoint: Checkpoint, options: ChatOptions) -> None:
        self.tokenizer: Any = AutoTokenizer.from_pretrained(
            options.tokenizer or checkpoint.folder, trust_remote_code=checkpoint.trust_remote_code
        )
        self._backend = self.tokenizer.backend_tokenizer
        self._backend.no_truncation()
        self._backend.no_padding()
        added = self.tokenizer.added_tokens_decoder
        self.special = {id: token.content for id, token in added.items() if token.special}
        names = sorted((name for name in self.special.values() if len(name) > 1), key=len, reverse=True)
        pattern = "|".join(map(re.escape, names)) or "(?!)"
        self._special = re.compile(pattern)
        self._pieces = re.compile(f"{_CUT}|(?=(?:{pattern}))")
        self.template = Template(self.tokenizer, options, self._escape)
        # Each turn of an agent repeats all of its earlier messages.
        self._encode_short = lru_cache(maxsize=8192)(partial(encode, self._backend))
        self._encode_long = lru_cache(maxsize=32)(partial(encode, self._backend))
        self._observed = IncrementalPrompts(partial(self.prompt, tools=(), native=False))
        bos, eos = self.tokenizer.bos_token_id, self.tokenizer.eos_token_id
        self._start: int = next((id for id in (bos, eos) if id is not None), 0)
        self._adds_start = self._backend.encode("a").ids[:1] == [bos]

    def prompt(
        self,
        messages: Sequence[ChatMessage],
        tools: Sequence[ToolInfo],
        opening: str = "",
        native: bool = True,
    ) -> TokenIds:
        """The ids from which the model continues. `opening` is trusted text that starts its turn."""
        text = self.template.render(messages, tools, native) + opening
        ids = [self._encode_piece(piece) for piece in self._pieces.split(text) if piece]
        if not ids or (self.template.bare and self._adds_start):
            ids.insert(0, np.array([self._start], np.int32))
        return np.concatenate(ids)

    def observe(self, turn: Turn) -> Rendered:
        """Another model's turn. Tool definitions are left out, since many transcripts lack them."""
        text = turn_text(turn.message)
        if not text.strip():
            return Rendered(np.array([self._start], np.int32), Tokens([], "", []), own=False)
        if turn.plain:
            return self._plain(text)
        ids, ends = self._with_ends(self._escape(text))
        if self.tokenizer.eos_token_id is not None:
            ids, ends = [*ids, self.tokenizer.eos_token_id], [*ends, len(text)]
        return Rendered(self._observed.prompt(turn), Tokens(ids, _encodable(text), ends), False)

    def detokenizer(self, context: Sequence[ChatMessage], prompt: TokenIds, opening: str) -> Detokenizer:
        """A decoder for what follows `prompt`. In mid-message, a leading space belongs to the text."""
        continues = bool(opening) or (bool(context) and context[-1].role == "assistant")
        return Detokenizer(self._backend, prompt[-4:].tolist() if continues else [], opening)

    def encode(self, text: str) -> list[int]:
        return self._with_ends(self._escape(text))[0]

    def without_special(self, text: str) -> str:
        return self._special.sub("", text)

    def _plain(self, text: str) -> Rendered:
        # The first position's state is outsized and has none before it, so a start token takes that place.
        text = _encodable(text)
        ids, ends = self._with_ends(text)
        start = self._start
        if len(ids) > 1 and ids[0] in self.special:
            start, ids, ends = ids[0], ids[1:], ends[1:]
        return Rendered(np.array([start], np.int32), Tokens(ids, text, ends), own=False)

    def _with_ends(self, text: str) -> tuple[list[int], list[int]]:
        ids: list[int] = []
        ends: list[int] = []
        offset = 0
        for piece in text.split(_CUT):
            encoding = self._backend.encode(piece, add_special_tokens=False)
            ids += encoding.ids
            ends += [offset + end for _, end in encoding.offsets]
            offset += len(piece)
        return ids, [*accumulate(ends[:-1], max), offset] if ids else []

    def _encode_piece(self, text: str) -> TokenIds:
        return self._encode_long(text) if len(text) > SEGMENT else self._encode_short(text)

    def _escape(self, value: Any) -> Any:
        """Keep the special tokens in untrusted strings from being read as anything but text."""
        if isinstance(value, str):
            return self._special.sub(lambda found: found[0][0] + _CUT + found[0][1:], _encodable(value))
        if isinstance(value, dict):
            return {self._escape(key): self._escape(item) for key, item in value.items()}
        if isinstance(value, list):
            return [self._escape(item) for item in value]
        return value


@once
def open_renderer(checkpoint: Checkpoint, options: ChatOptions) -> Renderer:
    return Renderer(checkpoint, options)


def render_turn(checkpoint: Checkpoint, turn: Turn) -> Rendered:
    """Replay a turn token for token if this model sampled it, and otherwise read it as an observer."""
    sampled = turn.sampled
    if sampled is None or sampled.fingerprint != checkpoint.identity.fingerprint:
        return open_renderer(checkpoint, ChatOptions()).observe(turn)
    renderer = open_renderer(checkpoint, sampled.chat)
    prompt = renderer.prompt(turn.context, turn.tools, sampled.opening)
    decoder = renderer.detokenizer(turn.context, prompt, sampled.opening)
    for token in sampled.token_ids:
        decoder.add(token, visible=token not in checkpoint.end_tokens)
    return Rendered(prompt, decoder.tokens(), own=True)


def _encodable(text: str) -> str:
    return _UNENCODABLE.sub("\ufffd", text)
