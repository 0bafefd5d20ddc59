"""Admission control: which requests the pipeline accepts, and when each one may start."""

import asyncio
from collections import defaultdict
from typing import Generic, Protocol, TypeVar

from ...stages.queue import FairQueue, Tenant, TenantShares


class Queued(Protocol):
    """What admission control needs of a request."""

    id: str
    number: int
    priority: int
    tenant: Tenant

    def start(self) -> None: ...


R = TypeVar("R", bound=Queued)


class Admission(Generic[R]):
    """Holds up to `max_requests`, and lets up to `max_active` of them into the graph at once.

    The second limit keeps one stage's outputs from piling up in front of a slower stage. It applies
    to the whole graph, because a limit for each stage could deadlock two branches."""

    def __init__(self, max_requests: int, max_active: int | None) -> None:
        self.requests: dict[str, R] = {}  # queued or active, by id
        self.changed = asyncio.Event()  # set whenever a request ends
        self._max_requests = max_requests
        self._max_active = max_active
        self._limit = 0
        self._accepted_shares = TenantShares()
        self._active_shares = TenantShares()
        self._queue: FairQueue[R] = FairQueue(self._active_shares)
        self._active: set[R] = set()
        self._active_priorities: dict[int, int] = defaultdict(int)
        self._admitting = False

    @property
    def queued(self) -> int:
        """The number of requests that wait to start."""
        return len(self._queue)

    def resize(self, capacity: int) -> None:
        """Follow the stages' total number of batch slots, unless `max_active` is set."""
        self._limit = self._max_active or 2 * capacity
        self._admit()

    def has_room(self, tenant: Tenant) -> bool:
        limit = self._max_requests
        return len(self.requests) < limit or self._accepted_shares.gets_spare(tenant, limit)

    def add(self, runner: R) -> None:
        self.requests[runner.id] = runner
        self._accepted_shares.take(runner.tenant)
        if len(self._active) < self._limit and not self._queue.size:
            self._start(runner)
        else:
            self._queue.add(runner.number, runner, runner.priority, runner.tenant)
            self._admit()

    def remove(self, runner: R) -> None:
        """Forget a request that has ended, and start the next."""
        del self.requests[runner.id]
        self._accepted_shares.release(runner.tenant)
        self.changed.set()
        if runner in self._active:
            self._active.remove(runner)
            self._active_priorities[runner.priority] -= 1
            self._active_shares.release(runner.tenant)
        else:
            self._queue.discard(runner.number, runner.priority, runner.tenant)
        if self._queue.size:
            self._admit()

    def close(self) -> None:
        """Start no more of the queued requests."""
        self._queue = FairQueue()

    def _admit(self) -> None:
        if self._admitting:  # a request can end as it starts, which comes back here
            return
        self._admitting = True
        try:
            while self._queue.size and self._may_start_next():
                self._start(self._queue.pop())
        finally:
            self._admitting = False

    def _start(self, runner: R) -> None:
        self._active.add(runner)
        self._active_priorities[runner.priority] += 1
        self._active_shares.take(runner.tenant)
        runner.start()

    def _may_start_next(self) -> bool:
        """The default limit may be exceeded, up to twice, for a request that outranks an active
        one or whose tenant is short of its share."""
        if len(self._active) < self._limit:
            return True
        if self._max_active is not None or len(self._active) >= 2 * self._limit:
            return False
        first = self._queue.first()
        if self._active_shares.gets_spare(first.tenant, self._limit):
            return True
        return first.priority > min([p for p, count in self._active_priorities.items() if count])
