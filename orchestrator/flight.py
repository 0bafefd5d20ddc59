"""One request's way through the graph. All callbacks: a hand-off costs no task switch."""

import asyncio
import itertools
import time
from collections.abc import Callable, Mapping
from typing import Any

from msgspec import structs

from ..stages.lora import AT_START, scales
from ..transport.errors import Aborted, DeadlineExceeded, InvalidRequest, OmniError
from ..transport.messages import Done, StageEvent, StageStats
from .config import Config
from .graph import REQUEST
from .results import Event, Outcome, Result, StageDone
from .stage import Stage
from .timeline import Span, Timeline
from .visit import OnRead, Visit

OnEvent = Callable[[Event, OnRead | None], None]
numbers = itertools.count()


class Flight:
    """Ends exactly once: `on_end` gets its Result or its error."""

    def __init__(
        self,
        id: str,
        seed: int,
        config: Config,
        stages: Mapping[str, Stage],
        inputs: dict[str, Any],
        params: dict[str, dict[str, Any]],
        on_event: OnEvent | None,
        on_end: Callable[[Outcome], None],
        *,
        timeout: float | None,
        priority: int,
        keep_items: bool,
        timeline: Timeline | None = None,
    ) -> None:
        self.id = id
        self.number = next(numbers)
        self.priority = priority
        self._keep_items = keep_items
        self._arrived = time.perf_counter()
        self._seed = seed
        self._config = config
        self._stages = stages
        self._params = params
        self._on_event = on_event
        self._on_end: Callable[[Outcome], None] | None = on_end
        self._values: dict[str, Any] = {REQUEST: inputs}
        self._stats: dict[str, StageStats] = {}
        self._warnings: list[str] = []
        self._visits: dict[str, Visit] = {}
        self._ended: set[str] = set()
        self._moved: asyncio.Event | None = None  # for whoever waits until it has passed a stage
        self._timeline = timeline if timeline and timeline.recording else None
        self._spans: dict[str, Span] = {}
        if self._timeline:
            self._spans[REQUEST] = self._timeline.request(id, self._arrived)
        self._timer: asyncio.TimerHandle | None = None
        if timeout is not None:
            late = DeadlineExceeded(f"request {self.id!r} did not finish within {timeout:g} s")
            self._timer = asyncio.get_running_loop().call_later(timeout, self.fail, late)

    def start(self) -> None:
        for name, before in self._config.graph.before.items():
            if not before:
                self._visit(name, self._arrived)

    def _visit(self, name: str, arrived: float) -> None:
        if self._on_end is None:
            return
        stage = self._stages[name]
        inputs = self._config.graph.inputs(name, self._values)
        params = self._params[name]
        if stage.options.seeded and inputs.get("seed") is None:
            inputs.pop("seed", None)
        for key in inputs:  # an input wins over a default
            params.pop(key, None)
        try:
            stage.options.check_present([*inputs, *params], stage.signature)
        except InvalidRequest as error:
            causes = "".join(f" ({warning})" for warning in self._warnings)
            self.on_error(name, InvalidRequest(f"stage {name!r}: {error}{causes}", stage=name))
            return
        try:
            stage.check_open(self.number, params)
        except InvalidRequest as error:
            self.on_error(name, error)
            return
        stream = self._on_event is not None
        keep_items = self._keep_items or bool(self._config.graph.after[name])
        visit = Visit(self, inputs, params, stream, self.priority, keep_items, arrived)
        self._visits[name] = visit
        if self._timeline:
            before = [self._spans[s] for s in self._config.graph.before[name] if s in self._spans]
            after = before or [self._spans[REQUEST]]
            self._spans[name] = self._timeline.visit(name, visit.id, arrived, after)
            visit.timed = True
        stage.submit(visit)

    def on_event(self, name: str, event: StageEvent, on_read: OnRead | None) -> None:
        if self._on_event:
            self._on_event(structs.replace(event, stage=name), on_read)

    def on_done(self, name: str, done: Done) -> None:
        output = self._values[name] = self._config.stages[name].output(done.output)
        self._stats[name] = done.stats
        self._params[name].update(done.params)
        self._warnings += [f"stage {name!r}: {warning}" for warning in done.warnings]
        if self._on_event:
            self._on_event(StageDone(name, output, done.stats, self._params[name]), None)
        self._move_on(name)

    def on_error(self, name: str, error: OmniError) -> None:
        self._visits.pop(name, None)
        if name in self._spans:
            self._spans[name].end(type(error).__name__)
        if self._on_end is None:
            return
        if self._config.stages[name].optional:
            self._warnings.append(str(error))
            self._move_on(name)
        else:
            self.fail(error)

    def _move_on(self, name: str) -> None:
        self._visits.pop(name, None)
        self._ended.add(name)
        if name in self._spans:
            self._spans[name].end("done")
        if self._moved:
            self._moved.set()
        graph = self._config.graph
        if len(self._ended) == len(graph.order):
            outputs = {s: self._values[s] for s in self._config.outputs if s in self._values}
            self._end(
                Result(self.id, self._seed, outputs, self._stats, self._params, self._warnings)
            )
            return
        # Listed first: a visit that fails at once comes back here before the next one starts.
        for follower in [s for s in graph.after[name] if graph.before[s] <= self._ended]:
            self._visit(follower, time.perf_counter())

    async def passed(self, stage: str) -> None:
        """Returns once it needs that stage no more."""
        self._moved = self._moved or asyncio.Event()
        while self._on_end is not None and stage not in self._ended:
            self._moved.clear()
            await self._moved.wait()

    def uses(self, stage: str, adapter: str) -> bool:
        """As far as can be told before it gets there."""
        if self._on_end is None:
            return False
        known, _ = self._config.graph.foreseen(stage, self._values[REQUEST])
        chosen = (self._params[stage] | known).get("lora")
        return adapter == AT_START if chosen is None else adapter in scales(chosen)

    def abort(self) -> None:
        self.fail(Aborted(f"request {self.id!r} was aborted"))

    def fail(self, error: OmniError) -> None:
        """Does nothing if the request has ended."""
        error.outputs = {name: value for name, value in self._values.items() if name != REQUEST}
        self._end(error)

    def _end(self, outcome: Outcome) -> None:
        on_end, self._on_end = self._on_end, None
        if on_end is None:
            return
        if self._timer:
            self._timer.cancel()
        if self._moved:
            self._moved.set()
        for span in self._spans.values():
            span.end("done" if isinstance(outcome, Result) else type(outcome).__name__)
        while self._visits:
            name, visit = self._visits.popitem()
            self._stages[name].cancel(visit)
        self._values, self._on_event = {}, None
        on_end(outcome)
