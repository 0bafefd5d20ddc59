"""The iterator that a function gets for a streamed input."""

from collections.abc import AsyncIterator, Callable, Iterator
from dataclasses import dataclass
from typing import Any

from ...transport.errors import StageError
from ..model.parking import ParkedCall, park
from ..runtime.engine import ALONE, Job
from ..runtime.inlet import Inlet
from .coroutines import AsyncEngine


@dataclass(eq=False, repr=False)
class Reader(Iterator[Any], AsyncIterator[Any]):
    """Yields the chunks of a job's `Inlet`, to `for` and to `async for`.

    A plain function is parked before each chunk, so that other calls get their turns and a wait
    for the producer blocks nobody. An async function simply awaits the chunk."""

    engine: AsyncEngine[Any]
    job: Job[Any]
    inlet: Inlet
    call: ParkedCall | None = None  # True while the function is parked.

    def step(self, advance: Callable[[], None]) -> None:
        """Resume the parked function, or else start `advance` so that it can be parked."""
        self.call = self.call or ParkedCall(advance)
        self.call.resume()
        if self.call:
            self.job.need = None if self.inlet.starved else ALONE

    def close(self) -> None:
        self.job.inputs = {}  # A cycle would keep the inputs' shared memory until it is collected.
        if self.call:
            self.call.cancel()

    def __next__(self) -> Any:
        if self.call is None or ParkedCall.current() is not self.call:
            raise StageError(
                "a streamed input is read with `async for` in an async function, and with `for` "
                "on a plain one's own thread"
            )
        park()
        while self.inlet.starved:
            park()
        return next(iter(self.inlet.take(1)))  # Raises StopIteration at the end of the stream.

    async def __anext__(self) -> Any:
        await self.engine.until(self.job, lambda: not self.inlet.starved)
        if not (chunks := self.inlet.take(1)):
            raise StopAsyncIteration
        await self.engine.sent(self.job)
        return chunks[0]
