"""Holds a producer to its reader's pace, and ends an unread stream that blocks others."""

import asyncio
import time
from collections.abc import Callable

from ..stages.options import StageOptions
from ..transport.errors import DeadlineExceeded
from ..transport.messages import STREAM_WINDOW, Credit
from .replica import Replica
from .visit import Visit


class Pacing:
    def __init__(
        self,
        name: str,
        options: StageOptions,
        any_in_line: Callable[[], bool],
        cancel: Callable[[Visit], None],
    ) -> None:
        self._name = name
        self._limit = options.stall_timeout
        self._always = options.waits_for_caller  # a model drops its previews instead
        self._any_in_line = any_in_line
        self._cancel = cancel
        self._timers: dict[Replica, asyncio.TimerHandle] = {}

    def holds(self, visit: Visit) -> bool:
        return visit.paused and (self._always or visit.piped)

    def on_read(self, visit: Visit, cost: int) -> None:
        due = cost - visit.credit >= STREAM_WINDOW // 2
        if due:
            visit.credit = cost
        if visit.replica is not None:
            visit.replica.active_at = time.monotonic()
            if due:
                visit.replica.client.send(Credit(visit.id, cost))

    def watch(self, replica: Replica, seconds: float | None = None) -> None:
        """A paused request keeps its place, since it may hold what another call would need."""
        if replica not in self._timers:
            loop = asyncio.get_running_loop()
            self._timers[replica] = loop.call_later(seconds or self._limit, self._check, replica)

    def _check(self, replica: Replica) -> None:
        del self._timers[replica]
        paused = [visit for visit in replica.visits.values() if self.holds(visit)]
        left = replica.active_at + self._limit - time.monotonic()
        if not paused:
            return
        if left > 0 or not (len(paused) < len(replica.visits) or self._any_in_line()):
            self.watch(replica, left if left > 0 else None)
            return
        message = (
            f"stage {self._name!r}: its stream was not read for the stall_timeout of "
            f"{self._limit:g} s, while other requests waited"
        )
        for visit in paused:
            if visit.replica is replica:
                self._cancel(visit)
                visit.visitor.on_error(self._name, DeadlineExceeded(message, stage=self._name))

    def close(self) -> None:
        while self._timers:
            self._timers.popitem()[1].cancel()
