"""The engine that runs a user's function, generator or class.

A step is one call, one item of a generator, or one chunk of a streamed input. Generators that are
quick share a step, so that their items travel together. Async functions and generators take one
step to start, and then run on the engine's event loop.
"""

import inspect
import re
import sys
import time
import traceback
from collections.abc import AsyncGenerator, Awaitable, Generator, Mapping, Sized
from contextlib import aclosing
from numbers import Integral
from types import AsyncGeneratorType, GeneratorType
from typing import Any

from msgspec import Struct, structs

from ...stages.callables import find, signature_of
from ...stages.options.common import STEP_TIMEOUT_S
from ...stages.options.schemas import arguments_of, signature
from ...stages.types.function import FunctionOptions
from ...transport.errors import ConfigError, InvalidRequest, StageError
from ...transport.messages import (
    Chunk,
    Preview,
    Progress,
    Ready,
    Signature,
    StageEvent,
    TextDelta,
    ToCaller,
)
from ...transport.values.copying import snapshot
from ..runtime.batch_keys import by_value
from ..runtime.engine import ALONE, Job
from ..runtime.scheduler import Limits, Need
from .coroutines import AsyncEngine
from .handles import Handle, JobCalls
from .reader import Reader

MAX_KEPT_BYTES = 64 * 2**20  # Of streamed items, unless the request asks to keep them all.
QUICK_S = 1e-4  # An item that takes less than this costs less than sending it alone.
_QUICK_ITEM = Need("quick generators", minor=True)


class FunctionState(Struct):
    """One request's progress through the function."""

    items: list[Any] | None  # What it has yielded, or None if that is unwanted or too large.
    generator: Generator[Any, Any, Any] | None = None
    item_bytes: int = 0
    reader: Reader | None = None  # Set if the request has a streamed input.
    calls: JobCalls | None = None  # Set if the function may call other stages.


