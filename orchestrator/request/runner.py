"""One request's way through the graph. All callbacks: a hand-off costs no task switch."""

import asyncio
import itertools
import time
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import partial
from typing import Any, Protocol

from msgspec import structs

from ...stages.options.lora import AT_START, scales
from ...transport.errors import Aborted, DeadlineExceeded, InvalidRequest, OmniError, StageError
from ...transport.messages import Chunk, Done, StageEvent, StageStats
from ...transport.values.copying import size_of, snapshot
from ...transport.values.references import opened
from ..config.references import REQUEST
from ..config.schema import Config
from ..faults import reported
from ..observe.timeline import Span, Timeline
from ..pool.backlog import LEAST_COUNTED
from ..pool.backpressure import StallTimers
from ..pool.pool import StagePool
from ..pool.stage_request import StageRequest, Supply, Visitor
from ..results import Event, ItemDone, Outcome, Result, StageDone
from .conditions import Decider, Decision
from .flow import Flow, after_all
from .map import MapNode
from .streams import OnRead, Pieces, Stream

OnEvent = Callable[[Event, OnRead | None], None]
numbers = itertools.count()


class Watch(Protocol):
    """A caller that opens values itself, and hears when each stage begins and ends."""

    flight: "RequestRunner"
    streamed: Collection[str]  # the stages whose events it wants

    def on_begin(self, stage: str) -> None: ...
    def on_leave(self, stage: str, error: OmniError | None) -> None: ...


