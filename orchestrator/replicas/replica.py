"""One of a stage's processes, the requests that it holds, and its restarts."""

import asyncio
import logging
import math
import secrets
import time
from collections.abc import Callable
from functools import partial
from typing import Any, Protocol

import anyio

from ...stages.client import Report, StageClient
from ...stages.launch.attached import Claim
from ...stages.options.common import StageOptions
from ...stages.pins import conflicts, hub_pins
from ...transport.errors import DeadlineExceeded, InvalidRequest, OmniError, StageDied, StageError
from ...transport.messages import Abort, Done, Dropped, Failed, Ready, Stepped, Threads
from ..pool.stage_request import StageRequest
from ..results import Failure, Rank, ReplicaHealth
from .desired_state import DesiredState
from .file_sync import FileSync
from .journal import Replay, Rpc
from .restarts import RestartPolicy
from .threads import ThreadShares

log = logging.getLogger("omnistage")
RECONNECT_S = 2.0  # an attached stage that has failed is still tried, as that costs nothing
# A turn's requests leave in one frame, to share a batch. A stage that is quicker than this process
# gains more by starting on the first of them while the rest are made ready.
QUICK_S, EARLY_FRAME = 0.001, 32
FAILING_AFTER = 20  # requests in a row on which the stage's code raised; health then says so
_ENDINGS = (Done, Failed, Dropped)


class Owner(Protocol):
    desired: DesiredState
    seals: bool  # what it outputs may only be passing through

    def on_ready(self, replica: "Replica") -> None: ...

    def on_message(self, replica: "Replica", visit: StageRequest | None, message: Report) -> None:
        """`visit` is None if it was aborted. Done, Failed and Dropped have freed its place."""

    def on_death(self, replica: "Replica", lost: list[StageRequest], failure: Failure) -> None: ...

    def on_removed(self) -> None: ...


