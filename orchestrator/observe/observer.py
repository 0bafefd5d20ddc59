"""What the server and `omnistage bench` see of a pipeline: requests' timings and stages' load."""

import time
from collections.abc import AsyncIterator, Callable, Collection
from dataclasses import dataclass, field
from typing import Any, Self

from msgspec import Struct

from ...transport.messages import Chunk, Ready, Stepped, TextDelta
from ..config.schema import Config
from ..config.subgraph import Subgraph, subgraph
from ..orchestrator import Orchestrator
from ..pipeline import Pipeline
from ..pool.pool import StagePool
from ..request.mailbox import Mailbox
from ..request.runner import RequestRunner
from ..request.state import Subscription
from ..results import (
    ItemDone,
    ObservedEvent,
    Outcome,
    Request,
    Result,
    StageBegan,
    StageDone,
    StageEnded,
)


class Timing(Struct):
    """One request's time at one stage. The first three count from when the request was made."""

    began_s: float
    ended_s: float | None = None
    first_s: float | None = None  # when its first token, chunk or item came
    queue_s: float = 0
    run_s: float = 0
    largest_batch: int = 0
    peak_memory_mb: float = 0


class StageLoad(Struct, frozen=True):
    """What one stage is doing now, and has done so far."""

    queued: int
    running: int
    batch: int  # the requests in its last step; 0 if it is idle
    steps: int
    stepped: int  # the sum of its steps' batch sizes
    busy_s: float
    replicas: list[str]


class Load(Struct, frozen=True):
    """What the whole pipeline is doing now."""

    requests: int
    waiting: int  # for admission into the graph
    stages: dict[str, StageLoad]


class ObservedRequest:
    """One request's timings and events, the last event being its Result.

    Values that pass between stages are still references in these events, for the reader to resolve.
    Leaving a `with` block aborts the request."""

    runner: RequestRunner

    def __init__(self, on_end: Callable[["ObservedRequest", Outcome], None] | None) -> None:
        self.stats: dict[str, Timing] = {}
        self.outputs: dict[str, Any] = {}  # of every stage that is done
        self.warnings: list[str] = []  # set once the request has ended
        self.ends: dict[str, StageEnded] = {}
        self._began = time.perf_counter()
        self._events: Mailbox[ObservedEvent] = Mailbox()
        self._keeps_events = True
        self._on_end = on_end

    @property
    def seconds(self) -> float:
        return time.perf_counter() - self._began

    @property
    def flight(self) -> Self:  # TEMPORARY
        return self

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
        self._keeps_events = False
        while not isinstance(event := await anext(self._events), Result):
            pass
        return event

    async def joined(self) -> AsyncIterator[ObservedEvent]:
        """Yield the events, with waiting text deltas joined, so that a slow reader can catch up."""
        events = self._events
        async for event in events:
            if isinstance(event, TextDelta):
                texts, source = [event.text], (event.stage, event.item)
                while (
                    isinstance(more := events.peek(), TextDelta)
                    and (more.stage, more.item) == source
                ):
                    texts.append(more.text)
                    events.take()
                event = TextDelta("".join(texts), *source) if texts[1:] else event
            yield event

    def on_event(self, event: ObservedEvent, on_read: Callable[[], None] | None) -> None:
        match event:
            case TextDelta() | Chunk() | ItemDone() if self.stats[event.stage].first_s is None:
                self.stats[event.stage].first_s = self.seconds
            case StageBegan(stage):
                self.stats[stage] = Timing(self.seconds)
            case StageDone(stage, output, stats):
                self.outputs[stage], timing = output, self.stats[stage]
                timing.queue_s, timing.run_s = stats.queue_s, stats.run_s
                timing.largest_batch = stats.largest_batch
                timing.peak_memory_mb = stats.peak_memory_mb
            case StageEnded(stage):
                self.ends[stage] = event
                if stage in self.stats:
                    self.stats[stage].ended_s = self.seconds
        if self._keeps_events:
            self._events.put(event, on_read)
        elif on_read:
            on_read()

    def on_end(self, outcome: Outcome) -> None:
        if isinstance(outcome, Result):
            self.warnings = outcome.warnings
        self._events.finish(outcome)
        if self._on_end:
            self._on_end(self, outcome)


