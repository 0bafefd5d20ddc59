"""Decodes and processes media on a thread, so that a long video does not hold up decodes."""

from collections.abc import Callable
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait

from ...runtime.scheduler import Need
from ..sequence import Sequence

# The loop wakes for nothing else while jobs can step, so a job asks in a step of its own.
PREPARING = Need("preparing", 0, minor=True, yields=True)
_PATIENCE_S = 0.02, 0.001  # How long such a step waits: alone, and beside decodes.


class Preparation:
    """The prompts that are being made, by their jobs' ids. One thread uses the processor."""

    def __init__(self) -> None:
        self._thread = ThreadPoolExecutor(1, "omnistage-media")
        self._futures: dict[int, Future[Sequence]] = {}

    def __contains__(self, id: int) -> bool:
        return id in self._futures

    def make(self, make: Callable[[], Sequence]) -> Sequence:
        """Make a prompt, and wait for it."""
        return self._thread.submit(make).result()

    def start(self, id: int, make: Callable[[], Sequence]) -> None:
        self._futures[id] = self._thread.submit(make)

    def wait(self, ids: list[int], hurry: bool) -> None:
        """Wait a moment for one of these prompts."""
        wait([self._futures[id] for id in ids], _PATIENCE_S[hurry], FIRST_COMPLETED)

    def take(self, id: int) -> Sequence | None:
        """Return a prompt if it is done, or raise what making it raised."""
        return self._futures.pop(id).result() if self._futures[id].done() else None

    def cancel(self, id: int) -> None:
        if future := self._futures.pop(id, None):
            future.cancel()

    def shut_down(self) -> None:
        self._thread.shutdown(wait=False, cancel_futures=True)
