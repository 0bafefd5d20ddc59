"""Whole-request dynamic batching, as general model servers do it, with no process or socket."""

import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, NamedTuple, Self

WINDOW_S = 0.005


class Job(NamedTuple):
    """One request for a picture."""

    steps: int
    seed: int


class DynamicBatcher:
    """Batches whole requests on a thread. Only those with the same number of steps share a call.

    By default, the batcher takes the oldest `size` requests, and makes a call for each step count
    among them. With `by_steps`, it takes the oldest request, and up to `size` with that step count
    from the whole queue.
    """

    def __init__(self, call: Callable[[list[Job]], list[Any]], size: int, by_steps: bool) -> None:
        self._call = call
        self._size = size
        self._by_steps = by_steps
        self._queue: dict[Future[Any], Job] = {}
        self._changed = threading.Condition()
        self._closed = False
        self._thread = threading.Thread(target=self._serve)

    def __enter__(self) -> Self:
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        with self._changed:
            self._closed = True
            self._changed.notify()
        self._thread.join()

    def __call__(self, job: Job) -> Any:
        future: Future[Any] = Future()
        with self._changed:
            self._queue[future] = job
            self._changed.notify()
        return future.result()

    def _serve(self) -> None:
        while taken := self._take():
            for steps in sorted({job.steps for job in taken.values()}):  # short ones first
                group = {future: job for future, job in taken.items() if job.steps == steps}
                try:
                    for future, image in zip(group, self._call([*group.values()]), strict=True):
                        future.set_result(image)
                except Exception as error:
                    for future in group:
                        future.set_exception(error)

    def _take(self) -> dict[Future[Any], Job]:
        with self._changed:
            self._changed.wait_for(lambda: self._queue or self._closed)
            self._changed.wait_for(lambda: len(self._queue) >= self._size, WINDOW_S)
            jobs = list(self._queue.items())
            jobs = [
                each for each in jobs if not self._by_steps or each[1].steps == jobs[0][1].steps
            ]
            return {future: self._queue.pop(future) for future, _ in jobs[: self._size]}
