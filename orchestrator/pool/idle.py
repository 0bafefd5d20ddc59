"""`idle_timeout`: puts a stage to sleep when it has had no work, and wakes it for the next."""

import asyncio
import logging
import time
from contextlib import suppress

import anyio

from ...transport.calls import Sleep, WakeUp
from ...transport.errors import OmniError, StageError, copy_of
from .change import Change
from .pool import StagePool

log = logging.getLogger("omnistage")
_POLL_S = 0.05  # How often a stage that has no room to wake looks for an idle one.


class IdleSleep:
    """Runs one stage that has an `idle_timeout`. While it is `dozing`, its requests are queued.

    The stages of `group` need not fit into memory together. So they load and wake one at a time,
    under `loading`, and one that fails to wake has the others sleep early."""

    def __init__(
        self, pool: StagePool, seconds: float, group: list["IdleSleep"], loading: asyncio.Lock
    ) -> None:
        self._pool, self._desired = pool, pool.desired
        self._seconds, self._group, self._loading = seconds, group, loading
        self._used_at = 0.0  # By a control call or an RPC. The replicas know of the last request.
        pool.keep_awake = self._keep_awake

    async def run(self) -> None:
        """Start the replicas, and then let them sleep and wake until this is cancelled."""
        pool, wanted = self._pool, self._desired.wanted
        async with self._loading:
            pool.replica_set.start()
            for replica in pool.replicas:
                await replica.settled()
            self._used_at = time.monotonic()
            if not all(other._pool.replicas for other in self._group):
                await self._doze()
        while True:
            wanted.clear()
            if self._desired.dozing and pool.queued():
                await self._wake_for_requests()
            elif self._desired.dozing:
                await wanted.wait()
            elif (left := self._seconds_left()) > 0:
                with anyio.move_on_after(left):
                    await wanted.wait()
            else:
                await self._doze(unless_used=True)

    def _is_busy(self) -> bool:
        pool = self._pool
        return bool(pool.queued() or pool.maps.started or any(r.load for r in pool.replicas))

    def _seconds_left(self) -> float:
        if self._is_busy():
            return self._seconds
        used_at = max(self._used_at, *(replica.active_at for replica in self._pool.replicas))
        return used_at + self._seconds - time.monotonic()

    async def _doze(self, *, unless_used: bool = False) -> None:
        """Discard the weights, unless work has come or the user has put the stage to sleep."""
        pool, desired = self._pool, self._desired

        async def work() -> None:
            if desired.asleep or self._is_busy() or (unless_used and self._seconds_left() > 0):
                return
            desired.dozing = True
            try:
                await self._change().apply(Sleep(2, answer_from=None))
            finally:
                desired.dozing = bool(desired.asleep)
                pool.dispatch()

        try:
            if any(replica.state == "ready" for replica in pool.replicas):
                await pool.replica_set.in_turn(work)
        except OmniError as error:
            log.warning("stage %r is idle, but could not sleep: %s", pool.name, error)
        if desired.asleep or not unless_used or self._seconds_left() <= 0:
            self._used_at = time.monotonic()  # The next try comes after another timeout.

    async def _wake_for_requests(self) -> None:
        try:
            await self._pool.replica_set.in_turn(self._keep_awake)
        except OmniError as error:
            for request in self._pool.queued():
                self._pool.fail(request, copy_of(error, f"{error} (while it was waking)"))

    async def _keep_awake(self) -> None:
        """Wake the stage if it is dozing, and restart the timeout. The caller has its turn."""
        if self._desired.dozing:
            async with self._loading:
                await self._wake_with_room()
            self._desired.dozing = False
            self._desired.wanted.set()
            self._pool.dispatch()
        self._used_at = time.monotonic()

    async def _wake_with_room(self) -> None:
        deadline = time.monotonic() + self._pool.options.init_timeout
        while True:
            try:
                await self._change().apply(WakeUp([*self._desired.sleep_tags], answer_from=None))
                return
            except StageError:  # Most likely, there was no memory for the weights.
                if not await self._make_room(deadline):
                    raise

    async def _make_room(self, deadline: float) -> bool:
        """Put another stage to sleep, once one is idle. Return False if there is none to be had."""
        with suppress(TimeoutError), anyio.fail_after(deadline - time.monotonic()):
            while awake := [each for each in self._group if each._is_awake()]:
                other = min(awake, key=IdleSleep._seconds_left)
                if not other._is_busy():
                    await other._doze()
                    return other._desired.dozing or other._is_busy()
                await asyncio.sleep(_POLL_S)
        return False

    def _is_awake(self) -> bool:
        up = any(replica.state == "ready" for replica in self._pool.replicas)
        return up and not self._desired.asleep

    def _change(self) -> Change:
        return Change(self._pool, self._pool.name, self._pool.options.init_timeout)
