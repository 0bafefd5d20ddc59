"""Runs a blocking call that may never return, without holding up the event loop or its exit."""

import asyncio
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import Any


class DaemonCall(asyncio.Future[Any]):
    """The outcome of `function`, which runs on a daemon thread of its own.

    `asyncio.to_thread` would share a few threads among all calls, and wait for them at exit.
    Cancelling this future, or setting its result, abandons the thread."""

    def __init__(self, function: Callable[[], Any], name: str | None = None) -> None:
        super().__init__()
        self.thread = threading.Thread(target=self._run, args=[function], name=name, daemon=True)
        self.thread.start()

    def _run(self, function: Callable[[], Any]) -> None:
        try:
            settle, outcome = self.set_result, function()
        except Exception as error:
            settle, outcome = self.set_exception, error
        with suppress(RuntimeError):  # The loop has closed.
            self.get_loop().call_soon_threadsafe(lambda: self.done() or settle(outcome))