class FunctionEngine(AsyncEngine[FunctionState]):
    """Calls the function once for each request, or with `batched`, once for each batch."""

    may_warm_up = False

    def __init__(self, options: FunctionOptions, threads: int) -> None:
        super().__init__()
        target = find("call", options.call)
        if inspect.isclass(target):
            target = target(**options.init_kwargs)
        elif options.init_kwargs:
            raise ConfigError(f"init_kwargs: {options.subject} is not a class")
        if not inspect.isroutine(target):
            self.methods = {
                name: self.blocking(getattr(target, name))
                for name, _ in inspect.getmembers(type(target), inspect.isroutine)
                if not name.startswith("_")
            }
        if not callable(target):
            raise ConfigError(
                f"call: {options.subject} is not a function, or a class with __call__"
            )
        self.model = target
        self._batched = options.batched
        self._last_need = ALONE  # Requests that share one Need are quick to compare.
        self._batch_key = options.batch_key and find("batch_key", options.batch_key)

        if torch := sys.modules.get("torch"):
            torch.set_num_threads(threads)
        self.limits = Limits(options.max_batch_size)
        self._callees = options.calls
        takes, schemas = signature_of(target), {} if options.batched else arguments_of(target)
        if options.calls:
            takes = _without_handles(target, takes, options.calls)
            self._grace_s = (options.step_timeout or STEP_TIMEOUT_S) / 16
            self._callers: set[JobCalls] = set()
            self._excuse_callers()
        returns = str(signature(target).return_annotation)
        self.ready = Ready(
            takes,
            mode="batched" if options.batched else "calls",
            shares_threads=torch is not None,
            # A batched function's annotations describe whole columns, not one request's values.
            schemas={name: each for name, each in schemas.items() if name not in options.calls},
            makes="audio" if re.search(r"\bAudio\b", returns) else "",
        )

    def rpc_state(self) -> Any:
        return self.model

    def open(self, job: Job[FunctionState]) -> None:
        job.state = FunctionState([] if job.submit.output_wanted else None)
        if job.inlet and job.submit.inlet:
            job.state.reader = job.inputs[job.submit.inlet] = Reader(self, job, job.inlet)
        if self._callees:
            self._give_handles(job)
        if self._batched:
            own = None
            if self._batch_key:
                own = by_value(self._batch_key(**job.params, **job.inputs), lambda value: value)
                hash(own)  # An error here fails this request. In the scheduler, it ends the stage.
            params = by_value(job.params) if job.params else None
            if (key := (frozenset(job.inputs), params, own)) != self._last_need.key:
                self._last_need = Need(key)
            job.need = self._last_need

    def _give_handles(self, job: Job[FunctionState]) -> None:
        for name in {*job.inputs, *job.params}.intersection(self._callees):
            raise InvalidRequest(f"{name!r} is the handle of a stage, so a request cannot give it")
        calls = job.state.calls = JobCalls(job, self._woken.set, self._grace_s)
        job.inputs = job.inputs | {name: Handle(name, calls) for name in self._callees}
        self._callers.add(calls)

    def _excuse_callers(self) -> None:
        """Keep the watchdog off the functions that await a call, for as long as this loop runs.

        Stopping the watchdog instead would miss a function that blocks the loop meanwhile."""
        for calls in self._callers:
            calls.excuse()
        self._woken.set()
        self.loop.call_later(self._grace_s, self._excuse_callers)

    def on_answer(self, job: Job[FunctionState], message: ToCaller) -> None:
        assert job.state.calls is not None
        job.state.calls.put(message)

    def step(self, jobs: list[Job[FunctionState]]) -> None:
        if self._batched:
            self._call_batch(jobs)
        elif jobs[0].need is _QUICK_ITEM:
            self._advance_generators(jobs)
        elif reader := jobs[0].state.reader:  # Without a batch key, each job is stepped alone.
            reader.step(lambda: self._advance(jobs[0]))
        else:
            self._advance(jobs[0])

    def _advance(self, job: Job[FunctionState]) -> None:
        """Call the function, or take the next item from the generator that it returned."""
        if job.state.generator is None:
            value = self.model(**job.params, **job.inputs)
            if not isinstance(value, (GeneratorType, AsyncGeneratorType, Awaitable)):
                job.output = {"value": value}
                return
            if inspect.isawaitable(value) or not isinstance(value, GeneratorType):
                self.spawn(job, self._run_async(job, value))
                return
            job.state.generator = value
        _take_item(job, job.state.generator)

    def _advance_generators(self, jobs: list[Job[FunctionState]]) -> None:
        """Take an item from each. After a slow one, the step ends so that messages are handled."""
        for job in jobs:
            assert job.state.generator is not None
            try:
                _take_item(job, job.state.generator)
            except Exception as error:  # Raising would take another item from the earlier jobs.
                job.error = error
            if job.need is not _QUICK_ITEM:
                return

    def unpause(self, job: Job[FunctionState]) -> None:
        super().unpause(job)
        if job.state.generator:
            job.need = ALONE

    def on_input(self, job: Job[FunctionState]) -> None:
        super().on_input(job)
        if job.state.reader and job.state.reader.call:
            job.need = ALONE

    def _call_batch(self, jobs: list[Job[FunctionState]]) -> None:
        """Call a batched function with a list for each input, and give each job its row."""
        columns = {name: [job.inputs[name] for job in jobs] for name in jobs[0].inputs}
        arguments = jobs[0].params | columns
        if len(jobs) > 1:  # After an error, each request is tried alone on its original values.
            arguments = snapshot(arguments)
        rows = self.blocking(self.model)(**arguments)
        listed = isinstance(rows, Sized) and not isinstance(rows, str | bytes | Mapping | set)
        if listed and len(rows) == len(jobs):
            for job, row in zip(jobs, rows, strict=True):
                job.output = {"value": row}
            return
        got = f"{len(rows)} rows" if listed else f"a {type(rows).__name__}, not a list,"
        for job in jobs:
            job.error = StageError(f"the batched function returned {got} for {len(jobs)} requests")

    async def _run_async(
        self, job: Job[FunctionState], work: Awaitable[Any] | AsyncGenerator[Any, Any]
    ) -> None:
        """Await a coroutine, or stream the items of an async generator."""
        if not isinstance(work, AsyncGenerator):
            job.output = {"value": await work}
            return
        async with aclosing(work):
            async for item in work:
                _on_yield(job, item)
                await self.sent(job)
        job.output = {"value": _items(job)}

    def close(self, job: Job[FunctionState]) -> None:
        super().close(job)
        if calls := job.state.calls:
            self._callers.remove(calls)
            calls.close()
        for running in (job.state.reader, job.state.generator):
            try:
                if running:
                    running.close()
            except Exception:  # The request is over, so only the log can show the error.
                traceback.print_exc()


