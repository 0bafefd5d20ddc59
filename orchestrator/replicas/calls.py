"""Makes RPCs and control calls on one replica, and replays them to each new process of it."""

import asyncio
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import anyio

from ...transport.calls import Call, Control
from ...transport.errors import DeadlineExceeded, InvalidRequest, OmniError, StageDied, StageError
from .file_sync import FileSync
from .journal import JournalEntry
from .replica import Replica


class ReplicaCalls:
    """The calls to one replica. A new process catches up on earlier ones before it serves."""

    def __init__(self, replica: Replica) -> None:
        self._replica = replica
        self._desired = replica.owner.desired
        # The replica is loading because it was asked to, not after a death. Calls wait meanwhile,
        # so that `scale` and `restart` drop none.
        self.planned_load = True
        self.unanswered = 0
        self.catching_up: asyncio.Task[None] | None = None
        self._waiting: set[JournalEntry | None] = set()  # RPCs that wait for the planned load.
        self._replaying: JournalEntry | None = None

    async def call(self, call: Call, timeout: float, entry: JournalEntry | None) -> Any:
        """Return the replica's answer. An RPC's `entry` is journaled if it changes the stage."""
        replica, deadline = self._replica, time.monotonic() + timeout
        if self.planned_load:
            self._waiting.add(entry)
            try:
                with anyio.move_on_after(timeout):
                    await replica.wait_until(lambda: not self.planned_load)
            finally:
                self._waiting.discard(entry)
            if self.planned_load:
                message = f"{replica.label} is still loading"
                raise DeadlineExceeded(message, stage=replica.owner.name)
            timeout = round(deadline - time.monotonic(), 3)
        if self.catching_up:
            raise StageDied(f"{replica.label} is not running", stage=replica.owner.name)
        self.unanswered += 1
        try:
            return await self._send(call, timeout, entry)
        finally:
            self.unanswered -= 1
            replica.changed.set()

    async def _send(self, call: Call, timeout: float, entry: JournalEntry | None = None) -> Any:
        client = self._replica.client
        if isinstance(call, Control) and self._replica.options.run_site.remote:
            return await FileSync(client, self._desired.spool, timeout).call(call)
        on_change = partial(self._desired.journal.add, entry) if entry else None
        return await client.call(call, timeout, on_change)

    def catch_up(self, then: Callable[[], None]) -> None:
        """Bring a process that has just loaded to the desired state, and call `then`."""
        if self._desired.lock.locked() or any(self._desired.replay()):
            self.catching_up = asyncio.create_task(self._replay_all(then))
        else:
            then()

    async def _replay_all(self, then: Callable[[], None]) -> None:
        async with self._desired.lock:
            try:
                for call in self._desired.replay():
                    if not isinstance(call, JournalEntry):
                        await self._send(call, self._replica.options.init_timeout)
                    elif call not in self._waiting:  # Otherwise its caller is about to send it.
                        await self._replay(call)
            except OmniError as error:
                self._replica.client.kill(f"could not be given the stage's state: {error}")
            else:
                self.catching_up = None
                then()

    async def _replay(self, entry: JournalEntry) -> None:
        self._replaying = entry
        if path := entry.changed_file():
            raise StageError(f"{path} has changed")
        try:
            await self._send(entry.rpc, self._replica.options.init_timeout)
        except (InvalidRequest, StageError):
            if not entry.raised:
                raise
        self._replaying = None

    def stop_catching_up(self, *, died: bool) -> None:
        """Cancel the replay. An RPC in which the process `died` is not tried on the next one."""
        if died and self._replaying:
            self._desired.journal.lose(f"{self._replaying.rpc.method!r} could not be called again")
        if self.catching_up:
            self.catching_up.cancel()
        self.catching_up = self._replaying = None
