"""`step_timeout`: SIGALRM prints where the stage is stuck, then ends it. No GIL is needed."""

import faulthandler
import math
import signal
from collections.abc import Iterator
from time import perf_counter

LONG_LIMIT_S = 60.0
SLACK_S = 1.0  # by which a long limit may run over


class Watchdog:
    """Under a long limit the timer runs on between steps, and is set at most once in `SLACK_S`.
    So call `rest` before any wait that has no limit."""

    def __init__(self, step_timeout: float | None) -> None:
        self.limit = step_timeout
        self._slack = SLACK_S if step_timeout and step_timeout >= LONG_LIMIT_S else 0.0
        self._due = -math.inf  # when the timer fires
        self._oldest_sought = -math.inf
        # A handler that the stage's own code has set stays, and gets the signal.
        if step_timeout and not callable(signal.getsignal(signal.SIGALRM)):
            signal.signal(signal.SIGALRM, signal.SIG_DFL)
            faulthandler.register(signal.SIGALRM, chain=True)

    def start(self, extra_s: float = 0) -> None:
        if self.limit:
            now = perf_counter()
            due = now + self.limit + extra_s
            if not due <= self._due <= due + self._slack:
                self._due = due + self._slack
                signal.setitimer(signal.ITIMER_REAL, max(self._due - now, 1e-6))

    def start_from_oldest(self, starts: Iterator[float]) -> None:
        """Times the calls that are being awaited. Searching them all at every wait would be slow,
        so the first stands for them if the last search was within the slack."""
        if not self.limit or (began := next(starts, None)) is None:
            self.rest()
            return
        if (now := perf_counter()) >= self._oldest_sought + self._slack:
            began, self._oldest_sought = min([began, *starts]), now
        self.start(began - now)

    def stop(self) -> None:
        if not self._slack:
            self.rest()

    def rest(self) -> None:
        if self._due > -math.inf:
            self._due = -math.inf
            signal.setitimer(signal.ITIMER_REAL, 0)
