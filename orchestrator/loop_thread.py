"""Calls into an event loop that runs on another thread, for the blocking API."""

from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from contextlib import AbstractAsyncContextManager, contextmanager
from functools import partial
from typing import Any, TypeVar

from anyio.from_thread import BlockingPortal

from ..transport.errors import Aborted

T = TypeVar("T")
END: Any = object()


class LoopThread:
    """The portal to a `SyncOrchestrator`'s loop, from its start until it has `closed`."""

    def __init__(self) -> None:
        self.portal: BlockingPortal | None = None
        self.closed = False

    def call(self, function: Callable[[], Awaitable[T]]) -> T:
        """Await a coroutine function on the loop, and return its result."""
        future = self._running_portal().start_task_soon(function)
        try:
            return future.result()
        finally:
            future.cancel()  # Ctrl-C must not leave the request running

    def run(self, function: Callable[..., T], *args: Any, **kwargs: Any) -> T:
        """Call a plain function on the loop. A future that it returns is not awaited."""

        async def run() -> T:
            return function(*args, **kwargs)

        return self.call(run)

    @contextmanager
    def entering(self, block: AbstractAsyncContextManager[T]) -> Iterator[T]:
        entered = self.call(block.__aenter__)
        try:
            yield entered
        finally:
            if not self.closed:
                self.call(partial(block.__aexit__, None, None, None))

    @contextmanager
    def iterating(
        self, block: AbstractAsyncContextManager[AsyncIterator[T]]
    ) -> Iterator[Iterator[T]]:
        with self.entering(block) as items:
            yield self.items_of(items)

    def items_of(self, items: AsyncIterator[T]) -> Iterator[T]:
        async def take() -> T:
            return await anext(items, END)

        return iter(partial(self.call, take), END)

    def _running_portal(self) -> BlockingPortal:
        if self.closed:
            raise Aborted("the orchestrator was closed")
        if self.portal is None:
            raise RuntimeError("the orchestrator has not started: enter it with `with`")
        return self.portal
