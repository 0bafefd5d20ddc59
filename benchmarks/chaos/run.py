"""The chaos run. The seed fixes each request's kind and the signals' order, but no timing."""

import asyncio
import os
import random
import signal
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import anyio

from omnistage import (
    Aborted,
    Failure,
    InvalidRequest,
    OmniError,
    Orchestrator,
    Request,
    Result,
    StageDone,
    StageError,
    TextDelta,
)

from . import census
from .graphs import Graph, same

CALLERS = 48
HUNG_S = 300
KINDS = {"plain": 45, "streamed": 35, "dropped": 7, "aborted": 7, "malformed": 6}


class ChaosRun:
    """Sends requests while it signals the stages, and compares them with an undisturbed run."""

    def __init__(self, graph: Graph, seed: int) -> None:
        self._graph = graph
        self._seed = seed
        self._draws = random.Random(seed)
        self._expected: dict[int, tuple[Any, ...]] = {}
        self._ended = asyncio.Event()
        self.counts: Counter[str] = Counter()
        self.faults: list[str] = []
        self.censuses: list[census.Census] = []

    async def run(self, requests: int, kills: int, rounds: int) -> None:
        """Record the expected results, then run the rounds. Each ends with a census."""
        async with Orchestrator(self._graph.config) as omni:
            numbers = range(min(requests, self._graph.distinct or requests))
            async with omni.generate_many(map(self._graph.request, numbers)) as outcomes:
                async for number, outcome in outcomes:
                    if isinstance(outcome, OmniError):
                        raise outcome
                    self._expected[number] = self._graph.summary(outcome)
            del outcome
        async with Orchestrator(self._graph.config) as self._omni:
            self._omni.on_failure(self._on_failure)
            for round in range(rounds):
                share = range(round, requests, rounds)
                signals = [signal.SIGKILL] * len(range(round, kills, rounds))
                signals += [signal.SIGSTOP] * -(-len(signals) // 5)
                self._draws.shuffle(signals)
                callers = iter(share)
                await asyncio.gather(
                    self._send_signals(signals, len(share)),
                    *(self._call(callers) for _ in range(CALLERS)),
                )
                await self._settle()
                self.censuses.append(census.take())
        if self.counts["ended"] != requests:
            self.faults.append(f"{self.counts['ended']} of {requests} requests ended")

    def _on_failure(self, failure: Failure) -> None:
        self.counts["deaths"] += 1
        self.counts["requests in a replica that died"] += failure.requests

    async def _send_signals(self, signals: list[signal.Signals], requests: int) -> None:
        """Space the signals over the requests. Each goes to a process that serves or loads."""
        began = self.counts["ended"]
        self._signalled: set[int] = set()
        for count, number in enumerate(signals, 1):
            while self.counts["ended"] - began < requests * count // (len(signals) + 1):
                self._ended.clear()
                await self._ended.wait()
            pick = self._draws.random()
            while not (pids := self._healthy("ready", "restarting")):
                await asyncio.sleep(0.01)
            pid = pids[int(pick * len(pids))]
            self._signalled.add(pid)
            os.kill(pid, number)
            self.counts[number.name] += 1

    def _healthy(self, *states: str) -> list[int]:
        """Return the pids of the replicas in these states that have had no signal."""
        replicas = (replica for stage in self._omni.health().values() for replica in stage)
        return [r.pid for r in replicas if r.state in states and r.pid not in self._signalled]

    async def _settle(self) -> None:
        """Wait until every replica is ready again, and check that none holds a request."""
        health = self._omni.health()
        with anyio.fail_after(HUNG_S):
            while len(self._healthy("ready")) < sum(map(len, health.values())):
                await asyncio.sleep(0.05)
        for name in health:
            if any(await self._omni.rpc(name, "jobs")):
                self.faults.append(f"stage {name!r} holds requests that have ended")
        await asyncio.sleep(0.5)  # ZMQ closes its descriptors in the background

    async def _call(self, numbers: Iterator[int]) -> None:
        """Be one client, which sends request after request and records their faults."""
        for number in numbers:
            draws = random.Random(f"{self._seed} {number}")
            (kind,) = draws.choices(list(KINDS), list(KINDS.values()))
            try:
                with anyio.fail_after(HUNG_S):
                    fault = await self._request(kind, number, draws)
            except TimeoutError:
                fault = "it hung"
            except OmniError as error:
                fault = f"it failed: {error!r}"
            if fault:
                self.faults.append(f"request {number} ({kind}): {fault}")
            self.counts.update([kind, "ended"])
            self._ended.set()

    async def _request(self, kind: str, number: int, draws: random.Random) -> str | None:
        """Send one request of this kind. Return what went wrong, or None."""
        id, which = f"r{number}", number % len(self._expected)
        request, expected = self._graph.request(which), self._expected[which]
        if kind == "malformed":
            request = draws.choice(self._graph.malformed)
            with suppress(InvalidRequest, StageError):
                await self._omni.generate(request.inputs, **_options(request, id, 0))
                return "it was not refused"
            return None
        options = _options(request, id, draws.choice([0, 0, 0, 1, -1]))
        if kind in ("plain", "aborted"):
            running = asyncio.create_task(self._omni.generate(request.inputs, **options))
            if kind == "aborted":
                await asyncio.sleep(draws.random() / 10)
                if await self._omni.abort(id):
                    with suppress(Aborted):
                        await running
                        return "it finished after its abort"
                    return None
            return self._compare(await running, id, expected)

        events, wanted = [], draws.randrange(1, 6) if kind == "dropped" else None
        async with self._omni.stream(request.inputs, **options) as stream:
            async for event in stream:
                events.append(event)
                if len(events) == wanted:
                    break
        text = "".join(event.text for event in events if isinstance(event, TextDelta))
        if len(events) == wanted:
            return None if expected[0].startswith(text) else f"its stream began {text!r}"
        ends = [e.stage for e in events if isinstance(e, StageDone)]
        results = [event for event in events if isinstance(event, Result)]
        if (
            text != expected[0]
            or sorted(ends) != sorted(self._omni.config.stages)
            or len(results) != 1
        ):
            return f"it streamed {text!r}, the ends of {ends} and {len(results)} results"
        return self._compare(results[0], id, expected)

    def _compare(self, result: Result, id: str, expected: tuple[Any, ...]) -> str | None:
        self.counts["results compared"] += 1
        if result.request_id != id or not same(self._graph.summary(result), expected):
            return "its result differs from the undisturbed run's"
        return None


def _options(request: Request, id: str, priority: int) -> dict[str, Any]:
    return {"seed": request.seed, "params": request.params, "request_id": id, "priority": priority}


def leaks(censuses: list[census.Census]) -> list[str]:
    """Describe each round that leaked a process, a descriptor or a dead stage's segment.

    The number of segments is not compared, because it depends on the replicas' ages.
    """
    first = censuses[0]
    return [
        f"round {round}: {now}, after {first}"
        for round, now in enumerate(censuses, 1)
        if now.orphans or now.processes != first.processes or now.descriptors > first.descriptors
    ]
