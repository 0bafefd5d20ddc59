"""A queue from callbacks to one task that iterates over it."""

import asyncio
from collections import deque
from collections.abc import Callable
from typing import Generic, Self, TypeVar

T = TypeVar("T")


class Mailbox(Generic[T]):
    """An async iterator over the items put into it. A cancelled `anext` loses no item, and after
    `close` the remaining items still come."""

    def __init__(self) -> None:
        self._items: deque[tuple[T, Callable[[], None] | None]] = deque()
        self._readers: list[asyncio.Future[None]] = []  # Cheaper for each token than an Event.
        self._closed = False
        self._error: BaseException | None = None

    def put(self, item: T, on_take: Callable[[], None] | None = None) -> None:
        """Add an item. `on_take` is called when the reader takes it, which makes room for more."""
        self._items.append((item, on_take))
        if self._readers:
            self._wake_readers()

    def close(self, error: BaseException | None = None) -> None:
        self._closed, self._error = True, error
        self._wake_readers()

    def _wake_readers(self) -> None:
        for reader in self._readers:
            if not reader.done():
                reader.set_result(None)

    def finish(self, last: T | BaseException) -> None:
        """Close the mailbox with a last item, or with an error for the reader to raise."""
        if not isinstance(last, BaseException):
            self.put(last)
        self.close(last if isinstance(last, BaseException) else None)

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> T:
        while not self._items:
            if self._closed:
                error, self._error = self._error, None
                raise error or StopAsyncIteration
            reader: asyncio.Future[None] = asyncio.Future()
            self._readers.append(reader)
            try:
                await reader
            finally:
                self._readers.remove(reader)
        return self.take()

    def peek(self) -> T | None:
        return self._items[0][0] if self._items else None

    def take(self) -> T:
        item, on_take = self._items.popleft()
        if on_take:
            on_take()
        return item
