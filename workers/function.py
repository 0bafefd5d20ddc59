"""The function engine. A step is one call, or one item of a generator."""

import asyncio
import inspect
import sys
import time
import traceback
from collections.abc import AsyncGenerator, Awaitable, Callable, Generator, Mapping, Sized
from contextlib import aclosing
from dataclasses import dataclass, field
from numbers import Integral
from typing import Any

import uvloop

from ..stages.callables import find, signature_of
from ..stages.function import FunctionOptions
from ..transport.errors import ConfigError, StageError
from ..transport.messages import Chunk, Preview, Progress, Ready, StageEvent, TextDelta
from .engine import ALONE, Engine, Job, by_value
from .scheduler import Limits, Need

MAX_KEPT_BYTES = 64 * 2**20  # of items that were streamed, unless their list is wanted


@dataclass(slots=True)
class Running:
    work: Generator[Any, Any, Any] | asyncio.Task[None] | None = None
    items: list[Any] | None = field(default_factory=list)
    item_bytes: int = 0
    room: asyncio.Event | None = None  # what a paused async generator waits for


class FunctionEngine(Engine[Running]):
    def __init__(self, options: FunctionOptions, threads: int) -> None:
        # Coroutines run on this thread, whenever the worker has no step to take.
        self._loop = uvloop.new_event_loop()
        asyncio.set_event_loop(self._loop)
        self._woken = asyncio.Event()
        self._moved: dict[int, Job[Running]] = {}

        modules: dict[str, Any] = {}
        target = find("call", options.call, modules)
        if inspect.isclass(target):
            target = target(**options.init_kwargs)
            self.methods = {
                name: self._blocking(getattr(target, name))
                for name, _ in inspect.getmembers(type(target), inspect.isroutine)
                if not name.startswith("_")
            }
        elif options.init_kwargs:
            raise ConfigError(f"init_kwargs: {options.call} is not a class")
        if not callable(target):
            raise ConfigError(f"call: {options.call} is not a function, or a class with __call__")
        self.model = self._function = target
        self._batched = options.batched
        self._batch_key = options.batch_key and find("batch_key", options.batch_key, modules)

        if torch := sys.modules.get("torch"):
            torch.set_num_threads(threads)
        self.limits = Limits(options.max_batch_size)
        mode = "batched" if options.batched else "calls"
        self.ready = Ready(signature_of(target), mode, shares_threads=torch is not None)

    def open(self, job: Job[Running]) -> None:
        job.state = Running()
        if self._batched:
            own = self._batch_key and self._batch_key(**job.params, **job.inputs)
            own = by_value(own, lambda value: value)
            hash(own)  # an error here is this request's; in the scheduler it would be the stage's
            job.need = Need((frozenset(job.inputs), by_value(job.params), own))

    def step(self, jobs: list[Job[Running]]) -> None:
        if self._batched:
            self._call_batch(jobs)
            return
        (job,) = jobs
        if job.state.work is None:
            value = self._function(**job.params, **job.inputs)
            if inspect.isawaitable(value) or inspect.isasyncgen(value):
                job.state.work = self._loop.create_task(self._follow(job, job.state, value))
                job.need = None
            elif inspect.isgenerator(value):
                job.state.work = value
            else:
                job.output = {"value": value}
        if inspect.isgenerator(job.state.work):
            try:
                _yielded(job, next(job.state.work))
            except StopIteration as end:
                job.output = {"value": _items(job) if end.value is None else end.value}
            job.need = None if job.paused else ALONE

    def unpause(self, job: Job[Running]) -> None:
        if job.state.room:
            job.state.room.set()
        else:
            job.need = ALONE

    def _call_batch(self, jobs: list[Job[Running]]) -> None:
        columns = {name: [job.inputs[name] for job in jobs] for name in jobs[0].inputs}
        rows = self._blocking(self._function)(**jobs[0].params, **columns)
        listed = isinstance(rows, Sized) and not isinstance(rows, str | bytes | Mapping | set)
        if listed and len(rows) == len(jobs):
            for job, row in zip(jobs, rows, strict=True):
                job.output = {"value": row}
            return
        got = f"{len(rows)} rows" if listed else f"a {type(rows).__name__}, not a list,"
        for job in jobs:
            job.error = StageError(f"the batched function returned {got} for {len(jobs)} requests")

    async def _follow(
        self, job: Job[Running], state: Running, work: Awaitable[Any] | AsyncGenerator[Any, Any]
    ) -> None:
        try:
            if isinstance(work, AsyncGenerator):
                state.room = asyncio.Event()
                async with aclosing(work):
                    async for item in work:
                        _yielded(job, item)
                        job.step_began = time.perf_counter()
                        self._woken.set()
                        state.room.clear()
                        # Either lets the item out, and an abort in.
                        await (state.room.wait() if job.paused else asyncio.sleep(0))
                job.output = {"value": _items(job)}
            else:
                job.output = {"value": await work}
        except (Exception, asyncio.CancelledError) as error:
            job.error = error
        if state.work is not None:
            self._moved[job.id] = job
            self._woken.set()

    def wait(self, fd: int) -> list[Job[Running]]:
        if not self._moved and not asyncio.all_tasks(self._loop):
            return super().wait(fd)
        self._loop.add_reader(fd, self._woken.set)
        self._loop.run_until_complete(self._woken.wait())
        self._loop.remove_reader(fd)
        self._woken.clear()
        moved, self._moved = self._moved, {}
        return list(moved.values())

    def close(self, job: Job[Running]) -> None:
        work, job.state.work = job.state.work, None
        self._moved.pop(job.id, None)
        if isinstance(work, asyncio.Task):
            work.cancel()
        elif work is not None:
            try:
                work.close()
            except Exception:  # the request is over, so there is only the log to tell
                traceback.print_exc()

    def shut_down(self) -> None:
        if tasks := asyncio.all_tasks(self._loop):
            for task in tasks:
                task.cancel()
            self._loop.run_until_complete(asyncio.wait(tasks))
        self._loop.close()

    def _blocking(self, function: Callable[..., Any]) -> Callable[..., Any]:
        def call(*args: Any, **kwargs: Any) -> Any:
            value = function(*args, **kwargs)
            return self._loop.run_until_complete(value) if inspect.isawaitable(value) else value

        return call


def _yielded(job: Job[Running], item: Any) -> None:
    """An event passes as it is; anything else is a Chunk, and part of the value."""
    event = item if isinstance(item, StageEvent) else Chunk(item)
    state, size = job.state, 0
    if job.outlet:
        if event is item:
            _check_event(event)
        size = job.outlet.emit(event, paced=True)
    if isinstance(event, Chunk | TextDelta) and state.items is not None:
        state.items.append(event.value if isinstance(event, Chunk) else event.text)
        state.item_bytes += size + 64  # about what an object costs
        if state.item_bytes > MAX_KEPT_BYTES and not job.submit.keep_items:
            state.items = None


def _check_event(event: StageEvent) -> None:
    """A struct takes any values, and the parent could not read a frame with the wrong ones."""
    match event:
        case TextDelta(str(), str()) | Preview(list() | tuple(), str()) | Chunk(_, str()):
            return
        case Progress(Integral(), Integral(), str()):
            return
    raise StageError(f"it yielded a {type(event).__name__} with a field of the wrong type")


def _items(job: Job[Running]) -> list[Any] | None:
    if job.state.items is None:
        job.warnings.append(
            f"its items were streamed and came to over {MAX_KEPT_BYTES >> 20} MiB, so its value is "
            "None; stream with keep_items=True for their list"
        )
    return job.state.items
