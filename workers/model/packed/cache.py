"""The paged KV cache.

A page holds the keys and values of a few tokens, in all layers that have the same sliding window.
A request's `PageTable` lists its pages. Tables with a common prefix share its pages, and a shared
page is copied before it is written. Storage grows as pages are needed, up to a budget.
"""

import math
from collections.abc import Hashable, Iterable
from dataclasses import dataclass, field

import torch
from torch import Tensor

Window = int | None  # A sliding window in tokens, or None for full attention.
GROWTH = 1.25  # Growing copies a pool, so it takes some spare pages.


@dataclass(eq=False, slots=True)
class Page:
    """A page that is in use. Its index changes when its pool shrinks."""

    index: int
    users: int = 1


FREED = Page(0)  # Stands in a table for a page that has left the sliding window.


@dataclass(eq=False)
class PageTable:
    """One request's pages in each pool, and the tokens whose KV they hold."""

    key: Hashable = None  # Tables share a prefix only if this is equal, and not None.
    keeps_all: bool = False  # No page is freed when it leaves a sliding window.
    tokens: list[int] = field(default_factory=list)
    pages: dict[Window, list[Page]] = field(default_factory=dict)
    # Shared pages that the next forward must copy to this table's own: the source, then the copy.
    copies: dict[Window, tuple[Page, Page]] = field(default_factory=dict)


class Layer:
    """One attention layer's keys and values, each shaped [slot, head, dim]."""

    @torch.inference_mode(False)  # An ordinary tensor can be written in either mode.
    def __init__(self, window: Window, key: Tensor, value: Tensor) -> None:
        self.window = window
        self.buffers = [new.new_empty(0, *new.shape[1:]) for new in (key, value)]
        self.token_bytes = key[0].nbytes + value[0].nbytes
        # The native kernel reads the buffers' addresses here, so its recordings outlive a resize.
        self.addresses = torch.zeros(2, dtype=torch.int64)

    @torch.inference_mode(False)
    def resize(self, slots: int) -> None:
        for at, old in enumerate(self.buffers):
            new = self.buffers[at] = _resized(old, slots)
            self.addresses[at] = new.data_ptr()


class Pool:
    """The pages of the layers that have one window."""

    def __init__(self, page_size: int) -> None:
        self.page_size = page_size
        self.layers: list[Layer] = []
        self.page_bytes = self.capacity = 0
        self.used: dict[int, Page] = {}
        self._free: list[int] = []

    def add(self, layer: Layer) -> None:
        layer.resize(self.capacity * self.page_size)
        self.layers.append(layer)
        self.page_bytes += layer.token_bytes * self.page_size

    def take(self) -> Page:
        index = self._free.pop()
        page = self.used[index] = Page(index)
        return page

    def release(self, pages: Iterable[Page]) -> None:
        for page in pages:
            if page is not FREED:
                page.users -= 1
                if not page.users:
                    self._free.append(self.used.pop(page.index).index)

    def slots(self, page: Page, count: int) -> slice:
        """Return the slots of a page's first `count` tokens."""
        return slice(page.index * self.page_size, page.index * self.page_size + count)

    def resize(self, capacity: int) -> None:
        """Change the number of pages. A failure leaves the pool valid, at the smaller size."""
        holes = (index for index in self._free if index < capacity)
        for page in [page for page in self.used.values() if page.index >= capacity]:
            source = self.slots(self.used.pop(page.index), self.page_size)
            page.index = next(holes)
            self.used[page.index] = page
            for buffer in (buffer for layer in self.layers for buffer in layer.buffers):
                buffer[self.slots(page, self.page_size)] = buffer[source]
        self._set_capacity(min(capacity, self.capacity))
        for layer in self.layers:
            layer.resize(capacity * self.page_size)
        self._set_capacity(capacity)

    def _set_capacity(self, capacity: int) -> None:
        self.capacity = capacity
        self._free = [index for index in reversed(range(capacity)) if index not in self.used]


