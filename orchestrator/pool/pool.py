"""One stage's queue: dispatches requests to its replicas, and retries them after a death."""

import time
from collections.abc import Awaitable, Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, Protocol

from msgspec import structs

from ...stages.options.common import StageOptions
from ...stages.options.lora import scales
from ...stages.queue import FairQueue, TenantShares
from ...transport.errors import InvalidRequest, StageAsleep, StageDied, StageError, copy_of, unknown
from ...transport.messages import Done, Emit, Failed, FromCaller, Ready, Signature, Stepped
from ...transport.values.references import dereference
from ..replicas.desired_state import TAGS, DesiredState
from ..replicas.replica import Ending, Replica
from ..replicas.replica_set import ReplicaSet
from ..replicas.threads import ThreadShares
from ..results import Failure
from .backlog import Backlog, rank
from .faults import reported
from .maps import Maps
from .routing import for_suspect, least_loaded
from .stage_request import CREDIT_STEP, MAX_REPLAY_BYTES, InputBuffer, StageRequest


class RunningRequest(Protocol):
    """A request in a pipeline, as a control call sees it. A `RequestRunner` is one."""

    async def passed(self, stage: str) -> None: ...
    def uses(self, stage: str, adapter: str) -> bool: ...


@dataclass(eq=False, kw_only=True)
class PoolUser:
    """One pipeline's use of a pool."""

    stage: str  # The pipeline's name for the stage.
    followed: bool  # Other stages read its outputs, which then pass through as references.
    reuses: bool  # The pipeline's result cache keeps its outputs.
    requests: Mapping[str, RunningRequest]
    on_change: Callable[[str, Failure | None], None]  # A replica is ready, was removed or has died.
    step_listeners: list[Callable[[str, int, Stepped], None]] = field(default_factory=list)


