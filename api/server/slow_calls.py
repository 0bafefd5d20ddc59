"""Watches the calls that last, for a body that never arrives and for a client that leaves.

A timer or a task for every call would add a tenth to a quick one. So all calls share one timer."""

import asyncio
from collections.abc import Callable, Coroutine

Watch = Callable[[], Coroutine[None, None, None]]
TICK_S = 0.025


class SlowCalls:
    """Runs a call's watch as a task, from the second tick after `add` until `discard`."""

    def __init__(self) -> None:
        self._new: set[Watch] = set()
        self._due: set[Watch] = set()
        self._tasks: dict[Watch, asyncio.Task[None]] = {}
        self._ticking = False

    def add(self, watch: Watch) -> None:
        self._new.add(watch)
        if not self._ticking:
            self._plan_tick()

    def discard(self, watch: Watch) -> None:
        self._new.discard(watch)
        self._due.discard(watch)
        if task := self._tasks.pop(watch, None):
            task.cancel()

    def _plan_tick(self) -> None:
        self._ticking = True
        asyncio.get_running_loop().call_later(TICK_S, self._tick)

    def _tick(self) -> None:
        for watch in self._due:
            self._tasks[watch] = asyncio.create_task(watch())
        self._due, self._new, self._ticking = self._new, set(), False
        if self._due:
            self._plan_tick()