@dataclass(slots=True)
class Meter:
    """Counts one stage's steps. Each of `listeners` gets a step's batch size and seconds."""

    steps: int = 0
    stepped: int = 0
    busy_s: float = 0
    batch: int = 0
    listeners: list[Callable[[int, float], None]] = field(default_factory=list)

    def on_step(self, stage: str, replica: int, step: Stepped) -> None:
        self.batch, seconds = len(step.ids), step.ended - step.began
        self.steps += 1
        self.stepped += self.batch
        self.busy_s += seconds
        for listener in self.listeners:
            listener(self.batch, seconds)

    def load(self, pool: StagePool) -> StageLoad:
        # A step is reported once it is over, so in a replica's first step one request counts.
        held = [replica.requests.values() for replica in pool.replicas if replica.requests]
        running = sum(max(1, sum(r.first_step_reported for r in requests)) for requests in held)
        return StageLoad(
            queued=len(pool.queued()) + sum(map(len, held)) - running,
            running=running,
            batch=max(1, min(self.batch, running)) if running else 0,
            steps=self.steps,
            stepped=self.stepped,
            busy_s=self.busy_s,
            replicas=[health.state for health in pool.replica_set.health()],
        )


class Observer:
    """Submits timed requests to an orchestrator, and reports its stages' load and abilities."""

    def __getattr__(self, name: str) -> Any:  # TEMPORARY
        return getattr(self.omni, name)

    def part(self, outputs: Collection[str], entry: str | None = None) -> Subgraph:  # TEMPORARY
        return Subgraph(self.subgraph(outputs, entry))

    def watch(
        self, request: Request, streamed: Collection[str], part: Any = None, on_end: Any = None
    ) -> ObservedRequest:  # TEMPORARY
        return self.submit(request, streamed, subgraph=part and part.config, on_end=on_end)

    def __init__(self, omni: Any) -> None:
        omni = omni if isinstance(omni, Orchestrator) else Orchestrator(omni)  # TEMPORARY
        self.omni: Orchestrator = omni
        self.config: Config = self.omni.config
        self._pipeline: Pipeline = self.omni._pipeline
        self._pools: dict[str, StagePool] = self._pipeline.pools
        self._subgraphs: dict[tuple[frozenset[str], str | None], Config] = {}
        self.meters = {name: Meter() for name in self._pools}
        for name, meter in self.meters.items():
            self._pools[name].step_listeners.append(meter.on_step)

    @property
    def state(self) -> str:
        """new, starting, running or closed."""
        return self._pipeline.state

    def ready(self, stage: str) -> Ready:
        return self._pools[stage].ready

    def adapters(self, stage: str) -> Collection[str]:
        return self._pools[stage].desired.loras

    def subgraph(self, outputs: Collection[str], entry: str | None = None) -> Config:
        """Return the stages that `outputs` need. The stage `entry` gets the request's texts."""
        key = frozenset(outputs), entry
        if key not in self._subgraphs:
            argument = entry and self.ready(entry).signature.text_argument
            start = (entry, argument) if entry and argument else None
            self._subgraphs[key] = subgraph(self.config, outputs, start)
        return self._subgraphs[key]

    def submit(
        self,
        request: Request,
        streamed: Collection[str],
        *,
        subgraph: Config | None = None,
        on_end: Callable[[ObservedRequest, Outcome], None] | None = None,
    ) -> ObservedRequest:
        """Start a request. Only the `streamed` stages report deltas, chunks and progress."""
        observed = ObservedRequest(on_end)
        subscription = Subscription(observed.on_event, streamed, observing=True)
        observed.runner = self._pipeline.submit(
            request, observed.on_end, subscription=subscription, subgraph=subgraph
        )
        return observed

    def load(self) -> Load:
        admission = self._pipeline.admission
        stages = {name: meter.load(self._pools[name]) for name, meter in self.meters.items()}
        return Load(len(admission.requests), len(admission), stages)


Run = ObservedRequest
Happening = ObservedEvent  # TEMPORARY
__all__ = [
    "Happening",
    "ObservedRequest",
    "Observer",
    "Run",
    "StageBegan",
    "StageEnded",
]  # TEMPORARY
