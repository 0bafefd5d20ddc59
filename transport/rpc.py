"""Matches answers to the calls that wait for them."""

import asyncio
from collections.abc import Callable
from typing import Any

import anyio


class Calls:
    """An answer that comes after its deadline finds no waiter, and is dropped."""

    def __init__(self) -> None:
        self._waiters: dict[int, asyncio.Future[Any]] = {}

    async def wait(self, id: int, timeout: float) -> Any:
        """The value given to `answer` or the error given to `fail`; TimeoutError if neither."""
        waiter = self._waiters[id] = asyncio.get_running_loop().create_future()
        try:
            with anyio.fail_after(timeout):
                return await waiter
        finally:
            self._waiters.pop(id, None)

    def answer(self, id: int, value: Any) -> None:
        if (waiter := self._waiters.pop(id, None)) and not waiter.done():
            waiter.set_result(value)

    def fail(self, id: int, error: Exception) -> None:
        if (waiter := self._waiters.pop(id, None)) and not waiter.done():
            waiter.set_exception(error)

    def fail_all(self, error: Callable[[], Exception]) -> None:
        for id in list(self._waiters):
            self.fail(id, error())