class KVCache:
    """All layers' pages. The first forward adds the layers, so no config has to describe them.

    With `fused`, attention uses FlashAttention's paged kernel, which needs large pages."""

    def __init__(self, fused: bool = False) -> None:
        self.fused = fused
        self.page_size = 256 if fused else 8
        self.budget = math.inf  # In bytes.
        self.layers: list[Layer] = []  # In the order in which a forward calls them.
        self.pools: dict[Window, Pool] = {}
        self.moves = 0  # Counts the times that buffers were replaced.
        self._dropped: dict[Window, int] = {}

    def add_layer(self, window: Window, key: Tensor, value: Tensor) -> None:
        """Add a layer whose heads and dim are those of these [token, head, dim] tensors."""
        self.layers.append(layer := Layer(window, key, value))
        self.pools.setdefault(window, Pool(self.page_size)).add(layer)

    # A table's life.

    def can_lend(self, donor: PageTable, count: int, keeps_all: bool) -> bool:
        """Return whether `donor` still has the pages with which to go on from `count` tokens."""
        return all(
            pages[0 if keeps_all else self._first_page(window, count)] is not FREED
            for window, pages in donor.pages.items()
            if window and self._first_page(window, count) < len(pages)
        )

    def borrow(self, table: PageTable, donor: PageTable, count: int) -> None:
        """Replace the table's content with the first `count` tokens of the donor's."""
        self.release(table)
        table.tokens = donor.tokens[:count]
        for window, pages in donor.pages.items():
            first = 0 if table.keeps_all else self._first_page(window, count)
            table.pages[window] = [FREED] * first + pages[first : self._pages(count)]
            for page in table.pages[window][first:]:
                page.users += 1

    def has_room(self, table: PageTable, end: int) -> bool:
        """Return whether the budget has the pages for the table to reach `end` tokens."""
        counts = self._counts_with(table, len(table.tokens), end)
        return self._bytes(counts) <= self.budget

    def extend(self, table: PageTable, start: int, end: int) -> None:
        """Give the table pages of its own for the tokens from `start` to `end`."""
        counts = self._counts_with(table, start, end)
        if any(count > self.pools[window].capacity for window, count in counts.items()):
            self._grow(counts)
        for window, pool in self.pools.items():
            pages = table.pages.setdefault(window, [])
            if self._must_copy(pages, start):
                table.copies[window] = pages[-1], pool.take()
                pages[-1] = table.copies[window][1]
            pages += [pool.take() for _ in range(self._pages(end) - len(pages))]

    def settle(self, table: PageTable) -> None:
        """After a forward, free the pages that it copied, and those behind a sliding window."""
        self._release_copied(table)
        for window, pages in () if table.keeps_all else table.pages.items():
            # One token more than the next step needs, so that the same prompt can come again.
            last = self._first_page(window, len(table.tokens) - 1) - 1
            while last >= 0 and pages[last] is not FREED:
                self.pools[window].release([pages[last]])
                pages[last], last = FREED, last - 1

    def release(self, table: PageTable, keep: int = 0) -> None:
        """Free the table's pages, except those of its first `keep` tokens."""
        self._release_copied(table)
        del table.tokens[keep:]
        for window, pages in table.pages.items():
            self.pools[window].release(pages[self._pages(keep) :])
            del pages[self._pages(keep) :]

    # Copying whole tables in and out.

    def write(self, table: PageTable, layers: Iterable[tuple[Tensor, Tensor]]) -> None:
        """Fill a table's pages from each layer's keys and values, shaped [1, head, token, dim]."""
        slots = self._slots(table)
        for layer, pair in zip(self.layers, layers, strict=True):
            for buffer, new in zip(layer.buffers, pair, strict=True):
                buffer[slots[layer.window]] = new[0].transpose(0, 1).to(buffer)

    def read(self, table: PageTable) -> tuple[Tensor, Tensor]:
        """Return copies of a table's keys and values, shaped [layer, 1, head, token, dim]."""
        slots = self._slots(table)
        own = [b[slots[x.window]].transpose(0, 1)[None] for x in self.layers for b in x.buffers]
        return torch.stack(own[::2]), torch.stack(own[1::2])

    # Memory.

    def bytes_for(self, tokens: int, step: float = math.inf) -> int:
        """Return the most that a table takes on its way to `tokens`, reading `step` at a time."""
        return sum(
            pool.page_bytes * self._pages(min(tokens, (window or tokens) + step + self.page_size))
            for window, pool in self.pools.items()
        )

    def held_bytes(self) -> int:
        return self._bytes({window: pool.capacity for window, pool in self.pools.items()})

    def drop(self) -> None:
        """Free the storage, which no table may use. `reserve` can allocate the same again."""
        if self.held_bytes():
            self._dropped = {window: pool.capacity for window, pool in self.pools.items()}
        self.free_storage()

    def free_storage(self) -> None:
        self.resize(dict.fromkeys(self.pools, 0))

    def reserve(self) -> None:
        if not self.held_bytes():
            self.resize(self._dropped)

    def resize(self, capacities: dict[Window, int]) -> None:
        """Give the pools these numbers of pages. Those that shrink go first."""
        self.moves += 1
        for window in sorted(capacities, key=lambda w: capacities[w] - self.pools[w].capacity):
            if capacities[window] != self.pools[window].capacity:
                self.pools[window].resize(capacities[window])

    def _grow(self, counts: dict[Window, int]) -> None:
        """Make room for `counts` pages. If the budget is short, the pools share what is spare."""
        if (needed := self._bytes(counts)) > self.budget:
            raise MemoryError(f"the KV cache needs {needed} bytes, which is over kv_cache_memory")
        wanted = {
            window: pool.capacity
            if counts[window] <= pool.capacity
            else max(counts[window], math.ceil(GROWTH * pool.capacity))
            for window, pool in self.pools.items()
        }
        share = min(1, (self.budget - needed) / max(1, self._bytes(wanted) - needed))
        self.resize({w: count + int(share * (wanted[w] - count)) for w, count in counts.items()})

    def _counts_with(self, table: PageTable, start: int, end: int) -> dict[Window, int]:
        """Return how many pages each pool would have in use after `extend`."""
        counts = {}
        for window, pool in self.pools.items():
            pages = table.pages.get(window, [])
            new = self._pages(end) - len(pages) + self._must_copy(pages, start)
            counts[window] = len(pool.used) + new
        return counts

    def _must_copy(self, pages: list[Page], start: int) -> bool:
        return start < len(pages) * self.page_size and pages[-1].users > 1

    def _release_copied(self, table: PageTable) -> None:
        while table.copies:
            window, (source, _) = table.copies.popitem()
            self.pools[window].release([source])

    def _slots(self, table: PageTable) -> dict[Window, Tensor]:
        offsets = torch.arange(len(table.tokens))
        indices = {w: torch.tensor([page.index for page in own]) for w, own in table.pages.items()}
        size = self.page_size
        return {w: own[offsets // size] * size + offsets % size for w, own in indices.items()}

    def _bytes(self, counts: dict[Window, int]) -> int:
        return sum(self.pools[window].page_bytes * count for window, count in counts.items())

    def _pages(self, tokens: float) -> int:
        return math.ceil(tokens / self.page_size)

    def _first_page(self, window: Window, position: int) -> int:
        """Return the first page that the token at `position` attends to."""
        return max(0, position - window + 1) // self.page_size if window else 0


def _resized(buffer: Tensor, slots: int) -> Tensor:
    new = buffer.new_empty(slots, *buffer.shape[1:])
    new[: len(buffer)] = buffer[:slots]
    return new
