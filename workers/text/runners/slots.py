"""The KV cache: one slot for each request, written in place.

A finished request's KV stays in its slot until the slot is needed, and that is the prefix cache.
The buffers are laid out anew only when an arriving request does not fit them.
"""

from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass, field
from itertools import count

import torch
from torch import Tensor

LENGTH_STEP = 128


@dataclass(eq=False)
class Slot:
    index: int
    tokens: list[int] = field(default_factory=list)  # whose KV it holds
    size: int = 0  # what its request reserved; 0 while it is free
    freed_at: int = 0
    key: Hashable = ()  # only a request with the same key may reuse its KV


class Slots:
    def __init__(self, capacity: int, reuse: bool) -> None:
        self._capacity = capacity  # slots times their length, at most
        self._reuse = reuse
        self._slots: list[Slot] = []
        self._length = 0
        self._buffers: list[Tensor] = []  # keys and values in turn: [slot, head, position, dim]
        self._clock = count(1)
        self._dropped: list[tuple[torch.Size, torch.dtype, torch.device]] = []
        self.on_move: Callable[[], None] = lambda: None  # the buffers are about to be replaced

    @property
    def shape(self) -> tuple[int, int]:
        """How many slots there are, and their length."""
        return len(self._slots), self._length

    def layer(self, index: int, key: Tensor, value: Tensor) -> list[Tensor]:
        """A layer's keys and values, shaped after the first that it writes."""
        if 2 * index == len(self._buffers):
            self._buffers += [
                new.new_zeros(len(self._slots), new.shape[1], self._length, new.shape[3])
                for new in (key, value)
            ]
        return self._buffers[2 * index : 2 * index + 2]

    def write(self, slot: Slot, layers: Iterable[tuple[Tensor, Tensor]]) -> None:
        for index, pair in enumerate(layers):
            for buffer, new in zip(self.layer(index, *pair), pair, strict=True):
                buffer[slot.index, :, : new.shape[2]] = new[0]

    def read(self, slot: Slot) -> tuple[Tensor, Tensor]:
        """A copy of its keys and of its values: [layer, 1, head, position, dim]."""
        own = [buffer[slot.index, None, :, : len(slot.tokens)] for buffer in self._buffers]
        return torch.stack(own[::2]), torch.stack(own[1::2])

    def make_room(self, sizes: list[int]) -> None:
        """For requests of these sizes. The scheduler admits no more than can fit."""
        live = [slot for slot in self._slots if slot.size]
        wanted = len(live) + len(sizes)
        longest = max(sizes + [slot.size for slot in live])
        if wanted <= len(self._slots) and longest <= self._length:
            return
        self.on_move()
        # Grow in strides, so that this copy is rare; give up spare room if the budget demands it.
        stride = max(LENGTH_STEP, 1 << longest.bit_length() >> 3)
        length = min(max(self._length, -(-longest // stride) * stride), self._capacity // wanted)
        roomy = max(len(self._slots), 2, 1 << (wanted - 1).bit_length())
        slots = min(roomy, self._capacity // length)
        kept = sorted(self._slots, key=lambda slot: (not slot.size, -slot.freed_at))[:slots]
        for number, old in enumerate(self._buffers):
            new = self._buffers[number] = old.new_zeros(slots, old.shape[1], length, old.shape[3])
            for index, slot in enumerate(kept):
                used = min(len(slot.tokens), length)
                new[index, :, :used] = old[slot.index, :, :used]
        for index, slot in enumerate(kept):
            slot.index = index
            del slot.tokens[length:]
        self._slots = kept + [Slot(index) for index in range(len(kept), slots)]
        self._length = length

    def best_prefix(self, tokens: list[int], key: Hashable = ()) -> tuple[Slot | None, int]:
        """The slot that shares the longest start with `tokens`, and that length. The last token
        is never shared, since its logits are needed."""
        best, most = None, 0
        for slot in self._slots if self._reuse else ():
            if slot.key != key:
                continue
            shared = min(_common(slot.tokens, tokens), len(tokens) - 1)
            if shared > most or (shared == most > 0 and not slot.size):
                best, most = slot, shared
        return best, most

    def take(self, tokens: list[int], size: int, key: Hashable = ()) -> tuple[Slot, Slot | None]:
        """A slot holding the reusable start of `tokens`, once that is copied from the donor."""
        donor, shared = self.best_prefix(tokens, key)
        if donor and not donor.size and 2 * shared >= len(donor.tokens):
            slot, donor = donor, None  # little of what it holds is lost
        else:
            slot = min((s for s in self._slots if not s.size), key=lambda s: s.freed_at)
        slot.tokens, slot.size, slot.key = tokens[:shared], size, key
        return slot, None if donor is slot else donor

    def free(self, slot: Slot) -> None:
        slot.size = 0
        if self._reuse:
            slot.freed_at = next(self._clock)
        else:
            slot.tokens = []

    @torch.inference_mode()
    def wipe(self, slot: Slot) -> None:
        """Frees a slot that may hold a NaN: masking does not keep one from the next occupant."""
        slot.tokens, slot.size, slot.freed_at = [], 0, 0
        for buffer in self._buffers:
            buffer[slot.index].zero_()

    def clear(self) -> None:
        self.on_move()
        self._slots, self._length, self._buffers = [], 0, []

    def drop(self) -> None:
        self._dropped = [(b.shape, b.dtype, b.device) for b in self._buffers] or self._dropped
        self.clear()

    @torch.inference_mode()
    def reserve(self) -> None:
        """Empty buffers of the size that was dropped."""
        if self._dropped and not self._buffers:
            self._buffers = [torch.zeros(s, dtype=t, device=d) for s, t, d in self._dropped]
            slots, _, self._length, _ = self._buffers[0].shape
            self._slots = [Slot(index) for index in range(slots)]

    def held_bytes(self) -> int:
        return sum(buffer.nbytes for buffer in self._buffers)


def _common(a: list[int], b: list[int]) -> int:
    differing = (i for i, (x, y) in enumerate(zip(a, b, strict=False)) if x != y)
    return next(differing, min(len(a), len(b)))
