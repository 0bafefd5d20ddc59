"""The calls that a function makes to other stages, through the handles of its `calls`.

Each call is a stage request of its own, so it is queued, batched and retried like any other. It
skips admission, as its request is already in the graph. workers/function/handles.py is the other
end."""

import asyncio
import hashlib
import time
from collections import Counter, deque
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, Protocol

from msgspec import structs

from ...stages.client import ids
from ...stages.options.common import check_names
from ...stages.options.outputs import shape_of
from ...transport.errors import InvalidRequest, OmniError, StageError, renamed
from ...transport.messages import (
    CALL_WINDOW,
    CallCredit,
    CallEmit,
    CallRaised,
    CallReturned,
    CancelCall,
    Done,
    Fault,
    FromCaller,
    StageEvent,
    StartCall,
    Submit,
    ToCaller,
    name_of_error,
)
from ...transport.values.copying import size_of
from ..config.arguments import CheckedRequest
from ..results import CallDone
from .backpressure import is_blocked_by, stalled
from .faults import reported
from .pool import StagePool
from .stage_request import StageRequest

_MIN_EVENT_BYTES = 1024  # So that a window holds at most 65,536 events.
Ack = Callable[[], None]


class Scope(Protocol):
    """The `RequestRunner` that calls belong to, at any depth."""

    request: CheckedRequest

    @property
    def pools(self) -> Mapping[str, StagePool]: ...

    def watches(self, stage: str) -> bool:
        """Return whether the request's caller wants this stage's events."""

    def number_call(self, stage: str) -> int:
        """Count a call to a stage, and return how many the request had made before."""

    def submit_call(self, call: StageRequest, caller: StageRequest) -> None: ...
    def on_call_event(self, event: StageEvent, ack: Ack | None) -> None: ...
    def on_call_done(self, done: CallDone, warnings: list[str]) -> None: ...


class Calls:
    """The calls of one attempt of one function. Their seeds derive from `seed`."""

    def __init__(self, scope: Scope, caller: StageRequest, seed: int) -> None:
        self.scope, self.caller = scope, caller
        self.open: dict[int, Call] = {}  # By the function's own numbers for them.
        self._seed = seed
        self._uses = Counter[tuple[str, int]]()  # By callee and digest of the arguments.
        self._count = 0

    def on_message(self, message: FromCaller) -> None:
        if type(message) is StartCall:
            self._start(message)
        elif call := self.open.get(message.call):
            if isinstance(message, CancelCall):
                call.cancel()
            elif isinstance(message, CallCredit):
                call.on_credit(message.cost)

    def _start(self, start: StartCall) -> None:
        caller, self._count = self.caller, self._count + 1
        pool = self.scope.pools[caller.stage]
        if self._count > (limit := pool.options.call_limit):
            # The function could catch an error from its handle, and go on calling for ever.
            message = f"stage {caller.stage!r}: it made more than its max_calls of {limit} calls"
            pool.fail(caller, StageError(message, stage=caller.stage))
            return
        call = self.open[start.call] = Call(self, start, self._seed_for(start))
        try:
            call.submit(start.arguments)
        except Exception as error:
            call.fail(reported(error, start.stage))

    def _seed_for(self, start: StartCall) -> int:
        """Return a seed that does not depend on the order in which different calls are made."""
        if start.stage not in self.caller.message.seeded_calls:
            return 0
        self._uses[use := (start.stage, start.digest)] += 1
        source = self._seed, self.caller.stage, self.caller.item, use, self._uses[use]
        return int.from_bytes(hashlib.sha256(repr(source).encode()).digest()[:4])

    def send(self, message: ToCaller) -> None:
        if replica := self.caller.replica:
            replica.client.send(message)

    def close(self) -> None:
        """Stop the calls that are still open, because the function has ended or died."""
        for call in list(self.open.values()):
            call.cancel()


