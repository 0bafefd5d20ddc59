"""Makes one change to all of a stage's replicas at a safe point, or to none of them."""

import time
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from contextlib import asynccontextmanager, contextmanager
from typing import Any, TypeVar

import anyio
from msgspec import structs

from ...transport.calls import Call, Control, Preparation, Sleep, UpdateWeights
from ...transport.errors import (
    Aborted,
    ConfigError,
    DeadlineExceeded,
    InvalidRequest,
    OmniError,
    StageAsleep,
    StageDied,
    StageError,
    a_stage,
)
from ..config.arguments import checked_seconds
from ..replicas.replica import Replica
from .pool import StagePool

T = TypeVar("T")


class Change:
    """One control operation on a stage, with a `timeout` for all of its waiting.

    The work itself is a kind of loading, and has the stage's `init_timeout`. Giving up on it sooner
    would leave its outcome unknown."""

    def __init__(self, pool: StagePool, stage: str, timeout: float) -> None:
        self.pool, self.stage = pool, stage
        self.timeout = checked_seconds("timeout", timeout)
        self._deadline = time.monotonic() + self.timeout

    def require(self, control: type[Control]) -> None:
        """Raise unless the stage's type handles this control call."""
        if control.method not in self.pool.ready.controls:
            name, kind = self.stage, a_stage(self.pool.options.type)
            raise InvalidRequest(f"stage {name!r}: {kind} has no {control.method}", stage=name)

    def check_awake(self, method: str) -> None:
        if "weights" in self.pool.desired.asleep:
            problem = f"is asleep, and {method} needs its weights: call wake_up"
            raise StageAsleep(f"stage {self.stage!r} {problem}", stage=self.stage)

    @contextmanager
    def _waiting(self, what: str) -> Iterator[None]:
        """Raise DeadlineExceeded if the block outlasts the deadline."""
        with anyio.move_on_after(max(0, self._deadline - time.monotonic())) as scope:
            yield
        if scope.cancelled_caught:
            name, late = self.stage, f"still waiting for {what} after {self.timeout:g} s"
            message = f"stage {name!r}: nothing was changed, as it was {late}"
            raise DeadlineExceeded(message, stage=name)

    async def in_turn(self, work: Callable[[], Awaitable[T]]) -> T:
        """Run `work` after the stage's earlier changes. It goes on if the caller is cancelled."""

        async def when_awake() -> T:
            await self._keep_awake()
            return await work()

        return await self.pool.replica_set.in_turn(when_awake, self._waiting)

    async def wake_if_idle(self) -> None:
        """Wake a stage that sleeps because of its `idle_timeout`, for a call that takes no turn."""
        if self.pool.desired.dozing:
            await self.pool.replica_set.in_turn(self._keep_awake, self._waiting)
        else:
            await self._keep_awake()

    async def _keep_awake(self) -> None:
        if self.pool.keep_awake:
            began = time.monotonic()
            await self.pool.keep_awake()
            self._deadline += time.monotonic() - began  # That was work, not waiting.

    async def let_pass(self, lora: str | None = None) -> None:
        """Wait until the requests made so far, or those that use `lora`, are through the stage."""
        made = [(each, user.stage) for user in self.pool.users for each in user.requests.values()]
        for request, name in [(r, name) for r, name in made if lora is None or r.uses(name, lora)]:
            with self._waiting("the requests that were made before"):
                await request.passed(name)

    async def ask(self, call: Call) -> list[Any]:
        """Make a call that needs no safe point, on the replicas that are up."""
        return await self.pool.replica_set.call(call, self.timeout, await self._ready())

    async def prepare(self, call: Preparation) -> Any:
        """Make a call that changes nothing on the least loaded replica, while all go on serving."""
        replica = min(await self._ready(), key=lambda replica: replica.load)
        began, limit = time.monotonic(), self.pool.options.init_timeout
        [answer] = await self.pool.replica_set.call(structs.replace(call, rank=0), limit, [replica])
        self._deadline += time.monotonic() - began  # That was work, not waiting.
        return answer

    def _up(self) -> list[Replica]:
        return [replica for replica in self.pool.replicas if replica.state == "ready"]

    async def _ready(self) -> list[Replica]:
        """Return the replicas that are up, once there are any. The others catch up later."""
        name, replicas = self.stage, self.pool.replicas
        while not self._up():
            coming = [replica for replica in replicas if replica.state not in ("failed", "stopped")]
            if not coming and replicas[0].state == "stopped":
                raise Aborted("the orchestrator was closed")
            if not coming:
                raise StageDied(f"stage {name!r} is down: {replicas[0].last_error}", stage=name)
            with self._waiting("a replica to load"):
                await coming[0].settled()
        return self._up()

    @asynccontextmanager
    async def safe_point(self, *, drain: bool) -> AsyncIterator[list[Replica]]:
        """Yield the replicas that are up, while no other replica can catch up and start serving.

        With `drain`, no replica holds a request meanwhile, and new ones wait in the queue."""
        desired = self.pool.desired
        while True:
            await self._ready()
            with self._waiting("a replica to catch up"):
                await desired.lock.acquire()
            try:
                if drain:
                    with self._waiting("the items of its running requests"):
                        await self.pool.maps.finish()
                    desired.holding = True
                    with self._waiting("its running requests"):
                        for replica in self.pool.replicas:
                            await replica.idle()
                if replicas := self._up():  # Otherwise, all have died during the drain.
                    yield replicas
                    return
            finally:
                desired.holding = False
                desired.lock.release()
                self.pool.dispatch()

    async def apply(self, call: Call, *, drain: bool = False) -> dict[int, Any]:
        """Make the call at a safe point, and return the answers by replica index.

        Once any replica has made the change, it is part of the desired state. A replica that may
        differ from that state is killed, so that its next process catches up."""
        pool, limit = self.pool, self.pool.options.init_timeout
        async with self.safe_point(drain=drain) as replicas:
            outcomes = await pool.replica_set.outcomes(call, limit, replicas)
            answers = {
                i: each for i, each in outcomes.items() if not isinstance(each, BaseException)
            }
            if answers:
                pool.desired.apply(call)
                pool.desired.model_changes += drain
            for replica, error in zip(replicas, outcomes.values(), strict=True):
                left_behind = bool(answers) and isinstance(error, OmniError)
                unknown = isinstance(error, DeadlineExceeded)
                half_made = isinstance(call, Sleep | UpdateWeights) and isinstance(
                    error, StageError
                )
                if (left_behind or unknown or half_made) and replica.state == "ready":
                    replica.client.kill(f"was ended: {call.method} failed on it ({error})")
            if not answers:
                raise outcomes[replicas[0].index]
            return answers


def located(locate: Callable[..., str], *args: Any) -> str:
    """Find a path in the way that a config does, but raise InvalidRequest and not ConfigError."""
    try:
        return locate(*args)
    except ConfigError as error:
        raise InvalidRequest(str(error)) from None
