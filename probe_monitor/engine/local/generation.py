"""Generating a turn while probes score it."""

from collections import defaultdict, deque
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np
import torch

from probe_monitor.engine.chat.detokenize import Detokenizer
from probe_monitor.engine.chat.encoding import TokenIds
from probe_monitor.engine.local.drafting import MAX_DRAFTING_BATCH, draft
from probe_monitor.engine.local.requests import Request
from probe_monitor.engine.local.sampling import Sampler, Sampling
from probe_monitor.probes.activations import Activations, Floats, Tokens
from probe_monitor.probes.runtime import Stream
from probe_monitor.probes.trace import Trace
from probe_monitor.probes.watch import Watch, layers_of

Ending = Literal["stop", "max_tokens", "flag"]


@dataclass(frozen=True)
class Completion:
    """A generated turn."""

    tokens: Tokens
    text: str
    """The tokens' text, up to any stop string."""
    ending: Ending
    logprobs: list[float]
    alternatives: list[list[tuple[int, float]]]
    """For each token, the likeliest ids and their log-probabilities, if they were asked for."""
    traces: dict[str, Trace]
    activations: Activations | None


class Generation(Request):
    """Gives a `Completion`.

    A token has no state until it is fed back in, so the previous token is scored before the next is
    sampled, and a watched turn feeds in its last token too. `tokens` may end in a draft.
    """

    def __init__(
        self,
        prompt: TokenIds,
        settings: Sampling,
        end_tokens: frozenset[int],
        decoder: Detokenizer,
        watches: Sequence[Watch] = (),
        keep_layers: Sequence[int] = (),
    ) -> None:
        layers = {*keep_layers, *layers_of(watches)}
        super().__init__(prompt, len(prompt) - 1, tuple(sorted(layers)), needs_logits=True)
        self.streams = [watch.probe.stream(watch.threshold) for watch in watches]
        self._stopping = [stream for stream, watch in zip(self.streams, watches, strict=True) if watch.halt]
        self._settings = settings
        self._sampler = Sampler(settings)
        self._end_tokens = end_tokens
        self._decoder = decoder
        self._keep = bool(keep_layers)
        self._states: list[Floats] = []
        self._logits: torch.Tensor | None = None
        self._outputs: deque[tuple[Floats, torch.Tensor]] = deque()
        self._logprobs: list[float] = []
        self._alternatives: list[list[tuple[int, float]]] = []
        self._ending: Ending | None = None
        self._cut: int | None = None

    def absorb(self, states: Floats, logits: torch.Tensor | None) -> None:
        assert logits is not None
        self._outputs.extend(zip(states[:, None], logits.unbind(), strict=True))

    @property
    def has_output(self) -> bool:
        """Whether the newest token has been through the model."""
        return bool(self._outputs) and not self.future.done()

    def take_output(self) -> Activations | None:
        """What probes read of the newest token. None if there are none, or it is the prompt's last."""
        state, self._logits = self._outputs.popleft()
        self._states.append(state)
        if not self._keep:
            del self._states[:-2]
        self.wanted += 1
        if not self._logprobs or not self.streams:
            return None
        logprob = np.array(self._logprobs[-1:], np.float32)
        return Activations(self.layers, np.concatenate(self._states[-2:]), logprob)

    def proceed(self) -> None:
        """End the turn or sample its next token, now that all before it are scored."""
        if self._ending is None and self._logprobs and any(stream.is_settled for stream in self._stopping):
            self._ending = "flag"
        if self._ending is None:
            self._sample()
            if self._ending is None or self.layers:
                return
        self._complete(self._ending)

    def add_draft(self) -> None:
        """Put a draft after the newest token, for the next step to run with it."""
        if self._ending is None and len(self.tokens) == self.wanted + 1:
            room = self._settings.max_tokens - len(self._logprobs)
            self.tokens = np.concatenate([self.tokens, draft(self.tokens, room)])

    def _sample(self) -> None:
        assert self._logits is not None
        logits, self._logits = self._logits.float(), None
        settings, decoder = self._settings, self._decoder
        token = self._sampler.choose(logits, self.tokens[: self.wanted], decoder.ids)
        logprobs = logits.log_softmax(-1)
        self._logprobs.append(float(logprobs[token]))
        if settings.top_logprobs:
            values, ids = logprobs.topk(min(settings.top_logprobs, len(logprobs)))
            self._alternatives.append(list(zip(ids.tolist(), values.tolist(), strict=True)))
        if token not in self.tokens[self.wanted : self.wanted + 1]:
            self.tokens = np.append(self.tokens[: self.wanted], np.int32(token))
            self._outputs.clear()

        seen = len(decoder.text)
        decoder.add(token, visible=token not in self._end_tokens)
        self._cut = decoder.find_stop(settings.stop, seen)
        if token in self._end_tokens or self._cut is not None:
            self._ending = "stop"
        elif len(decoder.ids) >= settings.max_tokens:
            self._ending = "max_tokens"

    def _complete(self, ending: Ending) -> None:
        self._outputs.clear()
        tokens = self._decoder.tokens()
        kept = None
        if self._keep:
            kept = Activations(
                self.layers, np.concatenate(self._states), np.array(self._logprobs, np.float32)
            )
        traces = {stream.probe.name: stream.trace(tokens) for stream in self.streams}
        text = tokens.text[: self._cut]
        self.finish(Completion(tokens, text, ending, self._logprobs, self._alternatives, traces, kept))


def advance(generations: Sequence[Generation], drafts: bool) -> None:
    """Move every turn on after a step: by one token, and by each drafted token that is accepted."""
    moving = generations
    while moving := [generation for generation in moving if generation.has_output]:
        _advance_one_token(moving)
    if drafts and len(generations) <= MAX_DRAFTING_BATCH:
        for generation in generations:
            generation.add_draft()


def _advance_one_token(generations: Sequence[Generation]) -> None:
    """Score each turn's newest token, in one ONNX call for each probe, and then sample its next."""
    batches: dict[str, list[tuple[Stream, Activations]]] = defaultdict(list)
    for generation in generations:
        if latest := generation.take_output():
            for stream in generation.streams:
                batches[stream.probe.hash].append((stream, latest))
    for batch in batches.values():
        streams, pieces = zip(*batch, strict=True)
        streams[0].probe.advance(streams, pieces)
    for generation in generations:
        try:
            generation.proceed()
        except Exception as error:
            generation.fail(error)