class Call:
    """One call, and the `RequestOwner` of its stage request.

    The callee's events go to the function if it streams, and to the request's caller if that
    watches. The function may leave CALL_WINDOW of them unread, so that it can await other calls
    meanwhile. After that, the callee pauses as it would for any other reader."""

    def __init__(self, calls: Calls, start: StartCall, seed: int) -> None:
        self._calls, self._scope = calls, calls.scope
        self._id, self._key, self._stage = start.id, start.call, start.stage
        self._streams, self._seed = start.stream, seed
        self._pool = self._scope.pools[start.stage]
        self._request: StageRequest | None = None
        self._index = self._scope.number_call(start.stage)
        self._cost = self._credit = 0  # Of the events that the function was sent, and has read.
        self._unacknowledged: deque[Ack] = deque()
        self._read_at = 0.0
        self.number, self.priority = self._scope.request.number, self._scope.request.priority
        self.affinity: dict[str, int] = {}

    def submit(self, arguments: dict[str, Any]) -> None:
        request, stage, signature = self._scope.request, self._stage, self._pool.signature
        options = request.config.stages[stage]
        params, inputs = {**options.defaults, **request.given.get(stage, {})}, {}
        for name, value in arguments.items():
            if name in params or options.is_parameter(name, signature):
                params[name] = value
            else:
                inputs[name] = value
        if options.seeded and params.get("seed") is None:
            params["seed"] = self._seed
        try:
            check_names(arguments, signature)
            options.check_present([*params, *inputs], signature)
        except InvalidRequest as error:
            raise InvalidRequest(f"stage {stage!r}: {error}", stage=stage) from None
        self._pool.check_accepts(self.number, params)
        message = Submit(
            id=next(ids),
            inputs=inputs,
            params=params,
            stream=self._streams or self._scope.watches(stage),
            priority=request.priority,
            keep_items=not self._streams,
            timed=self._calls.caller.message.timed,
            followed=True,
            tenant=request.tenant,
            cache_salt=request.cache_salt,
            called=True,
            seeded_calls=request.config.graph.seeded_calls[stage],
        )
        self._request = StageRequest(
            id=message.id, owner=self, stage=stage, message=message, arrived=time.perf_counter()
        )
        self._scope.submit_call(self._request, self._calls.caller)

    def cancel(self) -> None:
        if request := self._end("Aborted"):
            self._pool.cancel(request)

    def fail(self, error: OmniError) -> None:
        self._end(type(error).__name__)
        error = renamed(error, self._pool.name, self._stage)
        fault = Fault(name_of_error(error), str(error), error.traceback)
        self._calls.send(CallRaised(self._id, self._key, fault, error.stage))

    def _end(self, outcome: str) -> StageRequest | None:
        self._calls.open.pop(self._key, None)
        request, self._request = self._request, None
        if request:
            request.end(outcome)
        return request

    # Reports from the callee's pool.

    def on_done(self, call: StageRequest, output: Any, done: Done) -> None:
        params, shape = call.message.params | done.params, shape_of(output)
        fields = structs.asdict(output)
        self._calls.send(
            CallReturned(self._id, self._key, self._stage, shape, fields, done.stats, params)
        )
        self._end("done")
        caller = self._calls.caller.stage
        self._scope.on_call_done(
            CallDone(self._stage, self._index, caller, output, done.stats, params), done.warnings
        )

    def on_error(self, call: StageRequest, error: OmniError) -> None:
        self.fail(error)

    def on_event(self, call: StageRequest, event: StageEvent, cost: int) -> None:
        event = structs.replace(event, stage=self._stage)
        ack = partial(self._grant_credit, call, cost) if cost else None
        if self._streams:
            self._cost += max(size_of(event), _MIN_EVENT_BYTES)
            try:
                self._calls.send(CallEmit(self._id, self._key, event, self._cost))
            except OmniError as error:  # The event is over the function's `max_payload`.
                self._pool.fail(call, error)
                return
            ack = ack and partial(self._once_read, ack)
        if self._scope.watches(self._stage):
            self._scope.on_call_event(structs.replace(event, call=self._index), ack)
        elif ack:
            ack()

    def _once_read(self, ack: Ack) -> None:
        self._unacknowledged.append(ack)
        self.on_credit(self._credit)

    def on_credit(self, cost: int) -> None:
        """The function has read its events up to `cost`."""
        self._credit = cost
        while self._unacknowledged and self._cost - cost < CALL_WINDOW:
            self._unacknowledged.popleft()()

    def _grant_credit(self, call: StageRequest, cost: int) -> None:
        self._read_at = time.monotonic()
        call.grant_credit(cost)

    def on_pause(self, stage: str) -> None:
        self._read_at = time.monotonic()
        if self._request and not self._request.timer:
            self._check_stall(self._request)

    def _check_stall(self, call: StageRequest) -> None:
        """Fail a call that nobody has read for its stage's `stall_timeout`, if others wait."""
        pool, limit = self._pool, self._pool.options.stall_timeout
        left, call.timer = self._read_at + limit - time.monotonic(), None
        if not pool.is_paused(call):
            return
        if left <= 0 and is_blocked_by(pool, self):
            pool.fail(call, stalled(self._stage, limit))
        else:
            loop = asyncio.get_running_loop()
            call.timer = loop.call_later(left if left > 0 else limit, self._check_stall, call)

    def on_call(self, call: StageRequest, message: FromCaller) -> None:
        call.calls = call.calls or Calls(self._scope, call, self._seed)
        call.calls.on_message(message)

    def on_taken(self, call: StageRequest, count: int) -> None:
        """A call has no streamed input."""

    def on_requeued(self, call: StageRequest) -> None:
        """A call has no streamed input."""

    def can_be_held_back(self) -> bool:
        return False
