"""Runs a stage on a thread of the caller's process, where a debugger can reach it."""

import asyncio
import itertools
import os
import threading
from collections.abc import Callable
from contextlib import suppress

from ...transport.channel import Channel
from .launcher import Launcher

_numbers = itertools.count()


class StageThread(Launcher):
    def __init__(self, label: str) -> None:
        self._label = label
        self._on_exit: Callable[[int], None] | None = None
        self.address = f"inproc://omnistage-stage-{next(_numbers)}"

    def channel(self, heartbeat_s: float) -> Channel:
        return Channel(self.address, bind=True)

    def start(self, on_exit: Callable[[int], None]) -> int:
        self._on_exit = on_exit
        self._loop = asyncio.get_running_loop()
        channel = Channel(self.address, bind=False)  # now, while there is something to connect to
        name = f"omnistage {self._label}"
        threading.Thread(target=self._run, args=(channel,), name=name, daemon=True).start()
        return os.getpid()

    def _run(self, channel: Channel) -> None:
        try:
            from ...workers.runtime.serve import serve_inline

            serve_inline(channel)
        finally:
            with suppress(RuntimeError):  # the loop has closed
                self._loop.call_soon_threadsafe(self._end)

    def _end(self) -> None:
        on_exit, self._on_exit = self._on_exit, None
        if on_exit:
            on_exit(0)

    def kill(self) -> None:
        """A thread cannot be killed, only left behind. It reads Shutdown if its step returns."""
        self._loop.call_soon(self._end)
