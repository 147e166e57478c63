"""Choosing one request's next token."""

from dataclasses import dataclass, field

import numpy as np
import torch

from probe_monitor.engine.chat.encoding import TokenIds


@dataclass(frozen=True)
class Sampling:
    """One request's settings. A temperature of 0 is greedy."""

    max_tokens: int
    temperature: float = 0.0
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None
    seed: int | None = None
    repetition_penalty: float = 1.0
    frequency_penalty: float = 0.0
    presence_penalty: float = 0.0
    logit_bias: dict[int, float] = field(default_factory=dict)
    stop: tuple[str, ...] = ()
    top_logprobs: int = 0


class Sampler:
    """Draws from a generator of its own, so that a seed gives the same tokens in any batch."""

    def __init__(self, settings: Sampling) -> None:
        self._settings = settings
        self._random = np.random.default_rng(None if settings.seed is None else settings.seed % 2**64)

    def choose(self, logits: torch.Tensor, tokens: TokenIds, generated: list[int]) -> int:
        """The next token, given every token so far and those of them that were generated."""
        settings = self._settings
        logits = self._penalise(logits, tokens, generated)
        if settings.temperature <= 0:
            return int(logits.argmax())
        values, ids = logits.topk(min(settings.top_k or len(logits), len(logits)))
        odds = (values / settings.temperature).softmax(-1)
        if settings.top_p is not None and settings.top_p < 1:
            odds[1:][odds.cumsum(-1)[:-1] >= settings.top_p] = 0
        if settings.min_p:
            odds[odds < settings.min_p * odds[0]] = 0
        mass = odds.cumsum(-1)
        return int(ids[(mass < self._random.random() * mass[-1]).sum()])

    def _penalise(self, logits: torch.Tensor, tokens: TokenIds, generated: list[int]) -> torch.Tensor:
        settings = self._settings
        if settings.repetition_penalty != 1:
            seen = torch.as_tensor(np.unique(tokens), dtype=torch.long, device=logits.device)
            old, penalty = logits[seen], settings.repetition_penalty
            logits = logits.index_put((seen,), torch.where(old < 0, old * penalty, old / penalty))
        if generated and (settings.frequency_penalty or settings.presence_penalty):
            counts = torch.tensor(generated, device=logits.device).bincount(minlength=len(logits))
            logits = logits - settings.frequency_penalty * counts - settings.presence_penalty * (counts > 0)
        if settings.logit_bias:
            ids = torch.tensor(list(settings.logit_bias), device=logits.device)
            logits = logits.index_add(0, ids, logits.new_tensor(list(settings.logit_bias.values())))
        return logits
