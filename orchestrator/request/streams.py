"""One request's streaming edge: cuts what a stage emits into pieces for a later one, and lets the
producer go on as they are used."""

from collections import deque
from collections.abc import Callable, Iterable
from typing import Any

from ...stages.options.edges import Edge
from ...transport.values.copying import size_of
from .sentences import Sentences

OnRead = Callable[[], None]
MAX_BUFFERED_BYTES = 64 * 2**20
_LEAST_BYTES = 1024  # so the buffer holds at most 65,536 events


class Pieces:
    """What a stage has yet to be given."""

    def __init__(self, pieces: Iterable[Any] = (), ended: bool = True) -> None:
        self.waiting = deque(pieces)
        self.ended = ended

    def used(self, count: int) -> None:
        """The stage is through with the first `count`."""


class Stream(Pieces):
    """Until its reader has a place and takes a piece, a stream buffers without slowing the
    producer. Otherwise two requests could each hold a place that the other's stream waits for.
    `on_buffer` is told by how many bytes the buffer grew or shrank."""

    def __init__(self, edge: Edge, on_buffer: Callable[[int], None]) -> None:
        super().__init__(ended=False)
        self._edge = edge
        self._sentences = Sentences() if edge.stream == "sentence" else None
        self._group: list[Any] = []
        self._made = self._used = 0
        self._reads: deque[tuple[int, OnRead]] = deque()  # each is due once so many are used
        self.live = False  # the producer has emitted something
        self.started = bool(edge.each)  # items hold no place while they wait for the producer
        self._on_buffer = on_buffer
        self._buffered = 0

    @property
    def overflows(self) -> bool:
        return self._buffered >= MAX_BUFFERED_BYTES

    def takes(self, value: Any) -> bool:
        return self._edge.stream == "chunk" or isinstance(value, str)

    def add(self, value: Any, on_read: OnRead | None) -> None:
        self.live = True
        self._collect(self._sentences.add(value) if self._sentences else [value])
        if on_read and not (self.started or self.overflows):
            size = max(size_of(value), _LEAST_BYTES)
            self._buffered += size
            self._on_buffer(size)
            on_read()
        elif on_read:  # text that ends no piece must not wait for one, or the window could fill
            self._reads.append((self._made, on_read))
            self._pay(self._used)

    def end(self) -> None:
        if self._sentences:
            self._collect(self._sentences.finish())
        self._close_group()
        self.ended = True

    def _collect(self, values: list[Any]) -> None:
        for value in values:
            self._group.append(value)
            if len(self._group) == (self._edge.size or 1):
                self._close_group()

    def _close_group(self) -> None:
        group, self._group = self._group, []
        if not group:
            return
        if self._edge.stream == "chunk":
            self.waiting.append(group if self._edge.size else group[0])
        else:
            self.waiting.append((" " if self._sentences else "").join(group))
        self._made += 1

    def used(self, count: int) -> None:
        self.started = True
        if buffered := self._buffered:
            self._buffered = 0
            self._on_buffer(-buffered)
        self._used = max(self._used, count)
        self._pay(self._used)

    def on_reader_lost(self) -> None:
        """The reader's process has died, so the reader must wait for a place again."""
        self.started = False
        self._pay(self._made)

    def _pay(self, count: int) -> None:
        while self._reads and self._reads[0][0] <= count:
            self._reads.popleft()[1]()

    def close(self) -> None:
        """Its reader has gone, and must not hold the producer back."""
        self.waiting.clear()
        self.used(self._made)
