"""`step_timeout`: SIGALRM prints where the stage is stuck, then ends it. No GIL is needed."""

import faulthandler
import signal
import time


class Watchdog:
    def __init__(self, step_timeout: float | None) -> None:
        self.limit = step_timeout
        if step_timeout:
            signal.signal(signal.SIGALRM, signal.SIG_DFL)
            faulthandler.register(signal.SIGALRM, chain=True)

    def start(self, extra_s: float = 0) -> None:
        if self.limit:
            signal.setitimer(signal.ITIMER_REAL, max(self.limit + extra_s, 1e-6))

    def start_from(self, began: float) -> None:
        self.start(began - time.perf_counter())

    def stop(self) -> None:
        if self.limit:
            signal.setitimer(signal.ITIMER_REAL, 0)
