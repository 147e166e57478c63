"""What the engine is asked to do, as the scheduler and the runner see it."""

from abc import ABC, abstractmethod
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from probe_monitor.engine.chat.encoding import TokenIds
from probe_monitor.engine.local.kv import Slot
from probe_monitor.probes.activations import Activations, Floats


class Request(ABC):
    """A sequence to run through the model. Cancelling its future withdraws it."""

    offline = False
    """It is part of a finished transcript, so no agent will come back to it later."""

    def __init__(self, tokens: TokenIds, wanted: int, layers: tuple[int, ...], needs_logits: bool) -> None:
        self.tokens = tokens
        self.initial_length = len(tokens)
        self.wanted = wanted
        """The first position whose output is still to come. Only those before it can be reused."""
        self.layers = layers
        self.needs_logits = needs_logits
        self.future: Future[Any] = Future()

    @abstractmethod
    def absorb(self, states: Floats, logits: torch.Tensor | None) -> None:
        """Take the outputs, [positions, layers, width] and [positions, vocabulary], from `wanted` on."""

    def finish(self, result: Any) -> None:
        with suppress(InvalidStateError):  # cancelled in the meantime
            self.future.set_result(result)

    def fail(self, error: BaseException) -> None:
        with suppress(InvalidStateError):
            self.future.set_exception(error)


@dataclass(frozen=True)
class Chunk:
    """The positions of one request that run in one step."""

    request: Request
    slot: Slot
    start: int
    stop: int

    @property
    def outputs(self) -> int:
        """How many of the chunk's last positions are wanted."""
        return max(self.stop - max(self.request.wanted, self.start), 0)


class Read(Request):
    """Gives the activations of the tokens from `start` on."""

    def __init__(
        self, tokens: TokenIds, start: int, layers: tuple[int, ...], logprob: bool, offline: bool = False
    ) -> None:
        super().__init__(tokens, start - 1, layers, needs_logits=logprob)
        self.offline = offline
        self._states: list[Floats] = []
        self._logprobs: list[Floats] = []

    def absorb(self, states: Floats, logits: torch.Tensor | None) -> None:
        self._states.append(states)
        if logits is not None:
            following = self.tokens[self.wanted + 1 : self.wanted + 1 + len(states)]
            targets = torch.as_tensor(following, dtype=torch.long, device=logits.device)
            logprobs = logits[: len(targets)].float().log_softmax(-1).gather(1, targets[:, None])
            self._logprobs.append(logprobs[:, 0].cpu().numpy())
        self.wanted += len(states)
        if self.wanted == len(self.tokens):
            logprob = np.concatenate(self._logprobs) if self.needs_logits else None
            self.finish(Activations(self.layers, np.concatenate(self._states), logprob))