class Replica:
    client: StageClient
    _thread_count: int

    def __init__(
        self, name: str, index: int, options: StageOptions, threads: ThreadShares, owner: Owner
    ) -> None:
        self.index = index
        self._name = name
        self._options = options.of_replica(index)
        self._remote = options.run_site.remote
        self._token = secrets.token_hex(16)  # by which an attached stage knows it after a break
        self._threads = threads
        self._owner = owner
        self._desired = owner.desired
        self._catching_up: asyncio.Task[None] | None = None
        self._loop = asyncio.get_running_loop()
        self.policy = RestartPolicy(options.max_restarts, options.restart_backoff)
        self._restarts = 0
        self._backoff: asyncio.TimerHandle | None = None
        self._served_since: float | None = None
        self._shares_threads = False
        self._changed = asyncio.Event()
        self._calls = 0
        self._waiting_rpcs: set[Rpc | None] = set()  # made while it loads, and sent after that
        self._replaying: Rpc | None = None
        self._lost_state = ""  # a warning, if this process lacks what RPCs had set
        self._sets_pins = False  # the stage is to serve the local weights that this process finds
        self._planned = True  # it is loading because it was asked to, not after a death
        self._load_error: OmniError | None = None  # of that load
        self.state = "starting"
        self.ready: Ready | None = None
        self.last_error: OmniError | None = None
        self.clients: list[StageClient] = []  # the current one, and any whose process lingers
        self.requests: dict[int, StageRequest] = {}
        # An aborted request keeps its place until the stage has let go of it: it may be stuck.
        self.load = 0
        self._isolating = False  # its one request must have it to itself
        self._lowest: float | None = None
        self._quick = False
        self._sent = 0
        self._failures_in_a_row = 0
        self.active_at = 0.0
        self._launch()

    @property
    def usable(self) -> bool:
        held = self._isolating or self._desired.holding
        return self.state == "ready" and self.client.serving and not held

    def lowest_priority(self) -> float:
        if self._lowest is None:
            self._lowest = min((v.priority for v in self.requests.values()), default=math.inf)
        return self._lowest

    def send(self, visit: StageRequest, alone: bool) -> None:
        self.client.send(visit.submit())
        self.requests[visit.id], visit.replica = visit, self
        self._isolating, self._lowest = alone, None
        self.load += 1
        if self.load == 1:
            self._set_busy(True)
        self._sent += 1
        if not self._sent % EARLY_FRAME and self._quick:
            self.client.flush()

    def abort(self, visit: StageRequest) -> None:
        del self.requests[visit.id]
        visit.replica = None
        self.client.send(Abort(visit.id))
        self._changed.set()

    def on_message(self, message: Report) -> None:
        self.active_at = time.monotonic()
        if isinstance(message, _ENDINGS):
            if (visit := self.requests.pop(message.id, None)) is not None:
                visit.replica = None
            if isinstance(message, Done):
                self._quick, self._failures_in_a_row = message.stats.run_s < QUICK_S, 0
                if self._lost_state:
                    message.warnings.append(self._lost_state)
            else:
                self._quick = False
                if isinstance(message, Failed) and message.fault.kind == "StageError":
                    self._failures_in_a_row += 1
            if self.policy.strikes and not isinstance(message, Dropped):
                self.policy.clear()
            self._isolating, self._lowest = False, None
            self.load -= 1
            if not self.load:
                self._set_busy(False)
            if not self.requests:
                self._changed.set()
        else:
            visit = None if isinstance(message, Stepped) else self.requests.get(message.id)
        self._owner.on_message(self, visit, message)

    def _set_busy(self, busy: bool) -> None:
        if self._shares_threads:
            fixed = (self._options.threads or 0) * self._options.rank_count
            self._threads.set_busy(self.set_threads, busy, fixed)

    def _unload(self) -> None:
        if self.load:
            self.load, self._lowest = 0, None
            self._set_busy(False)

    def set_threads(self, count: int) -> None:
        if count != self._thread_count:
            self._thread_count = count
            self.client.send(Threads(count))

    async def call(
        self,
        method: str,
        args: list[Any],
        kwargs: Any,
        timeout: float,
        rpc: Rpc | None = None,
        **how: Any,
    ) -> Any:
        """Waits for a process that `scale` or `restart` is starting, so that they drop no call."""
        deadline = time.monotonic() + timeout
        if self._planned:
            self._waiting_rpcs.add(rpc)
            try:
                with anyio.move_on_after(timeout):
                    await self._until(lambda: not self._planned)
            finally:
                self._waiting_rpcs.discard(rpc)
            if self._planned:
                message = f"stage {self._name!r} (replica {self.index}) is still loading"
                raise DeadlineExceeded(message, stage=self._name)
            timeout = round(deadline - time.monotonic(), 3)
        if self._catching_up:
            message = f"stage {self._name!r} (replica {self.index}) is not running"
            raise StageDied(message, stage=self._name)
        if rpc is not None:
            how["on_change"] = partial(self._desired.journal.add, rpc)
        self._calls += 1
        try:
            return await self._send_call(method, args, kwargs, timeout, **how)
        finally:
            self._calls -= 1
            self._changed.set()

    async def _send_call(
        self, method: str, args: list[Any], kwargs: Any, timeout: float, **how: Any
    ) -> Any:
        if self._remote and how.get("control"):
            return await FileSync(self.client, self._desired.spool, timeout).call(method, args, how)
        return await self.client.call(method, args, kwargs, timeout, **how)

    def _launch(self, fresh: bool = False) -> None:
        self._thread_count = self._options.threads or self._threads.while_loading
        claim = Claim(self._token, self.ready is not None, fresh)
        pins = hub_pins(self._desired.pins) if self._sets_pins else self._desired.pins
        self.client = StageClient(
            self._name, self.index, self._options, self._thread_count, self, claim, pins
        )
        codec = self.client.codec  # a process that cannot lend memory cannot pass any on
        codec.seals = self._owner.seals and codec.pool.usable
        self.clients = [*(c for c in self.clients if not c.exited.is_set()), self.client]

    def _relaunch(self, fresh: bool = False) -> None:
        try:
            self._launch(fresh)
        except Exception as refusal:  # such as no memory or descriptors left
            message = f"stage {self._name!r} (replica {self.index}) got no new process: {refusal}"
            self.on_death(StageDied(message, stage=self._name))

    def on_ready(self, ready: Ready) -> None:
        self.ready = ready
        if self._served_since is not None:  # it has only changed its mode or its pipeline
            self._owner.on_ready(self)
        elif not self._catching_up and self._agrees_with_pins(ready.pins):
            if self._desired.lock.locked() or any(self._desired.calls()):
                self._catching_up = asyncio.create_task(self._catch_up())
            else:
                self._serve()

    def _agrees_with_pins(self, pins: dict[str, str]) -> bool:
        """Replicas that start together may straddle a change. The later one is then ended."""
        if found := conflicts(self._desired.pins, pins):
            if not self._sets_pins:
                self.client.kill(f"loaded other weights than the stage has been serving: {found}")
                return False
            self._desired.epoch += 1
        self._desired.pins, self._sets_pins = self._desired.pins | pins, False
        return True

    async def _catch_up(self) -> None:
        async with self._desired.lock:
            try:
                for call in self._desired.calls():
                    if call not in self._waiting_rpcs:
                        await self._replay(call)
            except OmniError as error:
                self.client.kill(f"could not be given the stage's state: {error}")
            else:
                self._catching_up = None
                self._serve()

    async def _replay(self, call: Replay) -> None:
        rpc = self._replaying = call if isinstance(call, Rpc) else None
        if rpc and (path := rpc.changed_file()):
            raise StageError(f"{path} has changed")
        try:
            limit = self._options.init_timeout
            await self._send_call(call.method, call.args, call.kwargs, limit, **call.how)
        except (InvalidRequest, StageError):
            if not (rpc and rpc.raised):
                raise
        self._replaying = None

    def _stop_catching_up(self) -> None:
        self._replaying = None
        if self._catching_up:
            self._catching_up.cancel()
            self._catching_up = None

    def _serve(self) -> None:
        assert self.ready is not None
        self._served_since, self._failures_in_a_row = time.monotonic(), 0
        self._shares_threads = self.ready.shares_threads and not self._remote
        self._planned = False
        lost = self._desired.journal.lost
        self._lost_state = (
            lost and f"replica {self.index} lacks the state that RPCs had set: {lost}"
        )
        if self.state == "failed":  # an attached stage has come back
            self.policy.clear()
        self._enter("ready")
        self._owner.on_ready(self)

    def on_death(self, error: OmniError) -> None:
        if self._replaying:
            self._desired.journal.lose(f"{self._replaying.method!r} could not be called again")
        self._sets_pins = False
        self._stop_catching_up()
        lost, self.requests = list(self.requests.values()), {}
        # Alone, or aborted and still there, or on its last try: such a request takes the blame.
        excused = self._isolating or self.load > len(lost)
        excused |= any(len(visit.victims) >= self._options.retries for visit in lost)
        served_s = time.monotonic() - self._served_since if self._served_since else 0
        self._served_since, self._isolating, self.last_error = None, False, error
        self._unload()
        delay = None
        if self.state in ("draining", "stopping"):  # whoever drains it decides what follows
            self._enter("stopping")
        elif self.state == "failed":  # and it is still out of reach
            self._backoff = self._loop.call_later(RECONNECT_S, self._relaunch)
            return
        else:
            if self._planned:
                self._planned, self._load_error = False, error
            if self.ready is not None:  # a first load that fails is the config's fault
                delay = self.policy.on_death(served_s, excused=excused)
                plan = "giving up" if delay is None else f"restarting in {delay:g} s"
                log.warning("%s: %s", plan, f"{error}\n{error.traceback}".rstrip())
            if delay is not None:
                self._restarts += 1
                self._backoff = self._loop.call_later(delay, self._relaunch)
            elif self.ready is not None and self._options.run_site.address and self.policy.budget:
                self._backoff = self._loop.call_later(RECONNECT_S, self._relaunch)
            self._enter("failed" if delay is None else "restarting")
        failure = Failure(self._name, self.index, self.client.pid, error, len(lost), delay)
        self._owner.on_death(self, lost, failure)

    async def drain(self, limit: float | None) -> None:
        """Takes no more requests, finishes those that it has, and ends its process."""
        self._cancel_backoff()
        if self.state == "ready":
            self._enter("draining")
            with anyio.move_on_after(limit):
                await self._until(lambda: not self.requests)
                self._planned = self.state != "stopped"
                await self._until(lambda: not self._calls)
            if self.requests or self._calls:
                self.client.kill(f"was ended: it had not drained after {limit:g} s")
        if self.state != "stopped":
            self._planned = True
            self._stop("stopping")
        await self.exited()

    def start_again(self, *, sets_pins: bool) -> None:
        """After `drain`."""
        self._sets_pins = sets_pins
        self.policy.clear()
        self._restarts += 1
        self._load_error = None
        self._enter("restarting")
        self._relaunch(fresh=True)

    async def loaded(self) -> OmniError | None:
        """After `scale` or `restart` has started its process: None, or why that failed."""
        await self._until(lambda: not self._planned)
        return self._load_error

    async def settled(self) -> None:
        await self._until(lambda: self.state in ("ready", "failed", "stopped"))

    async def idle(self) -> None:
        await self._until(lambda: not self.load)

    def close(self) -> None:
        self._planned = False
        self._stop("stopped")

    def _stop(self, state: str) -> None:
        self._cancel_backoff()
        self._stop_catching_up()
        self._served_since, self._isolating = None, False
        self._unload()
        self._shares_threads = False
        self.client.close()
        self._enter(state)

    def _cancel_backoff(self) -> None:
        if self._backoff:
            self._backoff.cancel()

    async def exited(self) -> None:
        for client in self.clients:
            await client.wait_for_exit()

    def _enter(self, state: str) -> None:
        self.state = state
        self._changed.set()

    async def _until(self, condition: Callable[[], bool]) -> None:
        while not condition():
            self._changed.clear()
            await self._changed.wait()

    def _reason(self) -> str:
        if self.state in ("restarting", "failed") and not self._planned:
            return str(self.last_error)
        reasons = [self.ready.reason if self.ready else "", self._lost_state]
        if self._failures_in_a_row >= FAILING_AFTER:
            reasons.append(f"its last {self._failures_in_a_row} requests all failed")
        return "; ".join(filter(None, reasons))

    def health(self) -> ReplicaHealth:
        ready = self.ready
        held = {rank: size for rank, (_, size) in enumerate(ready.ranks if ready else ())}
        shown = {"stopping": "draining", "ready": "asleep" if self._desired.asleep else "ready"}
        return ReplicaHealth(
            shown.get(self.state, self.state),
            self.client.pid,
            self._restarts,
            [Rank(pid, held.get(rank, 0)) for rank, pid in enumerate(self.client.pids)],
            len(self.requests),
            mode=ready.mode if ready else "",
            reason=self._reason(),
            revision=ready.revision if ready else None,
            index=self.index,
            weight_version=self._desired.version,
        )
