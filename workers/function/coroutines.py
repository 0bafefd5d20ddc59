"""An engine whose jobs may be coroutines. They run on the worker's thread, whenever it has no
step to take."""

import asyncio
import inspect
import time
from collections.abc import Callable, Coroutine
from typing import Any

import uvloop

from ..runtime.engine import Engine, Job, State


class AsyncEngine(Engine[State]):
    def __init__(self) -> None:
        self.loop = uvloop.new_event_loop()
        asyncio.set_event_loop(self.loop)
        self.loop.set_task_factory(self._first_task)
        self._has_had_tasks = False  # far quicker to ask than `all_tasks`
        self._woken = asyncio.Event()
        self._tasks: dict[int, tuple[asyncio.Task[None], asyncio.Event]] = {}  # and their alarms
        self._moved: dict[int, Job[State]] = {}

    def _first_task(self, loop: Any, work: Any, **how: Any) -> "asyncio.Task[Any]":
        self._has_had_tasks = True
        self.loop.set_task_factory(None)
        return self.loop.create_task(work, **how)

    def spawn(self, job: Job[State], work: Coroutine[Any, Any, None]) -> None:
        """`work` sets the job's output, or raises. Closing the job cancels it."""

        def on_end(task: asyncio.Task[None]) -> None:
            error = asyncio.CancelledError() if task.cancelled() else task.exception()
            if job.id in self._tasks and self._tasks[job.id][0] is task:
                job.error, self._moved[job.id] = job.error or error, job
            self._woken.set()

        task = self.loop.create_task(work)
        task.add_done_callback(on_end)
        self._tasks[job.id], job.need = (task, asyncio.Event()), None

    async def sent(self, job: Job[State]) -> None:
        """Lets out what the job has emitted, and an abort in. Waits while its reader is behind."""
        job.step_began = time.perf_counter()
        self._woken.set()
        await asyncio.sleep(0)
        await self.until(job, lambda: not job.paused)

    async def until(self, job: Job[State], condition: Callable[[], bool]) -> None:
        """For what a message changes: the reader's credit, or the streamed input."""
        while not condition():
            if job.id not in self._tasks:  # it has shrugged off its cancellation
                raise asyncio.CancelledError
            alarm = self._tasks[job.id][1]
            alarm.clear()
            await alarm.wait()

    def unpause(self, job: Job[State]) -> None:
        if job.id in self._tasks:
            self._tasks[job.id][1].set()

    on_input = unpause

    def has_own_work(self) -> bool:
        return self._has_had_tasks or type(self).wait is not AsyncEngine.wait

    def wait(self, fd: int) -> list[Job[State]]:
        if not self._tasks and not asyncio.all_tasks(self.loop):
            return super().wait(fd)
        self.loop.add_reader(fd, self._woken.set)
        self.loop.run_until_complete(self._woken.wait())
        self.loop.remove_reader(fd)
        self._woken.clear()
        moved, self._moved = self._moved, {}
        return list(moved.values())

    def close(self, job: Job[State]) -> None:
        if job.id in self._tasks:
            self._moved.pop(job.id, None)
            self._tasks.pop(job.id)[0].cancel()

    def shut_down(self) -> None:
        if tasks := asyncio.all_tasks(self.loop):
            for task in tasks:
                task.cancel()
            self.loop.run_until_complete(asyncio.wait(tasks))
        self.loop.close()

    def blocking(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """The function, plain or async, as one that returns its result."""

        def call(*args: Any, **kwargs: Any) -> Any:
            value = function(*args, **kwargs)
            return self.loop.run_until_complete(value) if inspect.isawaitable(value) else value

        return call
