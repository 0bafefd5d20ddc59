"""Sends the requests, at a rate or from a number of clients, and records their times."""

import asyncio
import itertools
import math
import random
import time
from collections.abc import Awaitable, Callable, Iterator, Sequence
from dataclasses import dataclass, field

from msgspec import Struct

from ...transport.errors import InvalidRequest, OmniError
from ..run.rows import Row, derived_seed
from .figures import INVALID, UNREACHABLE, Failure, Run, Sample

TRIAL_ROWS = 8  # if this many prompts at the start are all invalid, the rest are not tried
PAUSE_S = 0.1  # a client waits this long after a failure, or instant failures would make it spin
TICK_S = 0.02  # the interval of the timer that measures how far this thread is behind
BURST = 32  # the most overdue requests that are sent before any answer is read


class Plan(Struct, kw_only=True):
    """What to send: a rate or a concurrency, and a number of requests or a duration."""

    rate: float | None = None
    concurrency: int | None = None
    requests: int | None = None
    duration: float | None = None
    seed: int
    timeout: float


def arrivals(rate: float, seed: int) -> Iterator[float]:
    """Yield the seconds at which the requests of a Poisson process are due, the first at 0."""
    draws = random.Random(seed)
    return itertools.accumulate((draws.expovariate(rate) for _ in itertools.count()), initial=0.0)


@dataclass
class LoadGenerator:
    """Sends the rows in turn as the plan says, and collects the measurements in `run`."""

    # Runs one row with a seed, and fills in the sample's `first`, `stages`, `tokens` or `failure`.
    send: Callable[[Row, int, Sample], Awaitable[None]]
    rows: Sequence[Row]
    plan: Plan
    run: Run = field(default_factory=Run)
    _invalid: int = 0  # among the first TRIAL_ROWS requests

    async def send_all(self) -> None:
        """Return once every request has ended. Raise if no further request could succeed."""
        began, cpu_began = time.perf_counter(), time.thread_time()
        self._end = began + (self.plan.duration or math.inf)
        self._tick(began)
        try:
            async with asyncio.TaskGroup() as tasks:
                if self.plan.rate:
                    await self._arrive(self.plan.rate, began, tasks)
                for _ in range(self.plan.concurrency or 0):
                    tasks.create_task(self._client())
        except* OmniError as group:
            raise group.exceptions[0] from None
        finally:
            self._timer.cancel()
            self.run.seconds = time.perf_counter() - began
            self.run.cpu_s = time.thread_time() - cpu_began

    def _tick(self, due: float) -> None:
        """Add this timer's delay to `stalled_s`, and set the next timer."""
        now = time.perf_counter()
        self.run.stalled_s += max(0, now - due)
        self._timer = asyncio.get_running_loop().call_later(TICK_S, self._tick, now + TICK_S)

    async def _arrive(self, rate: float, began: float, tasks: asyncio.TaskGroup) -> None:
        """Start each request when it is due, without waiting for earlier ones."""
        for offset in arrivals(rate, self.plan.seed):
            due = began + offset
            if self.run.sent == self.plan.requests:
                return
            # The quiet end of a duration is part of the run, or a light load would seem heavy.
            while (early := min(due, self._end) - time.perf_counter()) > 0:
                await asyncio.sleep(max(early, 0.001))  # uvloop rounds to whole milliseconds
            if time.perf_counter() >= self._end:
                return
            self.run.sent += 1
            tasks.create_task(self._request(self.run.sent - 1, due))
            if self.run.sent % BURST == 0:
                await asyncio.sleep(0)

    async def _client(self) -> None:
        """Send one request after another."""
        while self.run.sent != self.plan.requests and (now := time.perf_counter()) < self._end:
            self.run.sent += 1
            if not await self._request(self.run.sent - 1, now):
                await asyncio.sleep(PAUSE_S)

    async def _request(self, number: int, due: float) -> bool:
        """Send one request, record its sample, and return whether it succeeded."""
        row, plan = self.rows[number % len(self.rows)], self.plan
        seed = derived_seed(plan.seed, number) if row.seed is None else row.seed
        sample = Sample(due, time.perf_counter())
        try:
            async with asyncio.timeout(plan.timeout):
                await self.send(row, seed, sample)
        except TimeoutError:
            sample.failure = Failure("timeout", f"not done in the --timeout of {plan.timeout:g} s")
        sample.ended = time.perf_counter()
        self.run.samples.append(sample)
        if (failure := sample.failure) is None:
            return True
        if failure.kind == UNREACHABLE:
            raise OmniError(failure.message)
        trial = min(len(self.rows), TRIAL_ROWS)
        self._invalid += failure.kind == INVALID and number < trial
        if self._invalid == trial:
            which = "the request is" if trial == 1 else f"the first {trial} prompts are all"
            raise InvalidRequest(f"{which} invalid: {failure.message}")
        return False
