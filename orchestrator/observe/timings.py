"""A request as an observer sees it: its events, and its time at each stage."""

import asyncio
import time
from collections.abc import AsyncIterator, Callable, Collection, Iterable
from typing import Any, Self, cast

from msgspec import Struct
from msgspec.structs import astuple

from ...stages.types.text import Usage
from ...transport.errors import OmniError
from ...transport.messages import Chunk, StageDone, StageStats, TextDelta, joined
from ..config.arguments import TurnOptions
from ..config.schema import Config
from ..pipeline import Pipeline
from ..request.mailbox import Mailbox
from ..request.runner import RequestRunner
from ..request.state import Subscription
from ..results import (
    CallDone,
    ItemDone,
    ObservedEvent,
    Outcome,
    Request,
    Result,
    StageBegan,
    StageEnded,
)

NO_USAGE = Usage(0, 0, 0, 0)
_FIRST_OUTPUTS = (TextDelta, Chunk, ItemDone)


def total_usage(usages: Iterable[Usage]) -> Usage:
    return Usage(*map(sum, zip(*map(astuple, (NO_USAGE, *usages)), strict=True)))


class Timing(Struct):
    """One request's time at one stage. The first three count from when the request was made."""

    began_s: float
    ended_s: float | None = None
    first_s: float | None = None  # when its first token, chunk or item came
    queue_s: float = 0
    run_s: float = 0
    largest_batch: int = 0
    peak_memory_mb: float = 0
    calls: int = 0  # those that functions made to the stage, and that have returned
    reused: bool = False

    def add(self, stats: StageStats) -> None:
        self.reused = stats.reused and (self.reused or not self.largest_batch)
        self.queue_s += stats.queue_s
        self.run_s += stats.run_s
        self.largest_batch = max(self.largest_batch, stats.largest_batch)
        self.peak_memory_mb = max(self.peak_memory_mb, stats.peak_memory_mb)


class ObservedRequest:
    """One request's timings and events, the last event being its Result.

    Values that pass between stages are still references in these events, for the reader to resolve.
    Leaving a `with` block aborts the request."""

    runner: RequestRunner

    def __init__(self, on_end: Callable[["ObservedRequest", Outcome], None] | None) -> None:
        self.stats: dict[str, Timing] = {}
        self.outputs: dict[str, Any] = {}  # of every stage that is done
        self.usage: dict[str, Usage] = {}  # of each stage's outputs and calls together
        self.reasoning_tokens = 0
        self.warnings: list[str] = []  # set once the request has ended
        self.ends: dict[str, StageEnded] = {}
        self._began = time.perf_counter()
        self._events: Mailbox[ObservedEvent] = Mailbox()
        self._outcome: Outcome | None = None
        self._ended: asyncio.Future[None] | None = None  # Set if only the result is awaited.
        self._on_end = on_end

    def submit(
        self,
        pipeline: Pipeline,
        request: Request,
        streamed: Collection[str],
        *,
        subgraph: Config | None,
        turn: TurnOptions | None,
    ) -> Self:
        subscription = Subscription(self.on_event, streamed, observing=True)
        self.runner = pipeline.submit(
            request, self.on_end, subscription=subscription, subgraph=subgraph, turn=turn
        )
        return self

    @property
    def seconds(self) -> float:
        return time.perf_counter() - self._began

    @property
    def id(self) -> str:
        return self.runner.request.id

    @property
    def seed(self) -> int:
        return self.runner.request.seed

    def abort(self) -> None:
        self.runner.abort()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.abort()

    def __aiter__(self) -> Mailbox[ObservedEvent]:
        return self._events

    async def result(self) -> Result:
        """Wait for the result, and drop the events before it."""
        if self._outcome is None:
            self._ended = asyncio.Future()
            while self._events.peek():  # Taking an event lets its stage go on.
                self._events.take()
            await self._ended
        if isinstance(self._outcome, OmniError):
            raise self._outcome
        return cast(Result, self._outcome)

    async def joined(self) -> AsyncIterator[ObservedEvent]:
        """Yield the events, with waiting text deltas joined, so that a slow reader can catch up."""
        events = self._events
        async for event in events:
            if isinstance(event, TextDelta):
                deltas, source = [event], (event.stage, event.item, event.call)
                while (
                    isinstance(more := events.peek(), TextDelta)
                    and (more.stage, more.item, more.call) == source
                ):
                    deltas.append(more)
                    events.take()
                event = joined(deltas) if deltas[1:] else event
            yield event

    def on_event(self, event: ObservedEvent, on_read: Callable[[], None] | None) -> None:
        # Every stage of every request passes here, and `match` is slow with class patterns.
        if type(event) is StageBegan:
            self._begin(event.stage, self.seconds)
        elif type(event) is StageDone:
            self.outputs[event.stage] = event.output
            self.stats[event.stage].add(event.stats)
            self._count_tokens(event.stage, event.output)
        elif type(event) is StageEnded:
            self.ends[event.stage] = event
            if event.stage in self.stats:
                self.stats[event.stage].ended_s = self.seconds
        elif type(event) is CallDone:
            self._on_call_done(event)
        elif isinstance(event, _FIRST_OUTPUTS):
            timing = self.stats.get(event.stage) or self._begin(event.stage, self.seconds)
            timing.first_s = timing.first_s or self.seconds
        if not self._ended:
            self._events.put(event, on_read)
        elif on_read:
            on_read()

    def _begin(self, stage: str, seconds: float) -> Timing:
        timing = self.stats.setdefault(stage, Timing(seconds))
        timing.began_s = min(timing.began_s, seconds)
        return timing

    def _on_call_done(self, done: CallDone) -> None:
        """Count a call. A stage's timing spans all of its calls."""
        timing = self._begin(done.stage, self.seconds - done.stats.queue_s - done.stats.run_s)
        timing.add(done.stats)
        timing.ended_s, timing.calls = self.seconds, timing.calls + 1
        self._count_tokens(done.stage, done.output)

    def _count_tokens(self, stage: str, output: Any) -> None:
        for each in output if type(output) is list else (output,):
            if type(usage := getattr(each, "usage", None)) is Usage:
                self.usage[stage] = total_usage([usage, self.usage.get(stage, NO_USAGE)])
                self.reasoning_tokens += getattr(each, "reasoning_tokens", 0)

    def has_run(self, stage: str) -> bool:
        """Return whether the stage's timing has its queue and run times."""
        return stage in self.outputs or self.stats[stage].calls > 0

    def on_end(self, outcome: Outcome) -> None:
        if isinstance(outcome, Result):
            self.warnings = outcome.warnings
        self._outcome = outcome
        if not self._ended:
            self._events.finish(outcome)
        elif not self._ended.done():
            self._ended.set_result(None)
        if self._on_end:
            self._on_end(self, outcome)
