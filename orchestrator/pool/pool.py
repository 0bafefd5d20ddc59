"""A stage as a request sees it: a line in front of its replicas, and another try after a death."""

import asyncio
import time
from collections.abc import Callable, Mapping, Sized
from functools import partial
from typing import Any

from msgspec import structs

from ...stages.client import Report
from ...stages.options.common import StageOptions
from ...stages.options.lora import scales
from ...stages.queue import FairQueue, TenantShares
from ...stages.types import STAGE_TYPES
from ...transport.errors import InvalidRequest, StageAsleep, StageDied, StageError, copy_of, unknown
from ...transport.messages import Done, Dropped, Emit, Failed, Ready, Signature, Stepped, Taken
from ...transport.values.references import opened
from ..faults import reported
from ..observe.timeline import Timeline
from ..replicas.desired_state import TAGS, DesiredState
from ..replicas.replica import Replica
from ..replicas.replica_set import ReplicaSet
from ..replicas.threads import ThreadShares
from ..results import Failure
from .backlog import Backlog, rank
from .backpressure import credit
from .routing import cheapest, for_suspect
from .stage_request import MAX_REPLAY_BYTES, Owner, StageRequest


class StagePool:
    ready: Ready  # from the replica that was last to be ready
    signature: Signature

    def __init__(
        self,
        name: str,
        options: StageOptions,
        threads: ThreadShares,
        followed: bool,
        entrance: Sized,
        on_change: Callable[["StagePool", Failure | None], None],
    ) -> None:
        self.name = name
        self.options = options
        self.desired = DesiredState(options)
        self.seals = followed
        self._opens_output = _may_look(options, "output")
        self._opens_inputs = _may_look(options, "batch_hint")
        self.timeline: Timeline | None = None
        self.on_step: Callable[[int, float], None] | None = None  # its batch size and seconds
        self.replica_set = ReplicaSet(name, options, threads, self)
        self.replicas = self.replica_set.replicas
        self._on_change = on_change
        self._entrance = entrance
        self._shares = TenantShares()  # of the requests at its replicas
        self._line: FairQueue[StageRequest] = FairQueue(self._shares)
        # After one death, the likely cause is elsewhere, and its requests are batched as ever.
        # After two, or before a last try, each runs alone, so that the cause fails by itself.
        self._suspects: FairQueue[StageRequest] = FairQueue()
        self._suspect_at = max(1, min(2, options.retries))
        self.backlog = Backlog()
        self._maps: set[Owner | None] = set()  # the requests whose `each` items have begun here
        self._map_ended: asyncio.Event | None = None  # while `finish_maps` waits
        self._dispatching = False
        self._ranked = False  # some request has had a priority

    @property
    def capacity(self) -> int:
        return (len(self.replicas) or self.options.replicas) * self.options.max_batch_size

    def census(self) -> tuple[int, int]:
        """Of timed requests, how many wait and how many run. A step is reported once it is over,
        so in a replica's first step, one request counts as running."""
        held = [replica.requests.values() for replica in self.replicas if replica.requests]
        running = sum(max(1, sum(visit.stepped for visit in requests)) for requests in held)
        return len(self._line) + len(self._suspects) + sum(map(len, held)) - running, running

    def output(self, done: Done) -> Any:
        """Build the stage type's output. Raises StageError if the engine's fields do not fit."""
        try:
            return self.options.output(opened(done.output) if self._opens_output else done.output)
        except Exception as error:
            message = f"stage {self.name!r}: malformed output: {type(error).__name__}: {error}"
            raise StageError(message, stage=self.name) from error

    def check_open(self, number: int, params: Mapping[str, Any]) -> None:
        """Raises if the stage turns away the request with this number and these parameters."""
        if number > self.desired.refuses_from:
            still = " and ".join(tag for tag in TAGS if tag in self.desired.asleep)
            how = f"asleep ({still}): call wake_up" if still else "going to sleep"
            raise StageAsleep(f"stage {self.name!r} is {how}", stage=self.name)
        if (chosen := params.get("lora")) is not None and self.ready.takes_lora:
            try:
                names = scales(chosen)
            except InvalidRequest as error:
                raise InvalidRequest(f"stage {self.name!r}: {error}", stage=self.name) from None
            for name in names:
                self.check_lora(name)

    def check_lora(self, name: str) -> None:
        if not isinstance(name, str) or name not in self.desired.loras:
            problem = unknown("adapter", name, self.desired.loras)
            raise InvalidRequest(f"stage {self.name!r}: lora: {problem}", stage=self.name)

    def submit(self, visit: StageRequest) -> None:
        if visit.priority:
            self._ranked = True
        if len(self.replicas) == 1 and not (self._line.size or self._suspects.size):  # mostly
            (replica,) = self.replicas
            restricted = self.backlog.full or self._map_ended
            if replica.load < 2 * self.options.max_batch_size and replica.usable and not restricted:
                self._send(visit, replica, alone=False)
                return
        self._line.add(visit.id, visit, visit.priority, visit.tenant)
        self.dispatch()

    def cancel(self, visit: StageRequest) -> None:
        if visit.replica is not None:
            self._shares.release(visit.tenant)
            visit.replica.abort(visit)
        else:
            self._line_of(visit).discard(visit.id, visit.priority, visit.tenant)
        if visit.victims:
            self._excuse_victims(visit)  # nobody will learn whether it was the cause
            self.dispatch()

    def _fail(self, visit: StageRequest, error: Exception) -> None:
        self.cancel(visit)
        visit.visitor.on_error(self.name, reported(error, self.name))

    async def finish_maps(self) -> None:
        """Return once no `each` map is partly done, so that a change cannot split its items.
        Meanwhile, only the items of those maps are dispatched."""
        self._map_ended = asyncio.Event()
        try:
            while self._maps:
                self._map_ended.clear()
                await self._map_ended.wait()
        finally:
            self._map_ended = None

    def end_map(self, request: Owner) -> None:
        self._maps.discard(request)
        if self._map_ended:
            self._map_ended.set()

    def is_paused(self, visit: StageRequest) -> bool:
        """Whether a visit waits for its reader. A model drops its previews instead, unless a later
        stage reads its stream."""
        waits = self.options.waits_for_caller or visit.piped
        return waits and visit.paused and visit.replica is not None

    def is_blocked_by(self, request: Owner) -> bool:
        """Whether other requests wait for something that `request` holds."""
        others_in_line = any(v.owner is not request for v in (*self._line, *self._suspects))
        if self._entrance or (
            others_in_line and self.backlog.full and request in self.backlog.holders
        ):
            return True
        for replica in self.replicas:
            requests = sorted(
                replica.requests.values(), key=lambda v: (not v.paused, not v.has_started)
            )
            # A replica may have fewer capacity than max_batch_size, which shows as silence.
            silent = time.monotonic() - replica.active_at >= self.options.stall_timeout
            for index, visit in enumerate(requests):
                placed = visit.has_started or index < self.options.max_batch_size
                if placed and visit.owner is request:
                    first = 0 if silent else self.options.max_batch_size
                    waiting = (v for v in requests[first:] if not self.is_paused(v))
                    if others_in_line or any(v.owner is not request for v in waiting):
                        return True
                    break
        return False

    def _line_of(self, visit: StageRequest) -> FairQueue[StageRequest]:
        return self._suspects if len(visit.victims) >= self._suspect_at else self._line

    def dispatch(self) -> None:
        if not self._dispatching:  # a failure that is reported from here can come back here
            self._dispatching = True
            try:
                while (self._line or self._suspects) and self._dispatch_one():
                    pass
            finally:
                self._dispatching = False

    def _dispatch_one(self) -> bool:
        usable = [replica for replica in self.replicas if replica.usable]
        if not usable:
            if any(replica.state != "failed" for replica in self.replicas):
                return False
            message = f"stage {self.name!r} is down: {self.replicas[0].last_error}"
            visit = (self._suspects or self._line).pop()
            visit.visitor.on_error(self.name, StageDied(message, stage=self.name))
            return True
        if self._suspects:
            replica = for_suspect(self._suspects.first(), usable)
            if not replica.load:
                self._send(self._suspects.pop(), replica, alone=True)
                return True
            usable.remove(replica)  # it is left to empty
        return bool(self._line.size) and self._dispatch_from_line(usable)

    def _dispatch_from_line(self, usable: list[Replica]) -> bool:
        restricted = self.backlog.full or self._map_ended
        visit = self._first_exempt() if restricted else self._line.first()
        if visit is None:
            return False
        batch = self.options.max_batch_size
        spare = self._shares.gets_spare(visit.tenant, 2 * batch * len(usable))
        try:
            if len(self.replicas) > 1 and visit.hint is None:
                inputs = opened(visit.inputs) if self._opens_inputs else visit.inputs
                visit.hint = self.options.batch_hint(inputs, visit.params)
            chosen = cheapest(visit, usable, batch, spare=spare, ranked=self._ranked)
        except Exception as error:
            self._fail(visit, error)
            return True
        if chosen is None:
            return False
        if restricted:
            self._line.discard(visit.id, visit.priority, visit.tenant)
        else:
            self._line.pop()
        self._send(visit, chosen, alone=False)
        return True

    def _first_exempt(self) -> StageRequest | None:
        """Return the first visit that may pass while the backlog is full or maps are finishing."""
        ahead = None if self._map_ended else self.backlog.first_rank()
        for visit in self._line:
            if visit.owner is None or visit.owner in self._maps:
                return visit
            if ahead and (rank(visit.owner) <= ahead or not visit.owner.waits_for_backlog()):
                return visit
        return None

    def _send(self, visit: StageRequest, replica: Replica, *, alone: bool) -> None:
        if visit.tokens and visit.epoch != self.desired.epoch:
            message = (
                f"stage {self.name!r}: its replica died, and the model has changed since, so the "
                "text that was streamed cannot go on"
            )
            visit.visitor.on_error(self.name, StageDied(message, stage=self.name))
            return
        if visit.supply and visit.victims and not visit.supply.rewind():
            message = (
                f"stage {self.name!r}: its replica died after over {MAX_REPLAY_BYTES >> 20} MiB of "
                "its streamed input, which is more than is kept for another attempt"
            )
            visit.visitor.on_error(self.name, StageDied(message, stage=self.name))
            return
        visit.epoch = self.desired.epoch
        try:
            if visit.shared:
                visit.shared.send_to(replica.client)
            replica.send(visit, alone)
        except Exception as error:
            visit.visitor.on_error(self.name, reported(error, self.name))
        else:
            self._shares.take(visit.tenant)
            if visit.is_item:
                self._maps.add(visit.owner)
            visit.waited = time.perf_counter() - visit.arrived
            if visit.supply:
                self.supply(visit)

    def supply(self, visit: StageRequest) -> None:
        """Sends what is new of its streamed input, if it is at a replica."""
        if visit.supply and visit.replica:
            try:
                visit.supply.send(visit.id, visit.replica.client)
            except Exception as error:
                self._fail(visit, error)

    def on_message(self, replica: Replica, visit: StageRequest | None, message: Report) -> None:
        if visit is not None and visit.replica is None:  # the message has ended its attempt
            self._shares.release(visit.tenant)
        try:
            if isinstance(message, Done) and visit is not None:
                stats = message.stats
                structs.force_setattr(stats, "queue_s", stats.queue_s + visit.waited)
                visit.visitor.on_done(self.name, message)
            elif isinstance(message, Stepped):
                self._on_step(replica, message)
            elif visit is None:
                pass
            elif isinstance(message, Emit):
                self._on_emit(visit, message)
                return
            elif isinstance(message, Failed):
                visit.visitor.on_error(self.name, replica.client.error(message.fault))
            elif isinstance(message, Dropped):  # it ran out of memory, and starts over
                visit.crowd = message.crowd
                self._send(visit, replica, alone=len(visit.victims) >= self._suspect_at)
            elif isinstance(message, Taken) and visit.supply and visit.owner:
                visit.owner.read_at = time.monotonic()
                visit.supply.stream.used(message.count)
        except Exception as error:
            if visit is None:
                reported(error, self.name)
            elif visit.owner:
                visit.owner.crash(error)
            else:
                self._fail(visit, error)
        if self._line.size or self._suspects.size:
            self.dispatch()

    def _on_emit(self, visit: StageRequest, emit: Emit) -> None:
        mark = visit.mark = emit.mark
        visit.tokens += emit.tokens
        on_read = partial(credit, visit, mark.cost) if mark.cost else None
        if visit.owner and self.is_paused(visit):
            visit.owner.on_pause(self.name)
        visit.visitor.on_event(self.name, emit.event, on_read)

    def _on_step(self, replica: Replica, step: Stepped) -> None:
        for id in step.ids:
            if (visit := replica.requests.get(id)) is not None:
                visit.stepped = True
        if self.on_step:
            self.on_step(len(step.ids), step.ended - step.began)
        if self.timeline:
            self.timeline.step(self.name, replica.index, step)

    def on_ready(self, replica: Replica) -> None:
        assert replica.ready is not None
        self.ready, self.signature = replica.ready, replica.ready.signature
        self._on_change(self, None)
        self.dispatch()

    def on_removed(self) -> None:
        self._on_change(self, None)
        self.dispatch()

    def on_death(self, replica: Replica, lost: list[StageRequest], failure: Failure) -> None:
        spent = []
        for visit in reversed(lost):
            self._shares.release(visit.tenant)
            visit.replica = None
            visit.victims += (replica,)
            if len(visit.victims) > self.options.retries:
                spent.append(visit)
            else:
                self._line_of(visit).add(visit.id, visit, visit.priority, visit.tenant, front=True)
        for visit in lost:
            if visit.supply and visit not in spent:
                visit.supply.stream.on_reader_lost()
        for visit in reversed(spent):
            self._excuse_victims(visit)
            message = str(failure.error)
            if self.options.retries:
                message = (
                    f"the request is the likely cause of {len(visit.victims)} deaths, "
                    f"the last with no other request there: {message}"
                )
            visit.visitor.on_error(self.name, copy_of(failure.error, message))
        self._on_change(self, failure)
        self.dispatch()

    def _excuse_victims(self, visit: StageRequest) -> None:
        for replica in visit.victims:
            replica.policy.clear()

    def close(self) -> None:
        self.replica_set.close()


def _may_look(options: StageOptions, method: str) -> bool:
    """Whether another package's method would be given values, which it expects to be open."""
    kind = type(options)
    return kind not in STAGE_TYPES.values() and getattr(kind, method) != getattr(
        StageOptions, method
    )