class StagePool:
    """A queue in front of one stage's replicas. A `request` here is a `StageRequest`. Unless it
    is cancelled, each ends with one call of `on_done` or `on_error` on its owner.

    `users` are the pipelines that have the stage. `name` and `options` are the first one's."""

    ready: Ready  # from the replica that was last to be ready
    signature: Signature

    def __init__(self, name: str, options: StageOptions, threads: ThreadShares) -> None:
        self.name = name
        self.options = options
        self.users: list[PoolUser] = []
        self.desired = DesiredState(options)
        self.replica_set = ReplicaSet(threads, self)
        self.replicas = self.replica_set.replicas
        self.backlog = Backlog()
        self.maps = Maps()
        self.keep_awake: Callable[[], Awaitable[None]] | None = None  # See idle.py.
        self._plugin_reads_output = _plugin_overrides(options, "output")
        self._plugin_reads_inputs = _plugin_overrides(options, "batch_hint")
        self._shares = TenantShares()  # of the requests at replicas
        self._queue: FairQueue[StageRequest] = FairQueue(self._shares)
        # A suspect is a request that may be killing replicas. It runs alone, so that it takes no
        # other with it. A request becomes one after two deaths, or for its last retry.
        self._suspects: FairQueue[StageRequest] = FairQueue()
        self._suspect_after = max(1, min(2, options.retries))
        self._dispatching = False
        self._ranked = False  # some request has had a priority

    @property
    def capacity(self) -> int:
        """The number of batch slots in all replicas."""
        return (len(self.replicas) or self.options.replicas) * self.options.max_batch_size

    @property
    def keeps_references(self) -> bool:
        return any(user.followed for user in self.users)

    @property
    def needs_identity(self) -> bool:
        return any(user.reuses for user in self.users)

    def queued(self) -> list[StageRequest]:
        return [*self._queue, *self._suspects]

    def is_paused(self, request: StageRequest) -> bool:
        """Return whether a request waits for its reader. A model drops its previews instead of
        waiting for the caller, but it does wait for a later stage."""
        waits = self.options.waits_for_caller or request.message.piped
        return waits and request.window_is_full and request.replica is not None

    def check_accepts(self, number: int, params: Mapping[str, Any]) -> None:
        """Raise if the stage sleeps for the request with this number, or lacks its adapters."""
        if number > self.desired.refuses_from:
            still = " and ".join(tag for tag in TAGS if tag in self.desired.asleep)
            how = f"asleep ({still}): call wake_up" if still else "going to sleep"
            raise StageAsleep(f"stage {self.name!r} is {how}", stage=self.name)
        if params and (chosen := params.get("lora")) is not None and self.ready.takes_lora:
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

    # From the request's owner.

    def submit(self, request: StageRequest) -> None:
        message = request.message
        if message.priority:
            self._ranked = True
        if message.inlet:
            request.input = InputBuffer(keeps_sent=self.options.retries > 0)
        if len(self.replicas) == 1 and not (self._queue.size or self._suspects.size):
            (replica,) = self.replicas  # the usual case, which needs no queue and no routing
            restricted = self.backlog.full or self.maps.finishing
            if replica.load < 2 * self.options.max_batch_size and replica.usable and not restricted:
                self._send(request, replica)
                return
        self._queue.add(request.id, request, message.priority, message.tenant)
        self.dispatch()

    def feed(self, request: StageRequest, chunks: Iterable[Any], ended: bool) -> None:
        """Add to a request's streamed input, and send what is new if it is at a replica."""
        assert request.input is not None
        request.input.unsent += chunks
        request.input.ended |= ended
        try:
            if request.replica:
                request.input.send(request.id, request.replica.client)
        except Exception as error:
            self.fail(request, error)

    def cancel(self, request: StageRequest) -> None:
        if request.replica is not None:
            self._shares.release(request.message.tenant)
            request.replica.abort(request)
        else:
            self._queue_of(request).discard(request.id, request.priority, request.message.tenant)
        if request.died_on:
            self._excuse_replicas(request)  # nobody will learn whether it was the cause
            self.dispatch()

    def fail(self, request: StageRequest, error: Exception) -> None:
        self.cancel(request)
        request.owner.on_error(request, reported(error, self.name))

    # Dispatching.

    def dispatch(self) -> None:
        """Send queued requests to replicas for as long as any has room."""
        if not self._dispatching:  # a failure that is reported from here can come back here
            self._dispatching = True
            try:
                while (self._queue.size or self._suspects.size) and self._dispatch_one():
                    pass
            finally:
                self._dispatching = False

    def _dispatch_one(self) -> bool:
        usable = [replica for replica in self.replicas if replica.usable]
        if not usable:
            if self.desired.dozing:
                self.desired.wanted.set()
            if any(replica.state != "failed" for replica in self.replicas):
                return False
            request = (self._suspects or self._queue).pop()
            self._give_up(request, f" is down: {self.replicas[0].last_error}")
            return True
        if self._suspects.size:
            replica = for_suspect(self._suspects.first(), usable)
            if not replica.load:
                self._send(self._suspects.pop(), replica)
                return True
            usable.remove(replica)  # the suspect waits for this replica to become idle
        return bool(self._queue.size) and self._dispatch_from_queue(usable)

    def _dispatch_from_queue(self, usable: list[Replica]) -> bool:
        restricted = self.backlog.full or self.maps.finishing
        request = self._first_exempt() if restricted else self._queue.first()
        if request is None:
            return False
        message, batch = request.message, self.options.max_batch_size
        spare = self._shares.gets_spare(message.tenant, 2 * batch * len(usable))
        try:
            if len(self.replicas) > 1 and request.batch_hint is None:
                inputs = (
                    dereference(message.inputs) if self._plugin_reads_inputs else message.inputs
                )
                request.batch_hint = self.options.batch_hint(inputs, message.params)
            replica = least_loaded(request, usable, batch, spare=spare, ranked=self._ranked)
        except Exception as error:
            self.fail(request, error)
            return True
        if replica is None:
            return False
        if restricted:
            self._queue.discard(request.id, message.priority, message.tenant)
        else:
            self._queue.pop()
        self._send(request, replica)
        return True

    def _first_exempt(self) -> StageRequest | None:
        """Return the first request that may go while the backlog is full or maps are finishing."""
        ahead = None if self.maps.finishing else self.backlog.first_rank()
        for request in self._queue:
            owner = request.owner
            if owner in self.maps.started:
                return request
            if ahead and (rank(owner) <= ahead or not owner.can_be_held_back()):
                return request
        return None

    def _send(self, request: StageRequest, replica: Replica) -> None:
        if request.tokens and request.model_changes != self.desired.model_changes:
            why = "and the model has changed since, so the text that was streamed cannot go on"
            self._give_up(request, f": its replica died, {why}")
            return
        if request.input and request.died_on and not request.input.rewind():
            why = "of its streamed input, which is more than is kept for another attempt"
            self._give_up(
                request, f": its replica died after over {MAX_REPLAY_BYTES >> 20} MiB {why}"
            )
            return
        request.model_changes = self.desired.model_changes
        try:
            if request.item is not None:
                self.maps.prepare(request, replica.client)
            replica.send(request, len(request.died_on) >= self._suspect_after)
        except Exception as error:
            request.owner.on_error(request, reported(error, self.name))
            return
        if request.stage in (affinity := request.owner.affinity):
            affinity[request.stage] = replica.index
        self._shares.take(request.message.tenant)
        request.queue_s = time.perf_counter() - request.arrived
        if request.input:
            self.feed(request, (), False)

    def _give_up(self, request: StageRequest, why: str) -> None:
        request.owner.on_error(request, StageDied(f"stage {self.name!r}{why}", stage=self.name))

    # From the replicas.

    def on_ending(self, replica: Replica, request: StageRequest | None, message: Ending) -> None:
        """An attempt has ended and freed its batch slot. `request` is None if it was cancelled."""
        if request is not None:
            self._shares.release(request.message.tenant)
            try:
                if isinstance(message, Done):
                    stats = message.stats
                    structs.force_setattr(stats, "queue_s", stats.queue_s + request.queue_s)
                    if request.recorder:
                        request.recorder.on_done(message)
                    else:
                        self.deliver(request, message)
                elif isinstance(message, Failed):
                    request.owner.on_error(request, replica.client.error(message.fault))
                else:  # A request that nobody cancelled is dropped only for lack of memory.
                    request.close_calls()
                    size = message.oom_batch_size
                    request.message = structs.replace(request.message, oom_batch_size=size)
                    self._send(request, replica)
            except Exception as error:
                self.fail(request, error)
        if self._queue.size or self._suspects.size:
            self.dispatch()

    def deliver(self, request: StageRequest, done: Done) -> None:
        """Give the owner an output, from a replica or from the result cache."""
        try:
            request.owner.on_done(request, self._output(done), done)
        except Exception as error:
            self.fail(request, error)

    def on_emit(self, request: StageRequest, emit: Emit) -> None:
        request.mark, cost = emit.mark, emit.mark.cost
        request.tokens += emit.tokens
        if request.recorder and not request.recorder.on_event(emit.event):
            request.grant_credit(cost)
            return
        # Ask for an ack only once CREDIT_STEP bytes lack credit. A streaming edge acks every event.
        due = cost - request.credit >= CREDIT_STEP
        if due and self.is_paused(request):
            request.owner.on_pause(request.stage)
        request.owner.on_event(request, emit.event, cost if due or request.message.piped else 0)

    def on_taken(self, request: StageRequest, count: int) -> None:
        if request.input:
            request.input.taken = True
            request.owner.on_taken(request, count)

    def on_call(self, request: StageRequest, message: FromCaller) -> None:
        request.owner.on_call(request, message)

    def on_step(self, replica: Replica, step: Stepped) -> None:
        for id in step.ids:
            if request := replica.requests.get(id):
                request.first_step_reported = True
        for user in self.users:
            for listener in user.step_listeners:
                listener(user.stage, replica.index, step)

    def _output(self, done: Done) -> Any:
        """Build the stage type's output. Raises StageError if the engine's fields do not fit."""
        try:
            fields = dereference(done.output) if self._plugin_reads_output else done.output
            return self.options.output(fields)
        except Exception as error:
            message = f"stage {self.name!r}: malformed output: {type(error).__name__}: {error}"
            raise StageError(message, stage=self.name) from error

    def on_ready(self, replica: Replica) -> None:
        assert replica.ready is not None
        self.ready, self.signature = replica.ready, replica.ready.signature
        has_cache = "kv_cache_bytes" in self.ready.methods
        self.desired.sleep_tags = TAGS if has_cache else ("weights",)
        self.on_replicas_changed()

    def on_replicas_changed(self) -> None:
        for user in list(self.users):
            user.on_change(user.stage, None)
        self.dispatch()

    def on_death(self, replica: Replica, lost: list[StageRequest], failure: Failure) -> None:
        """Queue the lost requests again, ahead of the others, and fail those with no retry left."""
        for request in reversed(lost):
            tenant = request.message.tenant
            self._shares.release(tenant)
            request.replica = None
            request.died_on += (replica,)
            if len(request.died_on) <= self.options.retries:
                self._queue_of(request).add(
                    request.id, request, request.priority, tenant, front=True
                )
        for request in lost:  # A second pass, since owners may dispatch when they hear of it.
            request.close_calls()
            if len(request.died_on) > self.options.retries:
                self._fail_out_of_retries(request, failure)
            elif request.input:
                request.input.taken = False
                request.owner.on_requeued(request)
        for user in list(self.users):
            user.on_change(user.stage, failure)
        self.dispatch()

    def _fail_out_of_retries(self, request: StageRequest, failure: Failure) -> None:
        self._excuse_replicas(request)
        message = str(failure.error)
        if self.options.retries:
            message = (
                f"the request is the likely cause of {len(request.died_on)} deaths, "
                f"the last with no other request there: {message}"
            )
        request.owner.on_error(request, copy_of(failure.error, message))

    def _excuse_replicas(self, request: StageRequest) -> None:
        """Stop counting the deaths that a request may have caused against the restart budget."""
        for replica in request.died_on:
            replica.restart_policy.reset_strikes()

    def _queue_of(self, request: StageRequest) -> FairQueue[StageRequest]:
        return self._suspects if len(request.died_on) >= self._suspect_after else self._queue


def _plugin_overrides(options: StageOptions, method: str) -> bool:
    """Return whether a plugin's own method is given values, which must then not be references."""
    overrides = getattr(type(options), method) != getattr(StageOptions, method)
    return overrides and not options.takes_references
