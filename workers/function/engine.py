"""The function engine. A step is one call, one item of a generator, or one piece of a stream."""

import inspect
import re
import sys
import traceback
from collections.abc import AsyncGenerator, Awaitable, Generator, Mapping, Sized
from contextlib import aclosing
from numbers import Integral
from types import AsyncGeneratorType, GeneratorType
from typing import Any

from msgspec import Struct

from ...stages.callables import find, signature_of
from ...stages.options.schemas import arguments_of, signature
from ...stages.types.function import FunctionOptions
from ...transport.errors import ConfigError, StageError
from ...transport.messages import Chunk, Preview, Progress, Ready, StageEvent, TextDelta
from ...transport.values.copying import snapshot
from ..runtime.engine import ALONE, Job, by_value
from ..runtime.scheduler import Limits, Need
from .coroutines import AsyncEngine
from .reader import Reader

MAX_KEPT_BYTES = 64 * 2**20  # of items that were streamed, unless their list is wanted


class Running(Struct):
    items: list[Any] | None
    generator: Generator[Any, Any, Any] | None = None
    item_bytes: int = 0
    reader: Reader | None = None  # of its streamed input


class FunctionEngine(AsyncEngine[Running]):
    def __init__(self, options: FunctionOptions, threads: int) -> None:
        super().__init__()
        target = find("call", options.call)
        if inspect.isclass(target):
            target = target(**options.init_kwargs)
            self.methods = {
                name: self.blocking(getattr(target, name))
                for name, _ in inspect.getmembers(type(target), inspect.isroutine)
                if not name.startswith("_")
            }
        elif options.init_kwargs:
            raise ConfigError(f"init_kwargs: {options.call} is not a class")
        if not callable(target):
            raise ConfigError(f"call: {options.call} is not a function, or a class with __call__")
        self.model = self._function = target
        self._batched = options.batched
        self._last_need = ALONE  # neighbours that share it are quick to compare
        self._batch_key = options.batch_key and find("batch_key", options.batch_key)

        if torch := sys.modules.get("torch"):
            torch.set_num_threads(threads)
        self.limits = Limits(options.max_batch_size)
        mode = "batched" if options.batched else "calls"
        # A batched function's annotations are of whole columns.
        schemas = {} if options.batched else arguments_of(target)
        makes = "audio" * bool(re.search(r"\bAudio\b", str(signature(target).return_annotation)))
        self.ready = Ready(
            signature_of(target), mode, shares_threads=torch is not None, schemas=schemas,
            makes=makes,
        )  # fmt: skip

    def rpc_state(self) -> Any:
        return self._function

    def open(self, job: Job[Running]) -> None:
        job.state = Running([] if job.submit.output_wanted else None)
        if job.inlet and job.submit.inlet:
            job.state.reader = job.inputs[job.submit.inlet] = Reader(self, job, job.inlet)
        if self._batched:
            own = None
            if self._batch_key:
                own = by_value(self._batch_key(**job.params, **job.inputs), lambda value: value)
                hash(own)  # an error here is this request's; in the scheduler, the stage's
            key = frozenset(job.inputs), by_value(job.params) if job.params else None, own
            if key != self._last_need.key:
                self._last_need = Need(key)
            job.need = self._last_need

    def step(self, jobs: list[Job[Running]]) -> None:
        if self._batched:
            self._call_batch(jobs)
            return
        (job,) = jobs
        if job.state.reader:
            job.state.reader.step(lambda: self._advance(job))
        else:
            self._advance(job)

    def _advance(self, job: Job[Running]) -> None:
        if job.state.generator is None:
            value = self._function(**job.params, **job.inputs)
            if not isinstance(value, (GeneratorType, AsyncGeneratorType, Awaitable)):
                job.output = {"value": value}
                return
            if inspect.isawaitable(value) or not isinstance(value, GeneratorType):
                self.spawn(job, self._follow(job, value))
                return
            job.state.generator = value
        try:
            _yielded(job, next(job.state.generator))
        except StopIteration as end:
            job.output = {"value": _items(job) if end.value is None else end.value}
        job.need = None if job.paused else ALONE

    def unpause(self, job: Job[Running]) -> None:
        super().unpause(job)
        if job.state.generator:
            job.need = ALONE

    def on_input(self, job: Job[Running]) -> None:
        super().on_input(job)
        if job.state.reader and job.state.reader.parked:
            job.need = ALONE

    def _call_batch(self, jobs: list[Job[Running]]) -> None:
        columns = {name: [job.inputs[name] for job in jobs] for name in jobs[0].inputs}
        arguments = jobs[0].params | columns
        if len(jobs) > 1:  # if it raises, each request is tried alone, on values that it left alone
            arguments = snapshot(arguments)
        rows = self.blocking(self._function)(**arguments)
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
        if not isinstance(work, AsyncGenerator):
            job.output = {"value": await work}
            return
        async with aclosing(work):
            async for item in work:
                _yielded(job, item)
                await self.sent(job)
        job.output = {"value": _items(job)}

    def close(self, job: Job[Running]) -> None:
        super().close(job)
        for running in (job.state.reader, job.state.generator):
            try:
                if running:
                    running.close()
            except Exception:  # the request is over, so there is only the log to tell
                traceback.print_exc()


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
        case TextDelta(str(), str(), None) | Chunk(_, str(), None):
            return
        case Preview(list() | tuple(), str(), Integral(), None):
            return
        case Progress(Integral(), Integral(), str(), None):
            return
    raise StageError(f"it yielded a {type(event).__name__} with a field of the wrong type")


def _items(job: Job[Running]) -> list[Any] | None:
    if job.state.items is None and job.submit.output_wanted:
        job.warnings.append(
            f"its items were streamed and came to over {MAX_KEPT_BYTES >> 20} MiB, so its value is "
            "None; stream with keep_items=True for their list"
        )
    return job.state.items
