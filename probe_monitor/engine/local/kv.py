"""Keys and values kept between steps, turns and samples, within a bound on memory."""

import numpy as np
import torch

from probe_monitor.engine.chat.encoding import TokenIds, shared_length

_HEADROOM = 32
_MAX_IDLE = 256
"""Each admission looks through every slot, so their number is bounded as well as their size."""
_MIN_OFFLINE, _MAX_OFFLINE = 8, 24
"""How many slots offline reads keep: enough for the episodes in flight, and more if they are small."""


class Slot:
    """The keys and values of one sequence, for the first `depth` blocks."""

    def __init__(self, depth: int) -> None:
        self.depth = depth
        self.tokens: TokenIds = np.zeros(0, np.int32)
        """As long as the slot's capacity. The first `filled` have keys and values."""
        self.filled = 0
        self.prompt_length = 0
        """A request that shares this many tokens continues the sequence, and may take the slot over."""
        self.offline = False
        """It holds part of a finished transcript, whose next turn comes at once or never."""
        self.layers: dict[int, torch.Tensor] = {}
        """For each block, [capacity, 2, heads, head size], made on first use on that block's device."""
        self.native: object = None
        """On the plain path, the model's own cache."""

    @property
    def capacity(self) -> int:
        return len(self.tokens)

    def refill(self, source: "Slot", length: int, capacity: int) -> None:
        """Move to buffers of a new size, holding the first `length` tokens of `source`."""
        tokens = np.zeros(capacity, np.int32)
        tokens[:length] = source.tokens[:length]
        for index, old in list(source.layers.items()):
            self.layers[index] = new_buffer(old, capacity)
            self.layers[index][:length] = old[:length]
        self.tokens, self.filled = tokens, length


class Pool:
    """Hands out slots that already hold the longest known prefix, evicting those least recently used."""

    def __init__(
        self, limit: int, bytes_per_token_layer: int, reuse: bool, offline_limit: int | None = None
    ) -> None:
        self.limit = limit
        self._offline_limit = offline_limit or limit
        self.reuse = reuse
        self._unit = bytes_per_token_layer
        self._busy: list[Slot] = []
        self._idle: list[Slot] = []

    @property
    def used(self) -> int:
        return self._size(self._busy) + self._size(self._idle)

    def longest_prefix(self, tokens: TokenIds, depth: int) -> tuple[Slot | None, int]:
        """The slot that shares most of `tokens`, and how many it shares."""
        slots = [slot for slot in self._idle + self._busy if self.reuse and slot.depth == depth]
        matches = [(slot, shared_length(slot.tokens[: slot.filled], tokens)) for slot in slots]
        return max(matches, key=lambda match: match[1], default=(None, 0))

    def acquire(self, donor: Slot | None, shared: int, length: int, depth: int, size: int) -> Slot | None:
        """A slot for `size` tokens holding the donor's first `length`, or None while there is no room."""
        if donor in self._idle and shared >= donor.prompt_length:
            self._idle.remove(donor)
            self._busy.append(donor)
            if not self.grow(donor, size):
                self.release(donor)
                return None
            donor.filled = length
            return donor
        slot, capacity = Slot(depth), size + _HEADROOM
        if not self._make_room(slot, capacity):
            return None
        slot.refill(donor if donor and length else slot, length, capacity)
        self._busy.append(slot)
        return slot

    def grow(self, slot: Slot, size: int) -> bool:
        """Make a busy slot hold `size` tokens, or return False if other sequences need the room."""
        if size <= slot.capacity:
            return True
        capacity = size + size // 4 + _HEADROOM
        if not self._make_room(slot, capacity):
            return False
        slot.refill(slot, slot.filled, capacity)
        return True

    def release(self, slot: Slot, keep: bool = True) -> None:
        self._busy.remove(slot)
        if keep and self.reuse and slot.filled:
            self._idle.append(slot)
        self._evict_offline()
        self._evict(self.limit - self._size(self._busy))

    def _evict_offline(self) -> None:
        for oldest in [slot for slot in self._idle if slot.offline]:
            kept = [slot for slot in self._idle + self._busy if slot.offline]
            too_large = len(kept) > _MIN_OFFLINE and self._size(kept) > self._offline_limit
            too_many = sum(slot.offline for slot in self._idle) > _MAX_OFFLINE
            if not (too_large or too_many):
                return
            self._idle.remove(oldest)

    def _make_room(self, slot: Slot, capacity: int) -> bool:
        others = [other for other in self._busy if other is not slot]
        spare = self.limit - self._size(others) - capacity * slot.depth * self._unit
        # A sequence that exceeds the bound by itself runs alone rather than failing.
        if spare < 0 and others:
            return False
        self._evict(spare)
        return True

    def _evict(self, allowed: int) -> None:
        excess = self._size(self._idle) - allowed
        while self._idle and (excess > 0 or len(self._idle) > _MAX_IDLE):
            excess -= self._size([self._idle.pop(0)])

    def _size(self, slots: list[Slot]) -> int:
        return sum(slot.capacity * slot.depth for slot in slots) * self._unit


def new_buffer(like: torch.Tensor, capacity: int) -> torch.Tensor:
    """Room for [capacity, 2, heads, head size]. A CPU attends a third faster if each head is contiguous."""
    _, pair, heads, size = like.shape
    if like.device.type == "cpu":
        return like.new_empty((pair, heads, capacity, size)).permute(2, 0, 1, 3)
    return like.new_empty((capacity, pair, heads, size))
