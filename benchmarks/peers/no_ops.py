"""The no-op stage, and the clients that time it. A stage's process imports only this file."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from contextlib import AbstractAsyncContextManager
from typing import Any

Ask = Callable[[int], Awaitable[Any]]


def echo(value: Any) -> Any:
    return value


async def exchange(
    client: Callable[[], AbstractAsyncContextManager[Ask]], count: int, at_once: int
) -> tuple[bool, float]:
    """Return whether every number came back, and the seconds for each.

    Each of the `at_once` clients sends its next request when its last one ends.
    """
    numbers, right = iter(range(count)), 0

    async def run() -> None:
        nonlocal right
        async with client() as ask:
            for number in numbers:
                if await ask(number) == number:
                    right += 1

    began = time.perf_counter()
    await asyncio.gather(*(run() for _ in range(at_once)))
    return right == count, (time.perf_counter() - began) / count
