"""Enforces `step_timeout` with SIGALRM, which prints where the stage is stuck and then ends it.

The signal needs no GIL, so it also ends a stage that is stuck in native code."""

import faulthandler
import math
import signal
from collections.abc import Iterator
from time import perf_counter

LONG_LIMIT_S = 60.0
SLACK_S = 1.0  # A limit of LONG_LIMIT_S or more may be exceeded by this much.


class Watchdog:
    """A timer that ends the process unless `stop` follows `start` within the limit.

    To save system calls, the timer of a long limit keeps running between steps, and is set at most
    once in `SLACK_S`. So call `disarm` before any wait that has no limit."""

    def __init__(self, step_timeout: float | None) -> None:
        self.limit = step_timeout
        self._slack = SLACK_S if step_timeout and step_timeout >= LONG_LIMIT_S else 0.0
        self._due = -math.inf  # When the timer fires.
        self._last_search = -math.inf
        # A handler that the stage's own code has set stays, and gets the signal.
        if step_timeout and not callable(signal.getsignal(signal.SIGALRM)):
            signal.signal(signal.SIGALRM, signal.SIG_DFL)
            faulthandler.register(signal.SIGALRM, chain=True)

    def start(self, extra_s: float = 0) -> None:
        """Allow the limit plus `extra_s`, from now."""
        if self.limit:
            now = perf_counter()
            due = now + self.limit + extra_s
            if not due <= self._due <= due + self._slack:
                self._due = due + self._slack
                signal.setitimer(signal.ITIMER_REAL, max(self._due - now, 1e-6))

    def start_from_oldest(self, starts: Iterator[float]) -> None:
        """Time the oldest of the calls that run in the background, given when each began.

        Searching them all at every wait would be slow. So within the slack after a search, the
        first call stands for all."""
        if not self.limit or (began := next(starts, None)) is None:
            self.disarm()
            return
        if (now := perf_counter()) >= self._last_search + self._slack:
            began, self._last_search = min([began, *starts]), now
        self.start(began - now)

    def stop(self) -> None:
        if not self._slack:
            self.disarm()

    def disarm(self) -> None:
        if self._due > -math.inf:
            self._due = -math.inf
            signal.setitimer(signal.ITIMER_REAL, 0)