def _without_handles(function: Any, takes: Signature, callees: list[str]) -> Signature:
    """Check that a function can use its handles, and return the arguments left for a request."""
    kinds = (inspect.iscoroutinefunction, inspect.isasyncgenfunction)
    forms = (function, function.__call__, inspect.unwrap(function))
    if not any(is_kind(each) for is_kind in kinds for each in forms):
        raise ConfigError("calls: the function awaits its handles, so it must be `async def`")
    for name in callees:
        if name not in takes.names and not takes.takes_any:
            raise ConfigError(f"calls: the function has no argument {name!r} for that handle")
    names, required = takes.names.difference(callees), takes.required.difference(callees)
    return structs.replace(takes, names=names, required=required)


def _take_item(job: Job[FunctionState], generator: Generator[Any, Any, Any]) -> None:
    began = time.perf_counter()
    try:
        _on_yield(job, next(generator))
    except StopIteration as end:
        job.output = {"value": _items(job) if end.value is None else end.value}
    quick = time.perf_counter() - began < QUICK_S and not job.state.reader
    job.need = None if job.paused else _QUICK_ITEM if quick else ALONE


def _on_yield(job: Job[FunctionState], item: Any) -> None:
    """Stream an item, as a Chunk unless it is an event, and keep it for the function's value."""
    is_text = type(item) is TextDelta  # The usual item skips the slower checks of its class.
    event = item if is_text or isinstance(item, StageEvent) else Chunk(item)
    state, size = job.state, 0
    if job.outlet:
        if event is item and not (is_text and _is_plain_text(item)):
            _check_event(event)
        size = job.outlet.emit(event, paced=True)
    if state.items is not None and (is_text or isinstance(event, Chunk | TextDelta)):
        state.items.append(event.text if isinstance(event, TextDelta) else event.value)
        state.item_bytes += size + 64  # About what Python needs for a small object.
        if state.item_bytes > MAX_KEPT_BYTES and not job.submit.keep_items:
            state.items = None


def _is_plain_text(delta: Any) -> bool:
    return type(delta.text) is type(delta.stage) is str and delta.item is delta.call is None


def _check_event(event: StageEvent) -> None:
    """Refuse wrong field types, which a Struct accepts but the orchestrator could not decode."""
    match event:
        case _ if event.call is not None:
            pass
        case TextDelta(str(), str(), None) | Chunk(_, str(), None):
            return
        case Preview(list() | tuple(), str(), Integral(), None):
            return
        case Progress(Integral(), Integral(), str(), None):
            return
    raise StageError(f"the yielded {type(event).__name__} has a field of the wrong type")


def _items(job: Job[FunctionState]) -> list[Any] | None:
    """Return the value of a generator that returned none: the list of its items."""
    if job.state.items is None and job.submit.output_wanted:
        job.warnings.append(
            f"its items were streamed and came to over {MAX_KEPT_BYTES >> 20} MiB, so its value is "
            "None; stream with keep_items=True for their list"
        )
    return job.state.items
