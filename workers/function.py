"""The function engine. A step is one call, or one item of a generator."""

import asyncio
import importlib
import importlib.util
import inspect
import sys
import time
import traceback
from collections.abc import AsyncGenerator, Awaitable, Callable, Generator, Mapping, Sized
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import uvloop

from ..stages.function import FunctionOptions
from ..transport.errors import ConfigError, StageError, unknown
from ..transport.messages import Chunk, Ready, Signature, StageEvent, TextDelta
from .engine import Engine, Job, by_value
from .scheduler import Limits, Need


@dataclass(slots=True)
class Running:
    work: Generator[Any, Any, Any] | asyncio.Task[None] | None = None
    items: list[Any] = field(default_factory=list)


class FunctionEngine(Engine[Running]):
    def __init__(self, options: FunctionOptions, threads: int) -> None:
        # Coroutines run on this thread, whenever the worker has no step to take.
        self._loop = uvloop.new_event_loop()
        asyncio.set_event_loop(self._loop)
        self._woken = asyncio.Event()
        self._moved: dict[int, Job[Running]] = {}

        target = _find(options.call)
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
        self._function = target
        self._batched = options.batched

        if torch := sys.modules.get("torch"):
            torch.set_num_threads(threads)
        self.limits = Limits(options.max_batch_size)
        mode = "batched" if options.batched else "calls"
        self.ready = Ready(_signature(target), mode, shares_threads=torch is not None)

    def open(self, job: Job[Running]) -> None:
        job.state = Running()
        if self._batched:
            job.need = Need((frozenset(job.inputs), by_value(job.params)))

    def step(self, jobs: list[Job[Running]]) -> None:
        if self._batched:
            self._call_batch(jobs)
            return
        (job,) = jobs
        if job.state.work is None:
            value = self._function(**job.params, **job.inputs)
            if inspect.isawaitable(value) or inspect.isasyncgen(value):
                job.state.work = self._loop.create_task(self._follow(job, value))
                job.need = None
            elif inspect.isgenerator(value):
                job.state.work = value
            else:
                job.output = {"value": value}
        if inspect.isgenerator(job.state.work):
            try:
                _yielded(job, next(job.state.work))
            except StopIteration as end:
                job.output = {"value": job.state.items if end.value is None else end.value}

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
        self, job: Job[Running], work: Awaitable[Any] | AsyncGenerator[Any, Any]
    ) -> None:
        try:
            if isinstance(work, AsyncGenerator):
                async for item in work:
                    _yielded(job, item)
                    job.step_began = time.perf_counter()
                    self._woken.set()
                    await asyncio.sleep(0)  # lets the item out, and an abort in
                job.output = {"value": job.state.items}
            else:
                job.output = {"value": await work}
        except (Exception, asyncio.CancelledError) as error:
            job.error = error
        if job.state.work is not None:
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

    def _blocking(self, function: Callable[..., Any]) -> Callable[..., Any]:
        def call(*args: Any, **kwargs: Any) -> Any:
            value = function(*args, **kwargs)
            return self._loop.run_until_complete(value) if inspect.isawaitable(value) else value

        return call


def _yielded(job: Job[Running], item: Any) -> None:
    """An event passes as it is; anything else is a Chunk, and part of the value."""
    event = item if isinstance(item, StageEvent) else Chunk(item)
    if isinstance(event, Chunk | TextDelta):
        job.state.items.append(event.value if isinstance(event, Chunk) else event.text)
    job.emit(event)


def _find(call: str) -> Any:
    source, _, name = call.rpartition(":")
    found: Any = _import_file(Path(source)) if source.endswith(".py") else None
    found = found or importlib.import_module(source)
    for part in name.split("."):
        if not hasattr(found, part):
            public = (name for name in dir(found) if not name.startswith("_"))
            raise ConfigError(f"call: {source}: {unknown('name', part, public)}")
        found = getattr(found, part)
    return found


def _import_file(path: Path) -> Any:
    sys.path.insert(0, str(path.parent))  # as for a script: it can import its neighbours
    name = f"stage_{path.stem}" if path.stem in sys.modules else path.stem
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec is not None and spec.loader is not None
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def _signature(function: Callable[..., Any]) -> Signature:
    try:
        parameters = inspect.signature(function).parameters.values()
    except ValueError:  # some built-ins do not say
        return Signature(frozenset(), takes_any=True)
    for p in parameters:
        if p.kind is p.POSITIONAL_ONLY and p.default is p.empty:
            raise ConfigError(f"call: {p.name!r} is positional-only, and stages pass keywords")
    named = [p for p in parameters if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)]
    return Signature(
        frozenset(p.name for p in named),
        required=frozenset(p.name for p in named if p.default is p.empty),
        takes_any=any(p.kind is p.VAR_KEYWORD for p in parameters),
    )


load = FunctionEngine
