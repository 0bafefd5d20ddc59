"""Performs the actions of one request's state machine, and feeds the outcomes back to it."""

import asyncio
import time
from collections import Counter
from collections.abc import Callable
from functools import partial
from typing import Any, Protocol

from msgspec import structs

from ...stages.options.lora import AT_START, scales
from ...transport.errors import Aborted, DeadlineExceeded, OmniError, StageError
from ...transport.messages import Chunk, Done, FromCaller, StageDone, StageEvent, TextDelta
from ...transport.values.copying import snapshot
from ...transport.values.references import dereference
from ..config.arguments import CheckedRequest
from ..pool.backpressure import is_blocked_by, stalled
from ..pool.calls import Calls
from ..pool.faults import reported
from ..pool.hooks import hook_request
from ..pool.pool import StagePool
from ..pool.stage_request import StageRequest
from ..results import CallDone, ItemDone, Outcome, Result
from ..timeline import RequestTrace, Timeline
from . import actions
from .admission import Admission
from .state import RequestState, Subscription

_NO_POOLS: frozenset[StagePool] = frozenset()


class PipelineView(Protocol):
    """The parts of the running pipeline that a request uses."""

    pools: dict[str, StagePool]
    hooks: dict[str, StagePool]
    admission: "Admission[RequestRunner]"
    timeline: Timeline | None

    def send(self, call: StageRequest) -> None: ...


