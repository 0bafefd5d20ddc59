"""Hands what callbacks produce to one task that iterates."""

import asyncio
from collections import deque
from collections.abc import Callable
from typing import Generic, Self, TypeVar

T = TypeVar("T")


class Mailbox(Generic[T]):
    """A cancelled receive loses nothing. After `close`, what is left still comes, then the end."""

    def __init__(self) -> None:
        self._items: deque[tuple[T, Callable[[], None] | None]] = deque()
        self._changed = asyncio.Event()
        self._closed = False
        self._error: BaseException | None = None

    def put(self, item: T, on_take: Callable[[], None] | None = None) -> None:
        """`on_take` is how a producer learns that there is room for more."""
        self._items.append((item, on_take))
        self._changed.set()

    def close(self, error: BaseException | None = None) -> None:
        self._closed, self._error = True, error
        self._changed.set()

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> T:
        while not self._items:
            if self._closed:
                error, self._error = self._error, None
                raise error or StopAsyncIteration
            self._changed.clear()
            await self._changed.wait()
        return self.take()

    def peek(self) -> T | None:
        return self._items[0][0] if self._items else None

    def take(self) -> T:
        item, on_take = self._items.popleft()
        if on_take:
            on_take()
        return item