class RequestRunner:
    """Runs the stages that have `params`. Ends exactly once: `on_end` gets its Result or error."""

    # Beyond 30 attributes, CPython would give each request a dict, which slows every access.
    __slots__ = (
        "_arrived", "_cache_salt", "_deciders", "_ended", "_flow", "_graph", "_keep_items",
        "_moved", "_on_end", "_on_event", "_on_exit", "_outputs", "_params", "_running",
        "_skipped", "_spans", "_stages", "_stalls", "_started", "_stats", "_timeline", "_timer",
        "_values", "_waiting", "_warnings", "_watch", "id", "number", "priority", "read_at",
        "seed", "tenant",
    )  # fmt: skip

    def __init__(
        self,
        id: str,
        seed: int,
        config: Config,
        stages: Mapping[str, StagePool],
        deciders: Mapping[str, Decider],
        inputs: dict[str, Any],
        params: dict[str, dict[str, Any]],
        on_event: OnEvent | None,
        on_end: Callable[[Outcome], None],
        outputs: Sequence[str],
        timeout: float | None,
        priority: int,
        keep_items: bool,
        timeline: Timeline | None = None,
        watch: Watch | None = None,
        tenant: str | None = None,
        cache_salt: str | None = None,
    ) -> None:
        self.id = id
        self.number = next(numbers)
        self.priority = priority
        self.tenant = tenant
        self._cache_salt = cache_salt
        self._keep_items = keep_items
        self._arrived = time.perf_counter()
        self.seed = seed
        self._graph = config.graph
        self._stages = stages
        self._deciders = deciders
        self._params = params
        self._outputs = outputs
        self._on_event = on_event
        self._watch = watch
        if watch:
            watch.flight = self
        self._on_end: Callable[[Outcome], None] | None = on_end
        self._values: dict[str, Any] = {REQUEST: inputs}
        self._started = False
        self._on_exit: tuple[Callable[[], None], ...] = ()  # called when the request ends
        self._flow: Flow | None = None
        self._stalls: StallTimers | None = None
        self.read_at = 0.0
        self._moved: asyncio.Event | None = None  # for whoever waits until it has passed a stage
        self._timeline = timeline if timeline and timeline.recording else None
        self._spans: dict[str, Span] = {}
        if self._timeline:
            self._spans[REQUEST] = self._timeline.request(id, self._arrived)
        self._timer: asyncio.TimerHandle | None = None
        if timeout is not None:
            late = DeadlineExceeded(f"request {self.id!r} did not finish within {timeout:g} s")
            self._timer = asyncio.get_running_loop().call_later(timeout, self.fail, late)

    # Into a stage.

    def start(self) -> None:
        """Until now it holds little: the garbage collector goes through all that wait."""
        self._started, stages, params = True, self._stages, self._params
        self._stats: dict[str, StageStats] = {}
        self._warnings: list[str] = []
        self._waiting = {*params}  # the stages that have not begun
        self._running: dict[str, StageRequest | MapNode] = {}
        self._ended = stages.keys() - params.keys() if len(params) < len(stages) else set()
        self._skipped: list[str] = []
        if self._graph.inflows:
            self._flow = Flow(self._graph, self._on_more, self._break)
        try:
            for name in self._graph.roots:
                self._begin(name)
        except Exception as error:  # it may be another request's end that let this one in
            self.crash(error)

    def _begin(self, name: str) -> None:
        """If its turn has come. A stream's reader waits for the first piece, so that it never
        holds a place while its producer waits for one."""
        graph = self._graph
        if name not in self._waiting or not graph.waits[name] <= self._ended:
            return
        if name in graph.inflows and graph.inflows[name].reference.origin not in self._ended:
            stream = self._stream_into(name)
            if stream is None or not stream.waiting:
                return
        self._waiting.remove(name)
        if self._skipped and graph.is_cut_off(name, self._skipped):
            self._skip(name)
            return
        try:
            inputs = graph.inputs(name, self._values)
        except OmniError as error:
            self.on_error(name, error)
            return
        if name in self._deciders:
            decided = partial(self._on_decision, name, inputs)
            if withdraw := self._deciders[name].decide(self._values, inputs, decided):
                self._on_exit += (withdraw,)
        else:
            self._run(name, inputs, None)

    def _on_decision(self, name: str, inputs: dict[str, Any], made: Decision | OmniError) -> None:
        if self._on_end is None or name in self._ended:
            return
        try:
            if isinstance(made, OmniError):
                self.on_error(name, made)
            elif made.runs:
                self._run(name, inputs, made.items)
            else:
                self._skip(name)
        except Exception as error:
            self.crash(error)

    def _skip(self, name: str) -> None:
        self._skipped.append(name)
        self._move_on(name)

    def _run(self, name: str, inputs: dict[str, Any], items: list[dict[str, Any]] | None) -> None:
        stage, params = self._stages[name], self._params[name]
        if stage.options.seeded and inputs.get("seed") is None:
            inputs.pop("seed", None)
        given: Collection[str] = inputs
        if self._flow and name in self._flow.streams:
            given = [*inputs, self._graph.inflows[name].input]
        if params:
            for key in given:  # an input wins over a default
                params.pop(key, None)
            given = [*given, *params]
        try:
            stage.options.check_present(given, stage.signature)
            if items is None and name in self._graph.mapped and not self._stream_into(name):
                raise InvalidRequest(f"there is no {self._graph.inflows[name].edge.source}")
        except InvalidRequest as error:
            causes = "".join(f" ({warning})" for warning in self._warnings)
            self.on_error(name, InvalidRequest(f"stage {name!r}: {error}{causes}", stage=name))
            return
        try:
            stage.check_open(self.number, params)
        except InvalidRequest as error:
            self.on_error(name, error)
            return
        if self._watch:
            self._watch.on_begin(name)
        if self._flow or name in self._graph.mapped:
            self._run_in_pieces(name, inputs, items)
        else:
            visit = self._running[name] = self.visit_for(name, self, inputs, params)
            stage.submit(visit)

    def _run_in_pieces(
        self, name: str, inputs: dict[str, Any], items: list[dict[str, Any]] | None
    ) -> None:
        """It may read a stream, feed some, or run on each of many items."""
        graph, stage, params = self._graph, self._stages[name], self._params[name]
        stream = self._stream_into(name)
        streamed = graph.inflows[name].input if stream else None
        piped = False
        for reader in graph.readers[name]:
            if self._flow and reader in self._waiting:
                self._flow.open(reader, partial(self._on_buffer, name))
                piped = True
        if name in graph.mapped:
            keep = not (piped or stream) or name in self._outputs or self._is_awaited(name)
            pieces = stream or Pieces(items or ())
            spread = MapNode(self, stage, inputs, params, pieces, streamed, keep)
            self._running[name] = spread
            spread.pump()
            return
        visit = self._running[name] = self.visit_for(name, self, inputs, params)
        if piped:
            visit.stream = visit.piped = True
            visit.output_wanted = name in self._outputs or self._is_awaited(name)
        if stream and streamed:
            visit.supply = Supply(streamed, stream, replays=stage.options.retries > 0)
        stage.submit(visit)
        if stream:  # from now on, no backlog holds this request back
            for other in list(self._running):
                self._stages[other].dispatch()

    def visit_for(
        self, name: str, visitor: Visitor, inputs: dict[str, Any], params: dict[str, Any]
    ) -> StageRequest:
        graph = self._graph
        whole, stream = visitor is self, self._on_event is not None
        if self._watch:
            stream = name in self._watch.streamed
        arrived = self._arrived if whole and not graph.before[name] else time.perf_counter()
        keep_items = self._keep_items or not whole or self._is_awaited(name)
        timed, followed = self._watch is not None, not self._ended.issuperset(graph.after[name])
        visit = StageRequest(
            visitor, inputs, params, stream, self.priority, keep_items, arrived, timed, followed
        )
        visit.owner, visit.tenant, visit.cache_salt = self, self.tenant, self._cache_salt
        if self._timeline:
            before = [self._spans[s] for s in graph.before[name] if s in self._spans]
            after = before or [self._spans[REQUEST]]
            visit.span = self._spans[name] = self._timeline.visit(name, visit.id, arrived, after)
        return visit

    def _is_awaited(self, name: str) -> bool:
        """Whether a later stage reads its finished output, and not just its stream."""
        graph = self._graph
        return any(name in graph.waits[s] for s in graph.after[name] if s not in self._ended)

    def _stream_into(self, name: str) -> Stream | None:
        return self._flow.streams.get(name) if self._flow else None

    # While it runs.

    def on_event(self, name: str, event: StageEvent, on_read: OnRead | None) -> None:
        if not (flow := self._flow) or not self._graph.readers[name]:
            self.tell(name, event, on_read)
            return
        options = self._stages[name].options
        shares = flow.shares_of_event(name, options, event)
        waits = self._on_event is not None and options.waits_for_caller
        on_read = after_all(len(shares) + waits, on_read)
        self.tell(name, event, on_read if waits else None)
        flow.put(shares, on_read)

    def on_item(
        self, done: ItemDone, warnings: list[str], on_read: OnRead, on_shown: OnRead | None
    ) -> None:
        """`on_read` is called once later stages have used the item, and `on_shown` once the caller
        has taken its event."""
        self._warnings += [f"item {done.item}: stage {done.stage!r}: {each}" for each in warnings]
        if self._on_event:
            self._show(done, on_shown)
        if flow := self._flow:
            shares = flow.shares_of_output(done.stage, done.output)
            flow.put(shares, after_all(len(shares), on_read))
        else:
            on_read()

    def tell(self, name: str, event: StageEvent, on_read: OnRead | None) -> None:
        if self._on_event:
            self._show(structs.replace(event, stage=name), on_read)

    @property
    def has_listener(self) -> bool:
        return self._on_event is not None

    def _show(
        self, event: StageEvent | ItemDone | StageDone, on_read: OnRead | None = None
    ) -> None:
        followed = self._graph.after[event.stage] and not self._watch
        if followed and isinstance(event, Chunk | ItemDone | StageDone):
            event = snapshot(event)  # the caller may change it before a later stage has read it
        shown = self._opened(event)
        if self._on_event:
            self._on_event(shown, on_read)

    def _opened(self, value: Any) -> Any:
        """For the caller. If that cannot be done, the request ends."""
        if self._watch:
            return value
        try:
            return opened(value)
        except Exception as error:  # such as no descriptors or memory left
            self._end(StageError(f"an output cannot be read: {type(error).__name__}: {error}"))
            return {}

    def _on_more(self, reader: str) -> None:
        match self._running.get(reader):
            case MapNode() as spread:
                spread.pump()
            case StageRequest() as visit:
                self._stages[reader].supply(visit)
            case None:
                self._begin(reader)

    # While it waits.

    def on_pause(self, name: str) -> None:
        if self._on_end is not None:
            self._stalls = self._stalls or StallTimers(
                self, self._is_paused, self._blocks_others, self._break
            )
            self._stalls.watch(name, self._stages[name].options.stall_timeout)

    def _is_paused(self, name: str) -> bool:
        match self._running.get(name):
            case MapNode() as spread:
                return spread.paused or self._overflows(name)
            case StageRequest() as visit:
                return self._stages[name].is_paused(visit)
        return False

    def _overflows(self, producer: str) -> bool:
        streams = map(self._stream_into, self._graph.readers[producer])
        return any(stream and stream.overflows for stream in streams)

    def _blocks_others(self) -> bool:
        return any(stage.is_blocked_by(self) for stage in self._stages.values())

    def _on_buffer(self, producer: str, size: int) -> None:
        if self._on_end is not None:
            self._hold(producer, size)
            if self._overflows(producer):
                self.on_pause(producer)

    def _hold(self, name: str, size: int) -> None:
        """Count bytes of a stage's output in its backlog, at most until the request ends."""
        stage = self._stages[name]
        if self not in stage.backlog.holders:
            self._on_exit += (partial(self._let_go, name),)
        stage.backlog.add(self, size, sum(len(each.replicas) for each in self._stages.values()))
        if size < 0:
            stage.dispatch()

    def _let_go(self, name: str) -> None:
        if held := self._stages[name].backlog.holders.get(self):
            self._hold(name, -held)

    def waits_for_backlog(self) -> bool:
        """False at the last stage, whose output leaves at once. False also with a stream under way,
        whose ends hold capacity that the backlog's holders may need."""
        streaming = self._flow and any(stream.live for stream in self._flow.streams.values())
        return len(self._ended) + 1 < len(self._stages) and not streaming

    # Out of a stage.

    def on_done(self, name: str, done: Done) -> None:
        for warning in done.warnings:
            self._warnings.append(f"stage {name!r}: {warning}")
        try:
            output = self._stages[name].output(done)
        except OmniError as error:
            self.on_error(name, error)
        else:
            self.on_gathered(name, output, done.stats, done.params)

    def on_gathered(
        self, name: str, output: Any, stats: StageStats, params: dict[str, Any]
    ) -> None:
        self._values[name], self._stats[name] = output, stats
        self._params[name] |= params
        goes_on = len(self._ended) + 1 < len(self._stages) and self._on_end is not None
        if goes_on and (size := size_of(output)) >= LEAST_COUNTED:
            self._hold(name, size)
        if self._on_event:
            self._show(StageDone(name, output, stats, self._params[name]))
        self._move_on(name)

    def on_error(self, name: str, error: OmniError) -> None:
        self._running.pop(name, None)
        if name in self._spans:
            self._spans[name].end(type(error).__name__)
        if self._on_end is None:
            return
        try:
            if self._stages[name].options.optional:
                self._warnings.append(str(error))
                self._move_on(name, error)
                return
            if self._watch:
                self._watch.on_leave(name, error)
            self.fail(error)
        except Exception as unexpected:
            self.crash(unexpected)

    def _move_on(self, name: str, error: OmniError | None = None) -> None:
        graph = self._graph
        self._running.pop(name, None)
        self._waiting.discard(name)
        self._ended.add(name)
        if self._watch and self._on_end:
            self._watch.on_leave(name, error)
        if name in self._spans:
            self._spans[name].end("done")
        if self._moved:
            self._moved.set()
        if self._flow:
            self._end_streams(self._flow, name, error)
        if len(self._ended) < len(self._stages):
            for follower in graph.after[name]:
                self._begin(follower)
        elif self._on_end is not None:
            outputs = {s: self._values[s] for s in self._outputs if s in self._values}
            result = Result(
                self.id, self.seed, outputs, self._stats, self._params, self._warnings,
                self._skipped,
            )  # fmt: skip
            self._end(self._opened(result))

    def _end_streams(self, flow: Flow, name: str, error: OmniError | None) -> None:
        """Tells its readers, and stops a producer that was working for this stage alone."""
        graph = self._graph
        if error:
            flow.fail(name, error)
        else:
            flow.end(name, None if name in graph.mapped else self._values.get(name))
        if stream := flow.streams.pop(name, None):
            producer = graph.inflows[name].reference.origin
            unread = producer not in self._outputs and self._ended.issuperset(graph.after[producer])
            if unread and producer in self._running:
                self._cancel(producer)
                self._move_on(producer)
            stream.close()

    def _break(self, name: str, error: OmniError) -> None:
        self._cancel(name)
        self.on_error(name, error)

    def _cancel(self, name: str) -> None:
        match self._running.pop(name, None):
            case MapNode() as spread:
                spread.cancel()
            case StageRequest() as visit:
                self._stages[name].cancel(visit)

    # From outside.

    async def passed(self, stage: str) -> None:
        """Returns once it needs that stage no more."""
        self._moved = self._moved or asyncio.Event()
        while self._needs(stage):
            self._moved.clear()
            await self._moved.wait()

    def _needs(self, stage: str) -> bool:
        done = stage in self._ended if self._started else stage not in self._params
        return self._on_end is not None and not done

    def uses(self, stage: str, adapter: str) -> bool:
        """As far as can be told before it gets there."""
        if not self._needs(stage):
            return False
        known, _ = self._graph.foreseen(stage, self._values[REQUEST])
        chosen = (self._params[stage] | known).get("lora")
        return adapter == AT_START if chosen is None else adapter in scales(chosen)

    def abort(self) -> None:
        if self._on_end is not None:
            self.fail(Aborted(f"request {self.id!r} was aborted"))

    def crash(self, error: Exception) -> None:
        """End the request for an exception in the orchestrator's own handling of it."""
        self.fail(reported(error))

    def fail(self, error: OmniError) -> None:
        """Does nothing if the request has ended."""
        error.outputs = self._opened({k: v for k, v in self._values.items() if k != REQUEST})
        self._end(error)

    def _end(self, outcome: Outcome) -> None:
        on_end, self._on_end = self._on_end, None
        if on_end is None:
            return
        try:
            self._release("done" if isinstance(outcome, Result) else type(outcome).__name__)
        finally:
            self._values, self._flow, self._on_event, self._watch = {}, None, None, None
            self._stalls, self._on_exit = None, ()
            on_end(outcome)

    def _release(self, outcome: str) -> None:
        if self._timer:
            self._timer.cancel()
        if self._stalls:
            self._stalls.close()
        if self._moved:
            self._moved.set()
        for span in self._spans.values():
            span.end(outcome)
        if self._started:
            self._waiting.clear()
            while self._running:
                self._cancel(next(iter(self._running)))
        for release in self._on_exit:
            release()
        if self._flow:
            self._flow.streams.clear()
