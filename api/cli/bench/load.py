"""Sends the requests, at a rate or from a number of clients, and keeps their times."""

import asyncio
import itertools
import math
import random
import time
from collections.abc import Iterator, Sequence
from typing import Any, Protocol

from msgspec import Struct

from ...transport.errors import InvalidRequest, OmniError
from ..run.input_files import Pictures
from ..run.rows import Row, derived_seed
from .figures import INVALID, UNREACHABLE, Failure, Node, Sample, Steps

TRIAL_ROWS = 8  # if so many prompts at the start are all invalid, the rest are not tried
PAUSE_S = 0.1  # of a client after a failure, which may take no time
TICK_S = 0.02
BURST = 32  # overdue requests that leave before any answer is read


class Target(Protocol):
    nodes: list[Node]  # the stages that will run, in the graph's order; known once it is open

    def read(self, files: Pictures) -> dict[str, Any]:
        """Input files, as `send` takes them among a row's inputs."""

    async def open(self) -> None: ...
    async def close(self) -> None: ...
    async def steps(self) -> dict[str, Steps]: ...

    async def send(self, row: Row, seed: int, sample: Sample) -> None:
        """Fills in the sample's `first`, `stages` and `tokens`, or its `failure`."""


class Plan(Struct, frozen=True):
    """Has a rate or a concurrency, and a number of requests or a duration."""

    rate: float | None
    concurrency: int | None
    requests: int | None
    duration: float | None
    seed: int
    timeout: float


def arrivals(rate: float, seed: int) -> Iterator[float]:
    """The seconds at which the requests of a Poisson process are due, the first at 0."""
    draws = random.Random(seed)
    return itertools.accumulate((draws.expovariate(rate) for _ in itertools.count()), initial=0.0)


class Load:
    def __init__(self, target: Target, rows: Sequence[Row], plan: Plan) -> None:
        self.samples: list[Sample] = []  # of the requests that have ended
        self.sent = 0
        self.stalled_s = 0.0
        self._target = target
        self._rows = rows
        self._plan = plan
        self._invalid = 0

    async def run(self) -> None:
        """Returns once all that were sent have ended. Raises if there is no use in going on."""
        plan, began = self._plan, time.perf_counter()
        self._end = began + (plan.duration or math.inf)
        self._tick(began)
        try:
            async with asyncio.TaskGroup() as tasks:
                if plan.rate:
                    await self._arrive(plan.rate, began, tasks)
                for _ in range(plan.concurrency or 0):
                    tasks.create_task(self._client())
        except* OmniError as group:
            raise group.exceptions[0] from None
        finally:
            self._timer.cancel()

    def _tick(self, due: float) -> None:
        now = time.perf_counter()
        self.stalled_s += max(0, now - due)
        self._timer = asyncio.get_running_loop().call_later(TICK_S, self._tick, now + TICK_S)

    async def _arrive(self, rate: float, began: float, tasks: asyncio.TaskGroup) -> None:
        for offset in arrivals(rate, self._plan.seed):
            due = began + offset
            if self.sent == self._plan.requests:
                return
            # The quiet end of a duration is part of the run, or a light load would seem heavy.
            while (early := min(due, self._end) - time.perf_counter()) > 0:
                await asyncio.sleep(max(early, 0.001))  # uvloop rounds to whole milliseconds
            if time.perf_counter() >= self._end:
                return
            self.sent += 1
            tasks.create_task(self._request(self.sent - 1, due))
            if self.sent % BURST == 0:
                await asyncio.sleep(0)

    async def _client(self) -> None:
        while self.sent != self._plan.requests and (now := time.perf_counter()) < self._end:
            self.sent += 1
            if not await self._request(self.sent - 1, now):
                await asyncio.sleep(PAUSE_S)

    async def _request(self, number: int, due: float) -> bool:
        row, plan = self._rows[number % len(self._rows)], self._plan
        seed = derived_seed(plan.seed, number) if row.seed is None else row.seed
        sample = Sample(due, time.perf_counter())
        try:
            async with asyncio.timeout(plan.timeout):
                await self._target.send(row, seed, sample)
        except TimeoutError:
            sample.failure = Failure(
                "timeout", f"no end within the --timeout of {plan.timeout:g} s"
            )
        sample.ended = time.perf_counter()
        self.samples.append(sample)
        if (failure := sample.failure) is None:
            return True
        if failure.kind == UNREACHABLE:
            raise OmniError(failure.message)
        trial = min(len(self._rows), TRIAL_ROWS)
        self._invalid += failure.kind == INVALID and number < trial
        if self._invalid == trial:
            which = "the request is" if trial == 1 else f"the first {trial} prompts are all"
            raise InvalidRequest(f"{which} invalid: {failure.message}")
        return False
