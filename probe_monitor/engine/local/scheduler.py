"""Which tokens of which requests run in the next step."""

from probe_monitor.engine.chat.encoding import shared_length
from probe_monitor.engine.local.kv import Pool, Slot
from probe_monitor.engine.local.requests import Chunk, Request

_WORTH_WAITING = 16
"""A request waits a step for another's prefill if that saves it this many tokens."""


class Scheduler:
    """Continuous batching: requests join and leave at any step, oldest first."""

    def __init__(self, pool: Pool, n_layers: int, step_tokens: int, max_running: int) -> None:
        self.pool = pool
        self._n_layers = n_layers
        self._step_tokens = step_tokens
        self._max_running = max_running
        self._waiting: list[Request] = []
        self._running: dict[Request, Slot] = {}
        self._behind: dict[Request, Request] = {}

    @property
    def requests(self) -> list[Request]:
        return [*self._running, *self._waiting]

    def add(self, request: Request) -> None:
        self._waiting.append(request)

    def plan(self) -> list[Chunk]:
        """The next step's chunks. There are none only when no request is left."""
        self._retire()
        chunks, budget = [], self._step_tokens
        for request, slot in list(self._running.items()):
            if self.pool.grow(slot, len(request.tokens)):
                chunks.append(self._chunk(request, slot, budget))
                budget -= chunks[-1].stop - chunks[-1].start
            else:
                self.pool.release(self._running.pop(request))
                self._waiting.insert(0, request)
        for request in list(self._waiting):
            if budget <= 0 or len(self._running) >= self._max_running:
                break
            if self._prefilling(self._behind.get(request)):
                continue
            depth = self._n_layers if request.needs_logits else max(request.layers) + 1
            donor, shared = self.pool.longest_prefix(request.tokens, depth)
            length = min(shared, request.wanted)
            if self._should_wait(request, depth, length):
                continue
            granted = self.pool.acquire(donor, shared, length, depth, len(request.tokens))
            if granted is None:
                break
            granted.prompt_length, granted.offline = request.initial_length, request.offline
            self._waiting.remove(request)
            self._behind.pop(request, None)
            self._running[request] = granted
            chunks.append(self._chunk(request, granted, budget))
            budget -= chunks[-1].stop - chunks[-1].start
        return chunks

    def _chunk(self, request: Request, slot: Slot, budget: int) -> Chunk:
        # Not every architecture can resume a prefill from its own cache.
        allowed = max(budget, 1) if self.pool.reuse else len(request.tokens)
        start = min(slot.filled, request.wanted)  # the slot may end in a rejected draft
        return Chunk(request, slot, start, min(len(request.tokens), start + allowed))

    def _retire(self) -> None:
        for request in [request for request in self._running if request.future.done()]:
            failed = not request.future.cancelled() and request.future.exception() is not None
            self.pool.release(self._running.pop(request), keep=not failed)
        self._waiting = [request for request in self._waiting if not request.future.done()]
        self._behind = {
            request: self._behind[request] for request in self._waiting if request in self._behind
        }

    def _prefilling(self, request: Request | None) -> bool:
        return request in self._running and self._running[request].filled < request.initial_length

    def _should_wait(self, request: Request, depth: int, available: int) -> bool:
        """Whether a request that is running is about to compute a prefix of this one."""
        for other, slot in self._running.items():
            if self.pool.reuse and slot.depth == depth and self._prefilling(other):
                shared = min(shared_length(other.tokens, request.tokens), request.wanted)
                if shared - available >= _WORTH_WAITING:
                    self._behind[request] = other
                    return True
        return False
