"""Where `probed/` gets its tokens and their activations."""

import asyncio
from collections.abc import Sequence
from typing import Protocol

import numpy as np

from probe_monitor.engine.cache import ActivationCache
from probe_monitor.engine.chat.detokenize import Detokenizer
from probe_monitor.engine.chat.encoding import TokenIds
from probe_monitor.engine.local.engine import Engine
from probe_monitor.engine.local.generation import Completion, Generation
from probe_monitor.engine.local.sampling import Sampling
from probe_monitor.engine.local.weights import loaded_identity
from probe_monitor.probes.runtime import ProbeFile
from probe_monitor.probes.watch import Watch


class Source(Protocol):
    """Something that runs a model."""

    context: int
    """The most tokens of a prompt and its turn together."""

    @property
    def fingerprint(self) -> str:
        """That of the weights being run."""

    async def check(self, probe: ProbeFile) -> None:
        """Refuse a probe that was trained on another model."""

    async def complete(
        self, prompt: TokenIds, settings: Sampling, decoder: Detokenizer, watches: Sequence[Watch]
    ) -> Completion:
        """Generate a turn and score every token of it. Cancelling the call frees the request."""


class LocalSource:
    """The engine in this process. With `collect`, each turn's activations go to the cache for training."""

    def __init__(self, engine: Engine, collect: bool = False) -> None:
        self._engine = engine
        checkpoint = engine.checkpoint
        self._keep = checkpoint.candidate_layers(own=True) if collect else []
        self.context = checkpoint.context
        self._identity = loaded_identity(checkpoint, engine.options.loader)
        self.fingerprint = self._identity.fingerprint
        self._cache = ActivationCache(self.fingerprint, engine.options.placement.dtype)

    async def check(self, probe: ProbeFile) -> None:
        probe.check_model(self._identity)

    async def complete(
        self, prompt: TokenIds, settings: Sampling, decoder: Detokenizer, watches: Sequence[Watch]
    ) -> Completion:
        request = Generation(
            prompt, settings, self._engine.checkpoint.end_tokens, decoder, watches, self._keep
        )
        completion: Completion = await asyncio.wrap_future(self._engine.submit(request))
        if completion.activations is not None:
            tokens = np.concatenate([prompt, np.array(completion.tokens.ids, np.int32)])
            key = self._cache.key([(tokens, len(prompt))])
            await asyncio.to_thread(self._cache.save, key, completion.activations)
        return completion
