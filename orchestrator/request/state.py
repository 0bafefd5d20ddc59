"""The state machine of one request. It does no I/O and reads no clock."""

from collections.abc import Callable, Collection, Mapping
from functools import partial
from typing import Any

from msgspec import Struct, structs

from ...stages.client import ids
from ...transport import messages
from ...transport.errors import InvalidRequest, OmniError, renamed
from ...transport.messages import Done, StageDone, StageEvent, StageStats
from ...transport.values.copying import size_of
from ..config.arguments import CheckedRequest
from ..config.references import REQUEST
from ..pool.backlog import MIN_COUNTED_BYTES
from ..results import (
    CallDone,
    ItemBegan,
    ItemDone,
    Outcome,
    Result,
    StageBegan,
    StageEnded,
)
from .actions import (
    Ack,
    Action,
    AdjustBacklog,
    Finish,
    GrantCredit,
    NotifyCaller,
    SendToStage,
    StartStallTimer,
)
from .conditions import ConditionNode
from .map import MapNode
from .nodes import CallNode, ConsumerNode, KnownNode, Node, StageView, Values
from .spoken import spoken_inputs, strip_inputs
from .streams import NO_STREAMS, Stream, Streams, after_all

Items = list[Values] | None  # The inputs of each item, if a stage maps over lists.
Incoming = Stream | None  # The stream that a stage reads, if any.


class Subscription(Struct, frozen=True):
    """The events that a caller wants before the result."""

    on_event: Callable[[Any, Ack], None]  # gets each event, and an ack for when it is read
    streamed: Collection[str]  # the stages that report deltas, chunks, progress and previews
    keep_items: bool = False  # a generator's output lists its items, whatever their size
    # The caller is an Observer. It also gets StageBegan and StageEnded, and its steps are timed.
    # Its inputs are not copied, and it gets value references as they are.
    observing: bool = False


