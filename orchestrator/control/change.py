"""Makes one change to all of a stage's replicas at a safe point, or to none."""

import asyncio
import time
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import asynccontextmanager, contextmanager
from typing import Any

import anyio

from ...transport.errors import Aborted, DeadlineExceeded, OmniError, StageDied, StageError
from ..pool.pool import StagePool
from ..replicas.replica import Replica


class Change:
    """`timeout` is for reaching the safe point. The work there is a kind of loading, and has the
    stage's `init_timeout`: giving up on it sooner would leave its outcome unknown."""

    def __init__(self, stage: StagePool, timeout: float) -> None:
        self._stage = stage.name
        self._work_s = stage.options.init_timeout
        self._replicas = stage.replicas
        self._desired = stage.desired
        self._on_release = stage.dispatch
        self._finish_maps = stage.maps.finish
        self._timeout = timeout
        self._deadline = time.monotonic() + timeout

    @contextmanager
    def waiting(self, what: str) -> Iterator[None]:
        with anyio.move_on_after(max(0, self._deadline - time.monotonic())) as scope:
            yield
        if scope.cancelled_caught:
            raise DeadlineExceeded(
                f"stage {self._stage!r}: nothing was changed, as it was still waiting for {what} "
                f"after {self._timeout:g} s",
                stage=self._stage,
            )

    async def prepare(self, method: str, *args: Any) -> Any:
        """A call that changes nothing, to one replica, while all go on serving."""
        replica = min(await self.ready(), key=lambda replica: replica.load)
        began = time.monotonic()
        answer = await replica.call(method, list(args), {}, self._work_s, control=True, rank=0)
        self._deadline += time.monotonic() - began  # that was work, not waiting
        return answer

    async def ready(self) -> list[Replica]:
        """Those that are down catch up when they come back."""
        while not (ready := [r for r in self._replicas if r.state == "ready"]):
            coming = [r for r in self._replicas if r.state not in ("failed", "stopped")]
            if not coming and self._replicas[0].state == "stopped":
                raise Aborted("the orchestrator was closed")
            if not coming:
                message = f"stage {self._stage!r} is down: {self._replicas[0].last_error}"
                raise StageDied(message, stage=self._stage)
            with self.waiting("a replica to load"):
                await coming[0].settled()
        return ready

    @asynccontextmanager
    async def safe_point(self, *, drain: bool) -> AsyncIterator[list[Replica]]:
        """With `drain`, no request is in any replica, and those that arrive wait in line."""
        desired = self._desired
        while True:
            await self.ready()
            with self.waiting("a replica to catch up"):
                await desired.lock.acquire()
            try:
                if drain:
                    with self.waiting("the items of its running requests"):
                        await self._finish_maps()
                desired.holding = drain
                for replica in self._replicas if drain else ():
                    with self.waiting("its running requests"):
                        await replica.idle()
                if ready := [r for r in self._replicas if r.state == "ready"]:
                    yield ready
                    return
            finally:
                desired.holding = False
                desired.lock.release()
                self._on_release()

    async def apply(
        self,
        method: str,
        args: list[Any],
        commit: Callable[[], None],
        *,
        drain: bool = False,
        can_tear: bool = False,
        **how: Any,
    ) -> dict[int, Any]:
        """Returns the answers by replica. If any replica makes the change, it is recorded, and one
        that did not is restarted into it. `can_tear`: a failure may have left it half made."""
        async with self.safe_point(drain=drain) as replicas:
            calls = (r.call(method, args, {}, self._work_s, control=True, **how) for r in replicas)
            outcomes = await asyncio.gather(*calls, return_exceptions=True)
            pairs = list(zip(replicas, outcomes, strict=True))
            made = {r.index: each for r, each in pairs if not isinstance(each, BaseException)}
            if made:
                commit()
                self._desired.epoch += drain
            for replica, error in pairs:
                unknown = isinstance(error, DeadlineExceeded)
                torn = can_tear and isinstance(error, StageError)
                differs = isinstance(error, OmniError) and (bool(made) or unknown or torn)
                if differs and replica.state == "ready":
                    replica.client.kill(f"was ended: {method} failed on it ({error})")
            if not made:
                raise outcomes[0]
            return made
