"""Lets only so many requests into the graph, so that one stage's outputs cannot pile up in front
of a slower one. A limit for each stage could deadlock two branches; one for the graph cannot."""

from collections import defaultdict

from ...stages.queue import FairQueue, TenantShares
from .runner import RequestRunner


class Admission:
    def __init__(self, max_active: int | None) -> None:
        self._max_active = max_active
        self._limit = 0
        self._shares = TenantShares()  # of those inside
        self._line: FairQueue[RequestRunner] = FairQueue(self._shares)
        self._inside: set[RequestRunner] = set()
        self._priorities: defaultdict[int, int] = defaultdict(int)  # of those inside
        self._admitting = False

    def __len__(self) -> int:
        """The requests that wait."""
        return len(self._line)

    def resize(self, capacity: int) -> None:
        self._limit = self._max_active or 2 * capacity
        self._admit()

    def arrive(self, flight: RequestRunner) -> None:
        if len(self._inside) < self._limit and not self._line.size:
            self._let_in(flight)
        else:
            self._line.add(flight.number, flight, flight.priority, flight.tenant)
            self._admit()

    def leave(self, flight: RequestRunner) -> None:
        if flight in self._inside:
            self._inside.remove(flight)
            self._priorities[flight.priority] -= 1
            self._shares.release(flight.tenant)
        else:
            self._line.discard(flight.number, flight.priority, flight.tenant)
        if self._line.size:
            self._admit()

    def close(self) -> None:
        self._line = FairQueue()

    def _admit(self) -> None:
        if self._admitting:  # a flight may end as it starts
            return
        self._admitting = True
        try:
            while self._line.size and self._has_room():
                self._let_in(self._line.pop())
        finally:
            self._admitting = False

    def _let_in(self, flight: RequestRunner) -> None:
        self._inside.add(flight)
        self._priorities[flight.priority] += 1
        self._shares.take(flight.tenant)
        flight.start()

    def _has_room(self) -> bool:
        if len(self._inside) < self._limit:
            return True
        if self._max_active is not None or len(self._inside) >= 2 * self._limit:
            return False
        first = self._line.first()
        if self._shares.gets_spare(first.tenant, self._limit):
            return True
        lowest = min([priority for priority, count in self._priorities.items() if count])
        return first.priority > lowest
