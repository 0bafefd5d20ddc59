"""What a function gets for a streamed input: an iterator, for `for` and for `async for`."""

from collections.abc import Callable
from typing import Any, Self

from greenlet import getcurrent, greenlet

from ...transport.errors import StageError
from ..runtime.engine import ALONE, Job
from ..runtime.inlet import Inlet
from .coroutines import AsyncEngine


class Reader:
    def __init__(self, engine: AsyncEngine[Any], job: Job[Any], inlet: Inlet) -> None:
        self._engine = engine
        self._job = job
        self._inlet = inlet
        self._call: greenlet | None = None

    @property
    def parked(self) -> bool:
        return bool(self._call)

    def step(self, advance: Callable[[], None]) -> None:
        """A plain function runs in a greenlet that parks before each piece, so that other calls
        get their turns and a wait for the producer blocks nobody."""
        self._call = self._call or greenlet(advance)
        self._call.switch()
        if self.parked:
            self._job.need = None if self._inlet.starved else ALONE

    def close(self) -> None:
        self._job.inputs = {}  # a cycle would keep their shared memory until it is collected
        if self._call:
            self._call.throw()

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Any:
        call = getcurrent()
        if call is not self._call or call.parent is None:
            raise StageError(
                "a streamed input is read with `async for` in an async function, and with `for` "
                "on a plain one's own thread"
            )
        call.parent.switch()
        while self._inlet.starved:
            call.parent.switch()
        for piece in self._inlet.take(1):
            return piece
        raise StopIteration

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Any:
        await self._engine.until(self._job, lambda: not self._inlet.starved)
        for piece in self._inlet.take(1):
            await self._engine.sent(self._job)
            return piece
        raise StopAsyncIteration
