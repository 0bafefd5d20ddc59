"""The KV cache's storage: one slot for each request, written in place.

Attention reaches the cache only through a `CacheView`, and callers describe a forward as `Span`s.
The memory layout is therefore private to this file. Callers decide which request gets which slot.
"""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

LENGTH_STEP = 128  # Slots grow by at least this many tokens.


class Span(NamedTuple):
    """The tokens that one request adds in a forward: offsets `start` to `end` of its slot."""

    slot: int
    start: int
    end: int
    donor: int | None = None  # The slot from which to copy the offsets before `start`.


class KVCache:
    """Keys and values for `slots` requests of up to `length` tokens each.

    A layer's buffers are created by its first write, so no model config has to describe them."""

    def __init__(self) -> None:
        self.slots = self.length = 0
        self.on_move: Callable[[], None] = lambda: None  # Runs before the buffers are replaced.
        self._buffers: list[Tensor] = []  # Keys and values alternate: [slot, head, offset, dim].
        self._dropped: list[tuple[torch.Size, torch.dtype, torch.device]] = []

    def views(self, spans: Iterable[Span], device: torch.device) -> list["CacheView"]:
        """Return views that cover `spans` in order. Single tokens in adjacent slots share one."""
        groups: list[list[Span]] = []
        joinable_slot = None
        for span in spans:
            single = span.end - span.start == 1 and span.donor is None
            if not single or span.slot != joinable_slot:
                groups.append([])
            groups[-1].append(span)
            joinable_slot = span.slot + 1 if single else None
        views = []
        for group in groups:
            offsets = torch.tensor([range(span.start, span.end) for span in group], device=device)
            length = max(span.end for span in group)
            views.append(CacheView(self, group[0].slot, offsets, length, donor=group[0].donor))
        return views

    def layer(self, index: int, key: Tensor, value: Tensor) -> list[Tensor]:
        """Return a layer's two buffers. New ones take heads and dim from `key` and `value`."""
        if 2 * index == len(self._buffers):
            for new in (key, value):
                shape = self.slots, new.shape[1], self.length, new.shape[-1]
                self._buffers.append(new.new_zeros(shape))
        return self._buffers[2 * index : 2 * index + 2]

    def write(self, slot: int, layers: Iterable[tuple[Tensor, Tensor]]) -> None:
        """Fill a slot from each layer's keys and values, shaped [1, head, offset, dim]."""
        for index, pair in enumerate(layers):
            for buffer, new in zip(self.layer(index, *pair), pair, strict=True):
                buffer[slot, :, : new.shape[2]] = new[0]

    def read(self, slot: int, length: int) -> tuple[Tensor, Tensor]:
        """Return copies of a slot's keys and values, shaped [layer, 1, head, offset, dim]."""
        own = [buffer[slot, None, :, :length] for buffer in self._buffers]
        return torch.stack(own[::2]), torch.stack(own[1::2])

    def zero(self, slot: int) -> None:
        for buffer in self._buffers:
            buffer[slot].zero_()

    def resize(self, slots: int, length: int, kept: list[tuple[int, int]]) -> None:
        """Replace the buffers. `kept` gives the old slot and token count of each new slot.

        A failure leaves only some layers resized. Each of those already has its `kept` tokens."""
        self.on_move()
        for number, old in enumerate(self._buffers):
            new = old.new_zeros(slots, old.shape[1], length, old.shape[3])
            for slot, (old_slot, used) in enumerate(kept):
                new[slot, :, :used] = old[old_slot, :, :used]
            self._buffers[number] = new
        self.slots, self.length = slots, length

    def drop(self, remember: bool = True) -> None:
        """Free the buffers. With `remember`, `reserve` can allocate the same again."""
        if remember and self._buffers:
            self._dropped = [(b.shape, b.dtype, b.device) for b in self._buffers]
        self.on_move()
        self.slots, self.length, self._buffers = 0, 0, []

    def reserve(self) -> None:
        """Allocate empty buffers of the size that `drop` freed."""
        if self._dropped and not self._buffers:
            self._buffers = [torch.zeros(s, dtype=t, device=d) for s, t, d in self._dropped]
            self.slots, _, self.length, _ = self._buffers[0].shape

    def held_bytes(self) -> int:
        return sum(buffer.nbytes for buffer in self._buffers)

    def head_shapes(self) -> list[tuple[int, int]]:
        """Return the heads and dim of each layer's keys, then of its values, layer by layer."""
        return [(buffer.shape[1], buffer.shape[3]) for buffer in self._buffers]


@dataclass
class CacheView:
    """The adjacent slots that one attention call writes and reads, for the length of one forward.

    A view has either one slot with any number of new tokens, or one new token in each slot."""

    cache: KVCache
    first_slot: int
    offsets: Tensor  # Where the new tokens go: [slots, tokens].
    length: int  # How many offsets attention reads.
    donor: int | None = None
    # For CUDA graphs, whose shapes are fixed: [slots, 1, 1], False for slots to leave unchanged.
    active: Tensor | None = None

    def __post_init__(self) -> None:
        end = self.first_slot + len(self.offsets)
        slots = torch.arange(self.first_slot, end, device=self.offsets.device)
        self._written = slots, slice(None), self.offsets.flatten()
        self._read = slice(self.first_slot, end), slice(None), slice(self.length)
        self._layer = 0
        self._masks: dict[int | None, Tensor] = {}  # By sliding window.

    def update(self, key: Tensor, value: Tensor) -> list[Tensor]:
        """Store the next layer's new [token, head, dim] tensors. Return all its keys and values."""
        buffers = self.cache.layer(self._layer, key, value)
        self._layer += 1
        for buffer, new in zip(buffers, (key, value), strict=True):
            # Copied layer by layer, because an earlier view of this forward may fill the donor.
            if self.donor is not None:
                prefix = self.length - len(new)
                buffer[self.first_slot, :, :prefix] = buffer[self.donor, :, :prefix]
            if self.active is not None:
                new = new.where(self.active, buffer[self._written])
            buffer[self._written] = new
        return [buffer[self._read] for buffer in buffers]

    def mask(self, window: int | None, like: Tensor) -> Tensor | None:
        """Return the additive causal mask, or None if every key is visible."""
        if self.offsets.numel() == 1 and window is None and self.active is None:
            return None
        if window not in self._masks:
            behind = self.offsets[:, None, :, None] - torch.arange(self.length, device=like.device)
            hidden = (behind < 0) | (behind >= (window or self.length))
            self._masks[window] = like.new_zeros(hidden.shape).masked_fill_(hidden, -math.inf)
        return self._masks[window]


def padded_length(tokens: int) -> int:
    """Round a slot's length up, by a step that grows with it, so that resizing is rare."""
    step = max(LENGTH_STEP, 1 << tokens.bit_length() >> 3)
    return math.ceil(tokens / step) * step
