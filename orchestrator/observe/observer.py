"""An orchestrator for servers and load tests: it times each request's stages, and counts steps."""

import time
from collections.abc import AsyncIterator, Callable, Collection
from dataclasses import dataclass, field
from typing import Any, Self

from msgspec import Struct

from ...transport.errors import OmniError
from ...transport.messages import Chunk, Ready, TextDelta
from ..config.loading import ConfigLike
from ..config.subgraph import Subgraph
from ..orchestrator import Orchestrator
from ..request.mailbox import Mailbox
from ..request.runner import RequestRunner
from ..request.streams import OnRead
from ..results import Event, ItemDone, Outcome, Request, Result, StageDone


class StageBegan(Struct, frozen=True):
    """The request has joined the stage's queue."""

    stage: str


class StageEnded(Struct, frozen=True):
    """After its StageDone, if it has one."""

    stage: str
    outcome: str  # done, skipped or failed
    error: OmniError | None = None


class Timing(Struct):
    """One request at one stage. The first three are seconds since the request was made."""

    began_s: float
    ended_s: float | None = None
    first_s: float | None = None  # when its first token, chunk or item came
    queue_s: float = 0
    run_s: float = 0
    largest_batch: int = 0
    peak_memory_mb: float = 0


class StageLoad(Struct, frozen=True):
    queued: int
    running: int
    batch: int  # the requests in its last step; 0 if it is idle
    steps: int
    stepped: int  # the sum of its steps' batch sizes
    busy_s: float
    replicas: list[str]


class Load(Struct, frozen=True):
    requests: int
    waiting: int  # to be let into the graph
    stages: dict[str, StageLoad]


Happening = Event | StageBegan | StageEnded
_PIECES = (TextDelta, Chunk, ItemDone)


class Run:
    """One request's events, the last being its Result. What was passing between stages is still
    sealed in them, for `opened` to open. Leaving a `with` block aborts the request."""

    flight: RequestRunner

    def __init__(self, streamed: Collection[str], on_end: "OnEnd | None") -> None:
        self.streamed = streamed
        self.stats: dict[str, Timing] = {}
        self.outputs: dict[str, Any] = {}  # of every stage that is done
        self.warnings: list[str] = []  # once it has ended
        self.ends: dict[str, StageEnded] = {}
        self._began = time.perf_counter()
        self._events: Mailbox[Happening] = Mailbox()
        self._told = True  # its events are wanted
        self._on_end = on_end

    @property
    def seconds(self) -> float:
        return time.perf_counter() - self._began

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.flight.abort()

    def __aiter__(self) -> Mailbox[Happening]:
        return self._events

    async def result(self) -> Result:
        """In place of its events."""
        self._told = False
        while not isinstance(event := await anext(self._events), Result):
            pass
        return event

    async def joined(self) -> AsyncIterator[Happening]:
        """Its events, with deltas that wait side by side as one, so that a reader can catch up."""
        events = self._events
        async for event in events:
            if isinstance(event, TextDelta):
                texts, place = [event.text], (event.stage, event.item)
                while (
                    isinstance(more := events.peek(), TextDelta)
                    and (more.stage, more.item) == place
                ):
                    texts.append(more.text)
                    events.take()
                event = TextDelta("".join(texts), *place) if texts[1:] else event
            yield event

    def on_begin(self, stage: str) -> None:
        self.stats[stage] = Timing(self.seconds)
        if self._told:
            self._events.put(StageBegan(stage))

    def on_event(self, event: Event, on_read: OnRead | None) -> None:
        if isinstance(event, StageDone):
            self.outputs[event.stage] = event.output
            timing, stats = self.stats[event.stage], event.stats
            timing.queue_s, timing.run_s = stats.queue_s, stats.run_s
            timing.largest_batch = stats.largest_batch
            timing.peak_memory_mb = stats.peak_memory_mb
        elif isinstance(event, _PIECES) and (timing := self.stats[event.stage]).first_s is None:
            timing.first_s = self.seconds
        if self._told:
            self._events.put(event, on_read)
        elif on_read:
            on_read()

    def on_leave(self, stage: str, error: OmniError | None) -> None:
        if timing := self.stats.get(stage):
            timing.ended_s = self.seconds
        outcome = "failed" if error else "done" if timing else "skipped"
        self.ends[stage] = StageEnded(stage, outcome, error)
        if self._told:
            self._events.put(self.ends[stage])

    def end(self, outcome: Outcome) -> None:
        if isinstance(outcome, Result):
            self.warnings = outcome.warnings
            self._events.put(outcome)
        self._events.close(outcome if isinstance(outcome, OmniError) else None)
        if self._on_end:
            self._on_end(self, outcome)


OnEnd = Callable[[Run, Outcome], None]


@dataclass(slots=True)
class Meter:
    """One stage's steps. Each of `listeners` gets a step's batch size and seconds."""

    steps: int = 0
    stepped: int = 0
    busy_s: float = 0
    batch: int = 0
    listeners: list[Callable[[int, float], None]] = field(default_factory=list)

    def on_step(self, batch: int, seconds: float) -> None:
        self.steps += 1
        self.stepped += batch
        self.busy_s += seconds
        self.batch = batch
        for listener in self.listeners:
            listener(batch, seconds)


class Observer(Orchestrator):
    def __init__(self, config: ConfigLike, *, handle_signals: bool = False) -> None:
        super().__init__(config, handle_signals=handle_signals)
        self.meters = {name: Meter() for name in self._stages}
        for name, stage in self._stages.items():
            stage.on_step = self.meters[name].on_step
        self._parts: dict[tuple[frozenset[str], str | None], Subgraph] = {}

    @property
    def state(self) -> str:
        """new, starting, running or closed."""
        return self._state

    def ready(self, stage: str) -> Ready:
        return self._stages[stage].ready

    def adapters(self, stage: str) -> Collection[str]:
        return self._stages[stage].desired.loras

    def part(self, outputs: Collection[str], entry: str | None = None) -> Subgraph:
        """See `Subgraph.of`."""
        key = frozenset(outputs), entry
        if key not in self._parts:
            text = entry and self.ready(entry).signature.text_argument
            start = (entry, text) if entry and text else None
            self._parts[key] = Subgraph.of(self.config, self._deciders, outputs, start)
        return self._parts[key]

    def watch(
        self,
        request: Request,
        streamed: Collection[str],
        *,
        part: Subgraph | None = None,
        on_end: OnEnd | None = None,
    ) -> Run:
        """Only the stages in `streamed` report deltas, chunks, progress and previews."""
        run = Run(streamed, on_end)
        self._launch(request, run.on_event, run.end, False, watch=run, part=part)
        return run

    def load(self) -> Load:
        stages = {}
        for name, stage in self._stages.items():
            meter, (queued, running) = self.meters[name], stage.census()
            stages[name] = StageLoad(
                queued, running, max(1, min(meter.batch, running)) if running else 0,
                meter.steps, meter.stepped, meter.busy_s,
                [replica.health().state for replica in stage.replicas],
            )  # fmt: skip
        return Load(len(self._flights), len(self._entrance), stages)