class RequestState:
    """Decides what happens next to one request. Each input is a method call, which appends to
    `actions`. The last action is always one `Finish`, after a `Cancel` for whatever still runs.

    A stage is first waiting, then has a node, and then has ended: it completed, was skipped, or
    failed. A failure ends the whole request unless the stage is `optional`."""

    def __init__(
        self,
        request: CheckedRequest,
        stages: Mapping[str, StageView],
        subscription: Subscription | None,
    ) -> None:
        self.actions: list[Action] = []
        self.nodes: dict[str, Node] = {}
        self.unfinished = {*request.params}  # the stages that wait or have a node
        self.finished = False
        self._request = request
        self._graph = request.config.graph
        self._stages = stages
        self._subscription = subscription
        self._observing = subscription is not None and subscription.observing
        self._values: Values = {REQUEST: request.inputs}  # and the outputs of completed stages
        self._streams = NO_STREAMS  # replaced at the first stream, as most requests have none
        self._stats: dict[str, StageStats] = {}
        self._warnings: list[str] = []
        self._skipped: list[str] = []

    # Inputs. Those from a stage that has ended are ignored.

    def start(self, released: Collection[str] | None = None) -> None:
        """Start the root stages, or those that are no longer held."""
        for stage in self._graph.roots if released is None else released:
            self._start_if_ready(stage)

    def on_event(self, stage: str, item: int | None, event: StageEvent, cost: int) -> None:
        """A stage request streamed an event, such as a token. Unless it is 0, `cost` is the bytes
        streamed so far, which the stage must be told of once the event is read."""
        if node := self.nodes.get(stage):
            ack = partial(self.act, GrantCredit(stage, item, cost)) if cost else None
            node.on_event(item, event, ack)

    def on_done(self, stage: str, item: int | None, output: Any, done: Done) -> None:
        if node := self.nodes.get(stage):
            node.on_done(item, output, done)

    def on_error(self, stage: str, item: int | None, error: OmniError) -> None:
        if node := self.nodes.get(stage):
            node.on_error(item, error)

    def on_taken(self, stage: str, count: int) -> None:
        """A stream's consumer has taken its first `count` chunks."""
        if stream := self._streams.get(stage):
            stream.on_used(count)

    def on_requeued(self, stage: str) -> None:
        """A stream's consumer lost its replica, and waits for another attempt."""
        if stream := self._streams.get(stage):
            stream.on_requeued()

    def on_call_event(self, event: StageEvent, ack: Ack | None) -> None:
        """A stage that a function has called streamed an event, which the caller watches."""
        self.act(NotifyCaller(event, ack))

    def on_call_done(self, done: CallDone, warnings: list[str]) -> None:
        """A function's call has returned."""
        self._add_stats(done.stage, done.stats)
        for warning in warnings:
            if (text := f"stage {done.stage!r}: {warning}") not in self._warnings:
                self._warnings.append(text)
        if self._subscription:
            self.act(NotifyCaller(done))

    def _add_stats(self, stage: str, stats: StageStats) -> None:
        self._stats[stage] = self._stats[stage].plus(stats) if stage in self._stats else stats

    def fail(self, error: OmniError) -> None:
        """End the request with `error`, unless it has ended."""
        if not self.finished:
            error.outputs = {name: each for name, each in self._values.items() if name != REQUEST}
            self._finish(error)

    # Queries.

    def is_paused(self, stage: str) -> bool:
        """Return whether a stage's node waits for the caller, or for a consumer to start."""
        node = self.nodes.get(stage)
        return node is not None and (node.paused or self._overflows(stage))

    def can_be_held_back(self) -> bool:
        """Return whether a stage with a full backlog may delay this request.

        Not if only one stage is left, since its output leaves at once. Nor during a stream, whose
        stages hold batch slots that other requests need in order to empty the backlog."""
        streaming = any(stream.live for stream in self._streams.values())
        return len(self.unfinished) > 1 and not streaming

    # Starting a stage.

    def _start_if_ready(self, stage: str) -> None:
        """Start a stage once its dependencies have ended. A stream's consumer also waits for the
        first chunk; otherwise it could hold the batch slot that its producer needs."""
        graph, unfinished = self._graph, self.unfinished
        if stage not in unfinished or stage in self.nodes or stage in self._request.turn.held:
            return
        if not unfinished.isdisjoint(graph.awaited[stage]):
            return
        if stage in graph.streamed and graph.streamed[stage].reference.origin in unfinished:
            stream = self._streams.get(stage)
            if stream is None or not stream.chunks:
                return
        if self._skipped and graph.is_cut_off(stage, self._skipped):
            self.skip(stage)
            return
        try:
            inputs = graph.inputs(stage, self._values)
        except OmniError as error:
            self.fail_stage(stage, error)
            return
        if graph.conditions[stage] or stage in graph.mapped:
            node = ConditionNode(self, stage, inputs, graph=graph, values=self._values)
            self.nodes[stage] = node
            node.start()
        else:
            self.run(stage, inputs, None)

    def run(self, stage: str, inputs: Values, items: Items) -> None:
        """Run a stage whose conditions hold."""
        stream = self._streams.get(stage)
        try:
            self._check_arguments(stage, inputs, items, stream)
        except InvalidRequest as error:
            self.fail_stage(stage, error)
            return
        if self._observing:
            self.act(NotifyCaller(StageBegan(stage)))
        for name in self._spoken_inputs(stage):
            strip_inputs(name, items if items and name in items[0] else [inputs])
        for consumer in self._graph.consumers[stage]:
            if consumer in self.unfinished:
                self._open_stream(stage, consumer)
        node = self.nodes[stage] = self._node_for(stage, inputs, items, stream)
        node.start()  # The node calls `submit` for each stage request that it needs.

    def _spoken_inputs(self, stage: str) -> Collection[str]:
        """Return the inputs whose markup must be removed. Most stages follow no language model."""
        if stage not in self._graph.may_be_spoken:
            return ()
        return spoken_inputs(self._graph, stage, self._stages)

    def _check_arguments(self, stage: str, inputs: Values, items: Items, stream: Incoming) -> None:
        """Drop the defaults that inputs override, and raise if the stage would refuse the rest."""
        view, params = self._stages[stage], self._request.params[stage]
        if view.options.seeded and inputs.get("seed") is None:
            inputs.pop("seed", None)
        names: Collection[str] = [*inputs, stream.input] if stream else inputs
        if params:
            for name in names:
                if name in self._request.given.get(stage, ()):
                    problem = f"{name!r} is given as a parameter and as an input"
                    raise InvalidRequest(f"stage {stage!r}: {problem}", stage=stage)
                params.pop(name, None)
            names = [*names, *params]
        try:
            view.options.check_present(names, view.signature)
            if stage in self._graph.mapped and items is None and not stream:
                raise InvalidRequest(f"there is no {self._graph.streamed[stage].edge.source}")
        except InvalidRequest as error:
            causes = "".join(f" ({warning})" for warning in self._warnings)
            raise InvalidRequest(f"stage {stage!r}: {error}{causes}", stage=stage) from None
        view.check_accepts(self._request.number, params)

    def _node_for(self, stage: str, inputs: Values, items: Items, stream: Incoming) -> Node:
        params = self._request.params[stage]
        if stage in (known := self._request.turn.known):
            return KnownNode(self, stage, known[stage])
        if stage in self._graph.mapped:
            streams = stream or self._streams.fed_by(stage)
            return MapNode(
                self,
                stage,
                inputs,
                params,
                view=self._stages[stage],
                items=stream or items or [],
                keeps_outputs=not streams or self._output_is_read(stage),
                has_listener=self._subscription is not None,
            )
        if stream:
            return ConsumerNode(self, stage, inputs, params, stream=stream)
        return CallNode(self, stage, inputs, params)

    def submit(self, stage: str, item: int | None, inputs: Values, params: Values) -> None:
        """Send one stage request, for a node. The message says which results will be read."""
        request, subscription = self._request, self._subscription
        is_map_item = item is not None  # Then the map, not the stage, reads and feeds any streams.
        piped = bool(self._streams and not is_map_item and self._streams.fed_by(stage))
        incoming = self._streams.get(stage) if self._streams and not is_map_item else None
        keep_items = subscription is None or subscription.keep_items or is_map_item
        message = messages.Submit(
            id=next(ids),
            inputs=inputs,
            params=params,
            stream=piped or (subscription is not None and stage in subscription.streamed),
            priority=request.priority,
            keep_items=keep_items or self._is_awaited(stage),
            timed=self._observing,
            followed=not self.unfinished.isdisjoint(self._graph.after[stage]),
            piped=piped,
            output_wanted=not piped or self._output_is_read(stage),
            inlet=incoming.input if incoming else None,
            tenant=request.tenant,
            cache_salt=request.cache_salt,
            seeded_calls=self._graph.seeded_calls[stage],
        )
        if item is not None and subscription and self._observing and stage in subscription.streamed:
            self.act(NotifyCaller(ItemBegan(stage, item, inputs)))
        self.actions.append(SendToStage(stage, item, message))

    def _is_awaited(self, stage: str) -> bool:
        """Return whether a later stage reads the finished output, and not just its stream."""
        graph = self._graph
        return any(stage in graph.awaited[s] for s in graph.after[stage] if s in self.unfinished)

    def _output_is_read(self, stage: str) -> bool:
        return stage in self._request.outputs or self._is_awaited(stage)

    # A running stage's events, on their way to the caller and to streams.

    def act(self, action: Action) -> None:
        if not self.finished:
            self.actions.append(action)

    def show(self, stage: str, event: StageEvent, ack: Ack | None) -> None:
        """Give an event to the caller alone."""
        if self._subscription:
            self.act(NotifyCaller(structs.replace(event, stage=stage), ack))

    def publish_event(self, stage: str, event: StageEvent, ack: Ack | None) -> None:
        """Give an event to the caller and to the stage's consumers."""
        if self._streams is NO_STREAMS or not self._graph.consumers[stage]:
            self.show(stage, event, ack)
            return
        options = self._stages[stage].options
        values = self._streams.values_of_event(stage, options, event)
        waits_for_caller = self._subscription is not None and options.waits_for_caller
        ack = after_all(len(values) + waits_for_caller, ack)
        self.show(stage, event, ack if waits_for_caller else None)
        self._streams.put(values, ack)

    def publish_item(
        self, item: ItemDone, warnings: list[str], on_used: Ack, on_shown: Ack | None
    ) -> None:
        """Publish one output of a map. `on_used` is called once the consumers have used it, and
        `on_shown` once the caller has taken it."""
        self._warnings += [f"item {item.item}: stage {item.stage!r}: {each}" for each in warnings]
        if self._subscription:
            self.act(NotifyCaller(item, on_shown))
        values = self._streams.values_of_output(item.stage, item.output)
        self._streams.put(values, after_all(len(values), on_used))

    def _open_stream(self, producer: str, consumer: str) -> None:
        if self._streams is NO_STREAMS:
            self._streams = Streams(self._on_chunks, self.fail_stage)
        on_buffer = partial(self._on_buffer, producer)
        source = self._graph.streamed[consumer]
        spoken = source.input in self._spoken_inputs(consumer)
        self._streams[consumer] = Stream(source, on_buffer, spoken)

    def _overflows(self, producer: str) -> bool:
        return any(stream.overflows for stream in self._streams.fed_by(producer).values())

    def _on_chunks(self, consumer: str) -> None:
        if node := self.nodes.get(consumer):
            node.feed()
        else:
            self._start_if_ready(consumer)

    def _on_buffer(self, producer: str, size: int) -> None:
        self.act(AdjustBacklog(producer, size))
        if self._overflows(producer):
            self.act(StartStallTimer(producer))

    # Ending a stage.

    def complete(self, stage: str, output: Any, done: Done) -> None:
        """Take a stage's output. `done` has its statistics, warnings and settled parameters."""
        del self.nodes[stage]
        self._values[stage] = output
        self._add_stats(stage, done.stats)
        self._request.params[stage] |= done.params
        for warning in done.warnings:
            self._warnings.append(f"stage {stage!r}: {warning}")
        if len(self.unfinished) > 1 and (size := size_of(output)) >= MIN_COUNTED_BYTES:
            self.act(AdjustBacklog(stage, size))
        if self._subscription:
            params = self._request.params[stage]
            self.act(NotifyCaller(StageDone(stage, output, done.stats, params)))
        self._end_stage(stage, "done")

    def skip(self, stage: str) -> None:
        self.nodes.pop(stage, None)
        self._skipped.append(stage)
        self._end_stage(stage, "skipped")

    def fail_stage(self, stage: str, error: OmniError) -> None:
        """Stop a stage. The request goes on without it if the stage is `optional`."""
        if stage not in self.unfinished:
            return
        error = renamed(error, self._stages[stage].name, stage)
        self._cancel(stage, type(error).__name__)
        if self._request.config.stages[stage].optional:
            self._warnings.append(str(error))
            self._end_stage(stage, "failed", error)
            return
        if self._observing:
            self.act(NotifyCaller(StageEnded(stage, "failed", error)))
        self.fail(error)

    def _cancel(self, stage: str, outcome: str) -> None:
        if node := self.nodes.pop(stage, None):
            node.cancel(outcome)

    def _end_stage(self, stage: str, outcome: str, error: OmniError | None = None) -> None:
        """Start what waited for a stage, or finish the request after its last stage."""
        self.unfinished.remove(stage)
        if self._observing:
            self.act(NotifyCaller(StageEnded(stage, outcome, error)))
        if self._streams:
            self._end_streams(self._streams, stage, error)
        if self.unfinished:
            for follower in self._graph.after[stage]:
                self._start_if_ready(follower)
        elif not self.finished:
            request, values = self._request, self._values
            result = Result(
                request_id=request.id,
                seed=request.seed,
                outputs={name: values[name] for name in request.outputs if name in values},
                stats=self._stats,
                params=request.params,
                warnings=self._warnings,
                skipped=self._skipped,
            )
            self._finish(result)

    def _end_streams(self, streams: Streams, stage: str, error: OmniError | None) -> None:
        """End a stage's outgoing streams, and stop a producer that worked only for this stage."""
        if error:
            streams.fail(stage, error)
        else:
            streams.end(stage, None if stage in self._graph.mapped else self._values.get(stage))
        if stream := streams.pop(stage, None):
            producer = stream.reference.origin
            unread = self.unfinished.isdisjoint(self._graph.after[producer])
            if unread and producer in self.nodes and producer not in self._request.outputs:
                self._cancel(producer, "done")
                self._end_stage(producer, "done")
            stream.close()

    def _finish(self, outcome: Outcome) -> None:
        while self.nodes:
            self._cancel(next(iter(self.nodes)), type(outcome).__name__)
        self.actions.append(Finish(outcome))
        self.finished = True
        self.unfinished.clear()
        self._subscription = None
        if self._streams:
            self._streams.clear()
        # An unread event can keep this object alive, and `_streams` refers back to it.
        self._values, self._streams = {}, NO_STREAMS
