"""The base class of engines whose jobs may be coroutines."""

import asyncio
import inspect
import time
from collections.abc import Callable, Coroutine
from typing import Any

import uvloop

from ..runtime.engine import Engine, Job, State


class AsyncEngine(Engine[State]):
    """Runs coroutines on the worker's own thread, whenever the worker has no step to take."""

    def __init__(self) -> None:
        self.loop = uvloop.new_event_loop()
        asyncio.set_event_loop(self.loop)
        # Most functions never make a task. `all_tasks` takes time for each task in the process,
        # which an inline stage shares with its caller, so it is not asked until there is one.
        self.loop.set_task_factory(self._first_task)
        self._has_had_tasks = False
        self._woken = asyncio.Event()  # Makes `wait` return to the worker's loop.
        self._tasks: dict[int, asyncio.Task[None]] = {}  # By job id.
        self._wakeups: dict[int, asyncio.Event] = {}  # By job id, for `until`.
        self._finished: dict[int, Job[State]] = {}  # The jobs that `wait` has yet to return.

    def _first_task(self, loop: Any, work: Any, **options: Any) -> asyncio.Task[Any]:
        self._has_had_tasks = True
        self.loop.set_task_factory(None)
        return self.loop.create_task(work, **options)

    def spawn(self, job: Job[State], work: Coroutine[Any, Any, None]) -> None:
        """Run `work`, which sets the job's output or raises. Closing the job cancels it."""

        def on_done(task: asyncio.Task[None]) -> None:
            error = asyncio.CancelledError() if task.cancelled() else task.exception()
            if self._tasks.get(job.id) is task:
                job.error, self._finished[job.id] = job.error or error, job
            self._woken.set()

        self._tasks[job.id], job.need = self.loop.create_task(work), None
        self._tasks[job.id].add_done_callback(on_done)

    async def sent(self, job: Job[State]) -> None:
        """Let the worker send the job's events and see an abort. Wait while its reader lags."""
        job.step_began = time.perf_counter()
        self._woken.set()
        await asyncio.sleep(0)
        await self.until(job, lambda: not job.paused)

    async def until(self, job: Job[State], condition: Callable[[], bool]) -> None:
        """Wait for a condition that a message changes: the reader's credit, or a streamed input."""
        while not condition():
            if job.id not in self._tasks:  # The job is closed, but ignored its cancellation.
                raise asyncio.CancelledError
            await self._wakeups.setdefault(job.id, asyncio.Event()).wait()

    def unpause(self, job: Job[State]) -> None:
        if wakeup := self._wakeups.pop(job.id, None):
            wakeup.set()

    on_input = unpause

    def has_own_work(self) -> bool:
        return self._has_had_tasks

    def wait(self, fd: int) -> list[Job[State]]:
        if not self._tasks and not asyncio.all_tasks(self.loop):
            return super().wait(fd)
        self.loop.add_reader(fd, self._woken.set)
        self.loop.run_until_complete(self._woken.wait())
        self.loop.remove_reader(fd)
        self._woken.clear()
        finished, self._finished = self._finished, {}
        return list(finished.values())

    def close(self, job: Job[State]) -> None:
        if job.id in self._tasks:
            self._finished.pop(job.id, None)
            self._wakeups.pop(job.id, None)
            self._tasks.pop(job.id).cancel()

    def shut_down(self) -> None:
        if tasks := asyncio.all_tasks(self.loop):
            for task in tasks:
                task.cancel()
            self.loop.run_until_complete(asyncio.wait(tasks))
        self.loop.close()

    def blocking(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """Wrap a plain or async function as one that returns its result."""

        def call(*args: Any, **kwargs: Any) -> Any:
            value = function(*args, **kwargs)
            return self.loop.run_until_complete(value) if inspect.isawaitable(value) else value

        return call
