"""Assigns the KV cache's slots to requests, within the memory budget.

A finished request's KV stays in its slot until the slot is needed, and that is the prefix cache.
The cache is resized only when an arriving request does not fit.
"""

from collections.abc import Hashable
from dataclasses import dataclass, field
from itertools import count
from os.path import commonprefix

import torch

from ...model.packed.cache import KVCache, padded_length
from ..sequence import Sequence


@dataclass(eq=False)
class Slot:
    """What one slot of the cache holds."""

    index: int
    tokens: list[int] = field(default_factory=list)  # The tokens whose KV is in the slot.
    size: int = 0  # The tokens that its request reserved, or 0 while the slot is free.
    freed_at: int = 0
    key: Hashable = None  # The `Sequence.cache_key` of its request.


class Slots:
    """The slot allocator and prefix cache. `capacity` bounds the slots times their length."""

    def __init__(self, capacity: int) -> None:
        self.cache = KVCache()
        self.capacity = capacity
        self._slots: list[Slot] = []
        self._clock = count(1)

    def make_room(self, sizes: list[int]) -> None:
        """Resize the cache, if needed, for new requests. The scheduler admits no more than fit."""
        sizes = sizes + [slot.size for slot in self._slots if slot.size]
        wanted, longest = len(sizes), max(sizes)
        if wanted <= len(self._slots) and longest <= self.cache.length:
            return
        # Leave spare length and slots, so that resizing is rare, as far as the budget allows.
        length = min(max(self.cache.length, padded_length(longest)), self.capacity // wanted)
        roomy = max(len(self._slots), 2, 1 << (wanted - 1).bit_length())
        slots = min(roomy, self.capacity // length)
        kept = sorted(self._slots, key=lambda slot: (not slot.size, -slot.freed_at))[:slots]
        self.cache.resize(slots, length, [(s.index, min(len(s.tokens), length)) for s in kept])
        for index, slot in enumerate(kept):
            slot.index = index
            del slot.tokens[length:]
        self._slots = kept + [Slot(index) for index in range(len(kept), slots)]

    def best_prefix(self, sequence: Sequence) -> tuple[Slot | None, int]:
        """Return the slot that shares the longest prefix with the sequence, and that length.

        The last token is never shared, because its logits are needed, and the cache has no hidden
        states. A free slot wins a tie."""
        key, best, most = sequence.cache_key, None, 0
        for slot in () if key is None or sequence.hidden_layers else self._slots:
            shared = len(commonprefix([slot.tokens, sequence.tokens])) if slot.key == key else 0  # noqa: RUF071
            shared = min(shared, len(sequence.tokens) - 1)
            if shared > most or (shared == most > 0 and not slot.size):
                best, most = slot, shared
        return best, most

    def take(self, sequence: Sequence, donor: Slot | None, shared: int) -> Slot:
        """Return a slot with no tokens. `donor` and `shared` are the sequence's `best_prefix`."""
        if donor and not donor.size and 2 * shared >= len(donor.tokens):
            slot = donor  # Taking it over evicts little.
        else:
            slot = min((s for s in self._slots if not s.size), key=lambda s: s.freed_at)
        slot.tokens, slot.size, slot.key = [], sequence.size, sequence.cache_key
        return slot

    def free(self, slot: Slot) -> None:
        slot.size, slot.freed_at = 0, next(self._clock)
        if slot.key is None:  # Its KV is of no use to another request, so it is taken first.
            slot.tokens, slot.freed_at = [], 0

    def wipe(self, slot: Slot) -> None:
        """Free a slot that may hold a NaN, which a mask would not hide from the next request."""
        slot.tokens, slot.size, slot.freed_at = [], 0, 0
        self.cache.zero(slot.index)

    def drop(self, remember: bool = True) -> None:
        """Free all the memory, the prefix cache included. See `KVCache.drop`."""
        self.cache.drop(remember)
        self._slots = []

    @torch.inference_mode()
    def reserve(self) -> None:
        """Take back the memory that `drop` freed."""
        self.cache.reserve()
        self._slots = self._slots or [Slot(index) for index in range(self.cache.slots)]
