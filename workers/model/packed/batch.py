"""Describes one packed forward: whose tokens lie in its row, and where their KV is stored."""

import math
from collections.abc import Callable
from functools import cached_property
from itertools import accumulate, groupby, pairwise, takewhile
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from .cache import KVCache, Layer, PageTable, Window


class Span(NamedTuple):
    """The tokens that one request adds in a forward: offsets `start` to `end` of its table."""

    table: PageTable
    start: int
    end: int
    decodes: bool = False  # It is one token, and needs nothing that the same forward writes.


class Batch:
    """The spans of one forward, of which those that decode come first.

    `lengths` and `pages` have a row for each span. Everything that attention reads of a decoding
    span derives from those two tensors, so a graph can be replayed after they are overwritten."""

    inspect: Callable[[dict[str, Any]], None] | None = None  # Sees each attention call's arguments.

    def __init__(
        self, cache: KVCache, spans: list[Span], lengths: Tensor, pages: dict[Window, Tensor]
    ) -> None:
        self.cache, self.spans, self.lengths, self.pages = cache, spans, lengths, pages
        self.device = lengths.device
        self.decodes = sum(1 for _ in takewhile(lambda span: span.decodes, spans))
        self.bounds = [*accumulate((span.end - span.start for span in spans), initial=0)]
        self._layer = 0
        self._derived: dict[Any, Any] = {}

    @classmethod
    def of(cls, cache: KVCache, spans: list[Span], device: torch.device) -> Self:
        """Describe spans whose tables have their pages."""
        lengths = torch.tensor([span.end for span in spans], dtype=torch.int32, device=device)
        pages = {window: page_indices(spans, window).to(device) for window in cache.pools}
        return cls(cache, spans, lengths, pages)

    def next_layer(self, window: Window, key: Tensor, value: Tensor) -> Layer:
        """Return the storage of the attention call that is under way."""
        cache = self.cache
        if self._layer == len(cache.layers):
            cache.add_layer(window, key, value)
        if window not in self.pages:
            for span in self.spans:
                cache.extend(span.table, span.end, span.end)
            self.pages[window] = page_indices(self.spans, window).to(self.device)
        self._layer += 1
        return cache.layers[self._layer - 1]

    def store(self, layer: Layer, key: Tensor, value: Tensor, first: int) -> None:
        """Write the keys and values of the row's tokens from `first` on, and copy shared pages."""
        window, pool = layer.window, self.cache.pools[layer.window]
        slots = self._once(("new", window), lambda: self._slots(window, *self._tokens))
        for buffer, new in zip(layer.buffers, (key, value), strict=True):
            buffer[slots[first:]] = new[first:]
            # In order and after the write, because this forward may have filled the source.
            for span in self.spans[self.decodes :]:
                if pages := span.table.copies.get(window):
                    source, target = (pool.slots(p, span.start % pool.page_size) for p in pages)
                    buffer[target] = buffer[source]

    @cached_property
    def groups(self) -> list[slice]:
        """The spans that share an attention call: decodes of similar lengths, or one prefill."""
        runs = groupby(self.spans[: self.decodes], lambda span: length_class(span.end))
        ends = [*accumulate((len([*run]) for _, run in runs), initial=0)]
        return [slice(*pair) for pair in pairwise([*ends, *range(ends[-1] + 1, len(self.bounds))])]

    def visible(self, window: Window, group: slice, like: Tensor) -> tuple[Tensor, Tensor]:
        """Return the slots that a group reads, [span, key], and their additive mask.

        Padding repeats a span's own last slot. A mask would not hide a NaN in any other."""

        def compute() -> tuple[Tensor, Tensor]:
            spans, ends = self.spans[group], self.lengths[group, None]
            tokens, longest = spans[0].end - spans[0].start, max(span.end for span in spans)
            count = min(longest, (window or longest) + tokens - 1)
            keys = (ends - count).clamp(min=0) + torch.arange(count, device=self.device)
            queries = ends - tokens + torch.arange(tokens, device=self.device)
            behind = queries[:, None, :, None] - keys[:, None, None, :]
            hidden = (behind < 0) | (behind >= (window or longest))
            rows = torch.arange(group.start, group.stop, device=self.device)[:, None]
            slots = self._slots(window, rows, keys.minimum(ends - 1))
            return slots, like.new_zeros(hidden.shape).masked_fill_(hidden, -math.inf)

        found: tuple[Tensor, Tensor] = self._once((window, group.start), compute)
        return found

    @cached_property
    def cumulative_lengths(self) -> tuple[Tensor, Tensor]:
        """Where each span's queries and keys begin and end, in FlashAttention's form."""
        rows = torch.arange(len(self.bounds), dtype=torch.int32, device=self.device)
        queries = rows if self._only_decodes else rows.new_tensor(self.bounds)
        return queries, torch.nn.functional.pad(self.lengths.cumsum(0, dtype=torch.int32), (1, 0))

    @property
    def _only_decodes(self) -> bool:
        return self.decodes == len(self.spans)

    @cached_property
    def _tokens(self) -> tuple[Tensor, Tensor]:
        """Each token's span, and its offset in that span's table."""
        if self._only_decodes:
            return torch.arange(self.decodes, device=self.device), self.lengths - 1
        pairs = [(at, t) for at, span in enumerate(self.spans) for t in range(span.start, span.end)]
        rows, offsets = torch.tensor(pairs, device=self.device).T
        return rows, offsets

    def _slots(self, window: Window, rows: Tensor, offsets: Tensor) -> Tensor:
        size = self.cache.page_size
        return self.pages[window][rows, offsets // size].long() * size + offsets % size

    def _once(self, key: Any, compute: Callable[[], Any]) -> Any:
        if key not in self._derived:
            self._derived[key] = compute()
        return self._derived[key]


def length_class(tokens: int) -> int:
    """Return a number that is equal for lengths which cost little to pad to one another."""
    return max(tokens, 128).bit_length()


def page_indices(spans: list[Span], window: Window) -> Tensor:
    """Return the spans' pages in one pool, [span, page], on the CPU."""
    tables = [span.table.pages[window] for span in spans]
    indices = np.zeros((len(spans), max(map(len, tables))), np.int32)
    for row, pages in zip(indices, tables, strict=True):
        row[: len(pages)] = [page.index for page in pages]
    return torch.from_numpy(indices)