class RequestRunner:
    """One request, from its submission until `on_end` gets its Result or its error, exactly once.

    Everything happens in callbacks, so a hand-off between stages costs no task switch. Every input
    passes through `_apply`, which turns any exception into this request's error. A `call` here is a
    `StageRequest`: one call of one stage."""

    _call_counts: Counter[str] | None = None  # The calls made to each stage.

    def __init__(
        self,
        request: CheckedRequest,
        pipeline: PipelineView,
        subscription: Subscription | None,
        on_end: Callable[[Outcome], None],
    ) -> None:
        self.request = request
        self.id = request.id
        self.number = request.number
        self.priority = request.priority
        self.tenant = request.tenant
        self.affinity = request.turn.affinity
        self._read_at = 0.0
        self._pipeline = pipeline
        self._subscription = subscription
        self._resolves = not (subscription and subscription.observing)
        self._on_end: Callable[[Outcome], None] | None = on_end
        self._arrived = time.perf_counter()
        self._started = self._performing = False
        self._backlogs: frozenset[StagePool] = _NO_POOLS  # in which it holds bytes
        self._crash: OmniError | None = None
        self._progressed: asyncio.Event | None = None
        self._trace: RequestTrace | None = None
        # The deadline's timer is under None, and a paused stage's stall timer under its name.
        self._timers: dict[str | None, asyncio.TimerHandle] = {}
        if pipeline.timeline and pipeline.timeline.recording:
            self._trace = RequestTrace(pipeline.timeline, request.id, self._arrived)
        if (timeout := request.timeout) is not None:
            late = DeadlineExceeded(f"request {request.id!r} did not finish within {timeout:g} s")
            self._timers[None] = asyncio.get_running_loop().call_later(timeout, self.fail, late)

    def start(self) -> None:
        """Start the root stages."""
        # Created here, not in __init__, to keep queued requests cheap for the garbage collector.
        self._state = RequestState(self.request, self._pipeline.pools, self._subscription)
        self._running: dict[tuple[str, int | None], StageRequest] = {}
        self._started = True
        self._apply(self._state.start)

    def release(self) -> None:
        """Let the stages that a session has held back start."""
        turn = self.request.turn
        self.request.turn = structs.replace(turn, held=frozenset())
        if self._started:
            self._apply(self._state.start, turn.held)

    def abort(self) -> None:
        if self._on_end:
            self.fail(Aborted(f"request {self.id!r} was aborted"))

    def fail(self, error: OmniError) -> None:
        """End the request with `error`, unless it has ended."""
        if self._started:
            self._apply(self._state.fail, error)
        else:
            self._finish(error)

    # Reports from the stage pools. `RequestOwner` in pool/stage_request.py describes them.

    def on_event(self, call: StageRequest, event: StageEvent, cost: int) -> None:
        self._apply(self._state.on_event, call.stage, call.item, event, cost)

    def on_done(self, call: StageRequest, output: Any, done: Done) -> None:
        self._forget(call.stage, call.item, "done")
        self._apply(self._state.on_done, call.stage, call.item, output, done)

    def on_error(self, call: StageRequest, error: OmniError) -> None:
        self._forget(call.stage, call.item, type(error).__name__)
        self._apply(self._state.on_error, call.stage, call.item, error)

    def on_taken(self, call: StageRequest, count: int) -> None:
        self._read_at = time.monotonic()
        self._apply(self._state.on_taken, call.stage, count)

    def on_requeued(self, call: StageRequest) -> None:
        self._apply(self._state.on_requeued, call.stage)

    def on_pause(self, stage: str) -> None:
        self._apply(self._state.act, actions.StartStallTimer(stage))

    def on_call(self, call: StageRequest, message: FromCaller) -> None:
        call.calls = call.calls or Calls(self, call, self.request.seed)
        call.calls.on_message(message)

    def can_be_held_back(self) -> bool:
        return self._state.can_be_held_back()

    # From the calls that functions make. `Scope` in pool/calls.py describes these.

    @property
    def pools(self) -> dict[str, StagePool]:
        return self._pipeline.pools

    def watches(self, stage: str) -> bool:
        return self._subscription is not None and stage in self._subscription.streamed

    def number_call(self, stage: str) -> int:
        self._call_counts = self._call_counts or Counter()
        self._call_counts[stage] += 1
        return self._call_counts[stage] - 1

    def submit_call(self, call: StageRequest, caller: StageRequest) -> None:
        if self._trace and caller.span:
            call.span = self._trace.add_after(call.stage, call.id, call.arrived, [caller.span])
        self._pipeline.send(call)

    def on_call_event(self, event: StageEvent, ack: actions.Ack | None) -> None:
        self._apply(self._state.on_call_event, event, ack)

    def on_call_done(self, done: CallDone, warnings: list[str]) -> None:
        self._apply(self._state.on_call_done, done, warnings)

    # Actions.

    def _apply(self, handler: Callable[..., None], *args: Any) -> None:
        """Give the state one input, and perform the actions that follow from it.

        An action can cause another input at once, as when a stage is down. The state takes that
        input, and the outer call performs its actions, so that actions keep their order."""
        pending, outermost = self._state.actions, not self._performing
        self._performing = True
        try:
            handler(*args)
        except Exception as error:
            self._on_crash(error)
        if not outermost:
            return
        for action in pending:  # the list may grow meanwhile
            try:
                self._perform(action)
            except Exception as error:
                self._on_crash(error)
        pending.clear()
        self._performing = False
        if self._progressed:
            self._progressed.set()

    def _on_crash(self, error: Exception) -> None:
        self._crash = reported(error)
        self._state.fail(self._crash)

    def _perform(self, action: actions.Action) -> None:
        # The actions of every request and token come first, as `match` is slow with class patterns.
        if type(action) is actions.NotifyCaller:
            self._notify_caller(action)
        elif type(action) is actions.SendToStage:
            self._send_to_stage(action)
        elif type(action) is actions.Finish:
            self._finish(action.outcome)
        else:
            self._perform_other(action, self._pipeline.pools)

    def _perform_other(self, action: actions.Action, pools: dict[str, StagePool]) -> None:
        match action:
            case actions.GrantCredit(stage, item, cost):
                self._read_at = time.monotonic()
                if call := self._running.get((stage, item)):
                    call.grant_credit(cost)
            case actions.Feed(stage, chunks, ended) if (stage, None) in self._running:
                pools[stage].feed(self._running[stage, None], chunks, ended)
            case actions.Cancel(stage, item, outcome):
                if call := self._forget(stage, item, outcome):
                    (self._pipeline.hooks if call.is_hook else pools)[stage].cancel(call)
            case actions.CallHook(stage, option, value) if stage in self._state.nodes:
                hooks = self._pipeline.hooks[stage]
                inputs = {"option": option, "value": value}
                limit = pools[stage].options.step_timeout
                call = hook_request(self, stage, hooks, inputs=inputs, limit=limit)
                self._running[stage, None] = call
                hooks.submit(call)
            case actions.BeginMap(stage, inputs, params):
                pools[stage].maps.begin(self, inputs, params)
            case actions.EndMap(stage):
                pools[stage].maps.end(self)
            case actions.AdjustBacklog(stage, size):
                self._adjust_backlog(pools[stage], size)
            case actions.StartStallTimer(stage):
                self._read_at = time.monotonic()
                if stage not in self._timers:
                    self._check_stall_in(pools[stage].options.stall_timeout, stage)

    def _send_to_stage(self, action: actions.SendToStage) -> None:
        stage, item, message = action.stage, action.item, action.message
        pools = self._pipeline.pools
        if stage not in self._state.nodes:  # an earlier action has led to the stage's end
            return
        before = self.request.config.graph.before[stage]
        arrived = self._arrived if item is None and not before else time.perf_counter()
        call = self._running[stage, item] = StageRequest(
            id=message.id, owner=self, stage=stage, item=item, message=message, arrived=arrived
        )
        if self._trace:
            call.span = self._trace.add(stage, call.id, arrived, before)
            call.message = structs.replace(message, timed=True)
        self._pipeline.send(call)
        if message.inlet:  # a stream is under way, so no backlog holds this request back now
            for other in list(self._state.nodes):
                pools[other].dispatch()

    def _forget(self, stage: str, item: int | None, outcome: str) -> StageRequest | None:
        if call := self._running.pop((stage, item), None):
            call.end(outcome)
        return call

    def _notify_caller(self, action: actions.NotifyCaller) -> None:
        assert self._subscription is not None
        event = action.event
        if self._resolves and not isinstance(event, TextDelta):
            after = self.request.config.graph.after
            if isinstance(event, Chunk | ItemDone | StageDone) and after[event.stage]:
                event = snapshot(event)  # the caller may change it before a later stage reads it
            event = _resolved(event)
        on_read = partial(self._on_read, action.ack) if action.ack else self._on_read
        self._subscription.on_event(event, on_read)

    def _on_read(self, ack: actions.Ack | None = None) -> None:
        self._read_at = time.monotonic()
        if ack:
            self._apply(ack)

    def _adjust_backlog(self, pool: StagePool, size: int) -> None:
        self._backlogs |= {pool}
        replicas = sum(len(each.replicas) for each in self._pipeline.pools.values())
        pool.backlog.add(self, size, replicas)
        if size < 0:
            pool.dispatch()

    def _check_stall_in(self, seconds: float, stage: str) -> None:
        loop = asyncio.get_running_loop()
        self._timers[stage] = loop.call_later(seconds, self._apply, self._check_stall, stage)

    def _check_stall(self, stage: str) -> None:
        """Fail a stage that nobody has read for its `stall_timeout`, if other requests wait.

        A paused request keeps its batch slots, since it may hold state that cannot be rebuilt."""
        del self._timers[stage]
        pools = self._pipeline.pools
        own = (each for each in self._running.values() if each.stage == stage)
        if not (self._state.is_paused(stage) or any(map(pools[stage].is_paused, own))):
            return
        limit = pools[stage].options.stall_timeout
        if (left := self._read_at + limit - time.monotonic()) > 0:
            self._check_stall_in(left, stage)
        elif self._pipeline.admission.queued or any(is_blocked_by(p, self) for p in pools.values()):
            self._state.fail_stage(stage, stalled(stage, limit))
        else:
            self._check_stall_in(limit, stage)

    def _finish(self, outcome: Outcome) -> None:
        on_end, self._on_end = self._on_end, None
        if on_end is None:
            return
        if self._crash and isinstance(outcome, Result):  # one of the last actions has failed
            outcome = self._crash
        try:
            if self._resolves and isinstance(outcome, Result):
                outcome = _resolved(outcome)
            elif self._resolves and isinstance(outcome, OmniError):
                outputs, outcome.outputs = outcome.outputs, {}
                outcome.outputs = _resolved(outputs)
        except StageError as error:  # It must not hide the error of a request that had failed.
            outcome = error if isinstance(outcome, Result) else outcome
        try:
            on_end(outcome)
        except Exception as error:  # whatever ended this request may be serving others
            reported(error)
        finally:
            self._free(outcome)

    def _free(self, outcome: Outcome) -> None:
        self.request.inputs, self._subscription = {}, None
        while self._timers:
            self._timers.popitem()[1].cancel()
        if self._trace:
            self._trace.span.end("done" if isinstance(outcome, Result) else type(outcome).__name__)
        if self._progressed:
            self._progressed.set()
        for pool in self._backlogs:
            self._adjust_backlog(pool, -pool.backlog.holders.get(self, 0))
        self._pipeline.admission.remove(self)

    # Questions from control calls, which wait for the requests that were made before them.

    def _needs(self, stage: str) -> bool:
        stages = self._state.unfinished if self._started else self.request.params
        return self._on_end is not None and stage in self.request.config.graph.with_callees(stages)

    async def passed(self, stage: str) -> None:
        """Return once the request no longer needs `stage`."""
        self._progressed = self._progressed or asyncio.Event()
        while self._needs(stage):
            self._progressed.clear()
            await self._progressed.wait()

    def uses(self, stage: str, adapter: str) -> bool:
        """Return whether the request will use an adapter, as far as is known before it runs."""
        if not self._needs(stage):
            return False
        if any(stage in callees for callees in self.request.config.graph.callees.values()):
            return True  # A function may ask for any adapter.
        known, _ = self.request.config.graph.foreseen(stage, self.request.inputs)
        chosen = (self.request.params[stage] | known).get("lora")
        return adapter == AT_START if chosen is None else adapter in scales(chosen)


def _resolved(value: Any) -> Any:
    """Return `value` with its references to shared memory replaced by the values themselves."""
    try:
        return dereference(value)
    except Exception as error:  # such as no descriptors or memory left
        raise StageError(f"an output cannot be read: {type(error).__name__}: {error}") from error
