"""`handle_signals`: the first SIGINT or SIGTERM starts a shutdown, and a second exits."""

import os
import signal
import threading
from collections.abc import Callable
from typing import Any


class Signals:
    """Installs the handlers, remembers the signal that came, and restores the old handlers."""

    def __init__(self) -> None:
        self.received: int | None = None
        self._previous: dict[int, Any] = {}

    def install(self, shut_down: Callable[[], object]) -> None:
        """Call `shut_down` at the first signal. It can run anywhere, so it must take no lock."""
        if threading.current_thread() is not threading.main_thread():
            raise RuntimeError("handle_signals: only the main thread can handle signals")
        pid = os.getpid()

        def handle(number: int, _: object) -> None:
            if self.received is not None or os.getpid() != pid:  # a fork has no stages to stop
                os._exit(128 + number)  # each stage exits when its lifeline pipe closes
            self.received = number
            shut_down()

        self._previous = {n: signal.signal(n, handle) for n in (signal.SIGINT, signal.SIGTERM)}

    def restore(self) -> None:
        while self._previous and threading.current_thread() is threading.main_thread():
            number, handler = self._previous.popitem()
            signal.signal(number, signal.SIG_DFL if handler is None else handler)
