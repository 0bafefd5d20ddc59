"""Holds a producer to its reader's pace, and ends an unread stream that blocks other requests."""

import asyncio
import time
from collections.abc import Callable

from ...transport.errors import DeadlineExceeded, OmniError
from ...transport.messages import STREAM_WINDOW, Credit
from .stage_request import Owner, StageRequest


def credit(visit: StageRequest, cost: int) -> None:
    """Record that a visit's events have been read up to `cost`, and let its producer go on."""
    if visit.owner:
        visit.owner.read_at = time.monotonic()
    if cost - visit.credit >= STREAM_WINDOW // 2:
        visit.credit = cost
        if visit.replica is not None:
            visit.replica.client.send(Credit(visit.id, cost))


class StallTimers:
    """One request's timers, one for each stage that has paused for a reader.

    A paused request keeps its capacity, since it may hold state that cannot be rebuilt. It is ended
    once nothing of it has been read for `stall_timeout`, but only if other requests wait."""

    def __init__(
        self,
        request: Owner,
        is_paused: Callable[[str], bool],
        blocks_others: Callable[[], bool],
        on_stall: Callable[[str, OmniError], None],
    ) -> None:
        self._request = request
        self._is_paused = is_paused
        self._blocks_others = blocks_others
        self._on_stall = on_stall
        self._timers: dict[str, asyncio.TimerHandle] = {}

    def watch(self, stage: str, limit: float) -> None:
        self._request.read_at = time.monotonic()
        if stage not in self._timers:
            self._check_in(limit, stage, limit)

    def _check_in(self, seconds: float, stage: str, limit: float) -> None:
        self._timers[stage] = asyncio.get_running_loop().call_later(
            seconds, self._check, stage, limit
        )

    def _check(self, stage: str, limit: float) -> None:
        del self._timers[stage]
        try:
            if not self._is_paused(stage):
                return
            left = self._request.read_at + limit - time.monotonic()
            if left > 0 or not self._blocks_others():
                self._check_in(left if left > 0 else limit, stage, limit)
                return
            message = (
                f"stage {stage!r}: its stream was not read for the stall_timeout of {limit:g} s, "
                "while other requests waited"
            )
            self._on_stall(stage, DeadlineExceeded(message, stage=stage))
        except Exception as error:
            self._request.crash(error)

    def close(self) -> None:
        while self._timers:
            self._timers.popitem()[1].cancel()
