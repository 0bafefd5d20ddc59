"""One replica of a stage: sends it requests, and tracks which of them it still holds."""

import asyncio
import math
import time
from collections.abc import Callable
from typing import Any, Protocol

from ...stages.client import StageClient
from ...stages.options.common import StageOptions
from ...transport.errors import OmniError
from ...transport.messages import (
    Abort,
    Done,
    Dropped,
    Emit,
    Failed,
    FromCaller,
    Ready,
    Report,
    Stepped,
    Submit,
    Taken,
    Threads,
)
from ..results import Failure
from .desired_state import DesiredState
from .restarts import RestartPolicy
from .threads import ThreadShares

# The requests of one turn of the event loop leave in one frame, so that they share a batch. A stage
# whose last request took under QUICK_S gains more by starting early, while the rest are prepared.
# So it gets a frame after every EARLY_FRAME requests.
QUICK_S, EARLY_FRAME = 0.001, 32
Ending = Done | Failed | Dropped
_ENDINGS = (Done, Failed, Dropped)


class HeldRequest(Protocol):
    """What a replica needs of a request. It also reads `priority`, and after a death `died_on`."""

    id: int
    replica: "Replica | None"  # The replica that holds it now.

    def submit(self) -> Submit: ...


class ReplicaOwner(Protocol):
    """The stage pool, as its replicas see it."""

    name: str
    options: StageOptions
    desired: DesiredState

    @property
    def keeps_references(self) -> bool:
        """Whether other stages read its outputs, so that large values stay undecoded."""

    @property
    def needs_identity(self) -> bool:
        """Whether a result cache keeps its outputs."""

    def on_ready(self, replica: "Replica") -> None: ...
    def on_emit(self, request: Any, emit: Emit, /) -> None: ...
    def on_taken(self, request: Any, count: int, /) -> None: ...
    def on_call(self, request: Any, message: FromCaller, /) -> None: ...
    def on_step(self, replica: "Replica", step: Stepped) -> None: ...
    def on_ending(self, replica: "Replica", request: Any, message: Ending, /) -> None: ...
    def on_death(self, replica: "Replica", lost: list[Any], failure: Failure) -> None: ...
    def on_replicas_changed(self) -> None: ...


class Replica:
    """One of a stage's replicas, across restarts. Its `Supervisor` sets `client` and `state`."""

    client: StageClient  # Of the current process.
    thread_count: int

    def __init__(self, index: int, threads: ThreadShares, owner: ReplicaOwner) -> None:
        self.index = index
        self.threads = threads
        self.owner = owner
        self.options = owner.options.of_replica(index)
        self.label = f"stage {owner.name!r} (replica {index})"
        self.restart_policy = RestartPolicy(self.options.max_restarts, self.options.restart_backoff)
        self.changed = asyncio.Event()  # Wakes `wait_until`.

        self.state = "starting"
        self.ready: Ready | None = None
        self.last_error: OmniError | None = None
        self.shares_threads = False
        self.warning = ""  # Added to every result, if the process lacks state that RPCs had set.

        self.requests: dict[int, Any] = {}  # The owner's HeldRequests, by id.
        self.load = 0  # Also counts aborted requests until the stage drops them: they may be stuck.
        self.isolating = False  # Its one request must run alone.
        self.active_at = 0.0
        self.failures_in_a_row = 0
        self._lowest_priority: float | None = None
        self._quick = False
        self._sent = 0

    @property
    def usable(self) -> bool:
        """Whether a request may be sent now."""
        desired = self.owner.desired
        held = self.isolating or desired.holding or desired.dozing
        return self.state == "ready" and self.client.link.serving and not held

    def lowest_priority(self) -> float:
        if self._lowest_priority is None:
            priorities = (request.priority for request in self.requests.values())
            self._lowest_priority = min(priorities, default=math.inf)
        return self._lowest_priority

    def send(self, request: HeldRequest, alone: bool) -> None:
        """Submit a request. With `alone`, the replica takes no other until it has ended."""
        self.client.send(request.submit())
        self.requests[request.id], request.replica = request, self
        self.isolating = alone
        self.set_load(self.load + 1)
        self._sent += 1
        if self._quick and not self._sent % EARLY_FRAME:
            self.client.flush()

    def abort(self, request: HeldRequest) -> None:
        del self.requests[request.id]
        request.replica = None
        self.client.send(Abort(request.id))
        self.changed.set()

    def on_report(self, message: Report) -> None:
        """Pass a report to the owner, with the request that it is about."""
        self.active_at = time.monotonic()
        if type(message) is Emit:  # Quicker than `isinstance`, for the message of every token.
            if request := self.requests.get(message.id):
                self.owner.on_emit(request, message)
        elif isinstance(message, _ENDINGS):
            self._on_ending(message)
        elif isinstance(message, Stepped):
            self.owner.on_step(self, message)
        elif request := self.requests.get(message.id):
            if isinstance(message, Taken):
                self.owner.on_taken(request, message.count)
            elif not isinstance(message, Emit):
                self.owner.on_call(request, message)

    def _on_ending(self, message: Ending) -> None:
        if request := self.requests.pop(message.id, None):
            request.replica = None
        self._quick = self.isolating = False
        if isinstance(message, Done):
            self._quick, self.failures_in_a_row = message.stats.run_s < QUICK_S, 0
            if self.warning:
                message.warnings.append(self.warning)
        elif isinstance(message, Failed) and message.fault.kind == "StageError":
            self.failures_in_a_row += 1
        if self.restart_policy.strikes and not isinstance(message, Dropped):
            self.restart_policy.reset_strikes()
        self.set_load(self.load - 1)
        if not self.requests:
            self.changed.set()
        self.owner.on_ending(self, request, message)

    def set_load(self, load: int) -> None:
        """Set the number of requests at the process. A busy replica gets a share of the CPU."""
        if self.shares_threads and (self.load > 0) != (load > 0):
            fixed = (self.options.threads or 0) * self.options.rank_count
            self.threads.set_busy(self._set_threads, load > 0, fixed)
        self.load, self._lowest_priority = load, None

    def _set_threads(self, count: int) -> None:
        if count != self.thread_count:
            self.thread_count = count
            self.client.send(Threads(count))

    async def settled(self) -> None:
        """Wait until the replica serves, or has given up."""
        await self.wait_until(lambda: self.state in ("ready", "failed", "stopped"))

    async def idle(self) -> None:
        await self.wait_until(lambda: not self.load)

    async def wait_until(self, condition: Callable[[], bool]) -> None:
        """Wait for a condition on the replica's state, its calls, or its having no requests."""
        while not condition():
            self.changed.clear()
            await self.changed.wait()
