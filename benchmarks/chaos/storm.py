"""The run itself. The seed fixes each request's fate and the order of signals, not their timing."""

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
FATES = {"plain": 45, "streamed": 35, "dropped": 7, "aborted": 7, "malformed": 6}


class Storm:
    def __init__(self, graph: Graph, seed: int) -> None:
        self._graph = graph
        self._seed = seed
        self._draws = random.Random(seed)
        self._calm: dict[int, tuple[Any, ...]] = {}
        self._ended = asyncio.Event()
        self.counts: Counter[str] = Counter()
        self.faults: list[str] = []
        self.censuses: list[census.Census] = []

    async def run(self, requests: int, kills: int, rounds: int) -> None:
        """Each round has its share of the requests and kills, and ends in a census."""
        async with Orchestrator(self._graph.config) as omni:
            numbers = range(min(requests, self._graph.distinct or requests))
            async with omni.generate_many(map(self._graph.request, numbers)) as outcomes:
                async for number, outcome in outcomes:
                    if isinstance(outcome, OmniError):
                        raise outcome
                    self._calm[number] = self._graph.summary(outcome)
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
                    self._sabotage(signals, len(share)),
                    *(self._call(callers) for _ in range(CALLERS)),
                )
                await self._come_to_rest()
                self.censuses.append(census.take())
        if self.counts["ended"] != requests:
            self.faults.append(f"{self.counts['ended']} of {requests} requests ended")

    def _on_failure(self, failure: Failure) -> None:
        self.counts["deaths"] += 1
        self.counts["requests on board at a death"] += failure.requests

    async def _sabotage(self, signals: list[signal.Signals], requests: int) -> None:
        """Spreads the signals over the requests, and aims each at a process, serving or loading."""
        began = self.counts["ended"]
        self._struck: set[int] = set()
        for count, number in enumerate(signals, 1):
            while self.counts["ended"] - began < requests * count // (len(signals) + 1):
                self._ended.clear()
                await self._ended.wait()
            pick = self._draws.random()
            while not (pids := self._unhurt("ready", "restarting")):
                await asyncio.sleep(0.01)
            pid = pids[int(pick * len(pids))]
            self._struck.add(pid)
            os.kill(pid, number)
            self.counts[number.name] += 1

    def _unhurt(self, *states: str) -> list[int]:
        replicas = (replica for stage in self._omni.health().values() for replica in stage)
        return [r.pid for r in replicas if r.state in states and r.pid not in self._struck]

    async def _come_to_rest(self) -> None:
        health = self._omni.health()
        with anyio.fail_after(HUNG_S):
            while len(self._unhurt("ready")) < sum(map(len, health.values())):
                await asyncio.sleep(0.05)
        for name in health:
            if any(await self._omni.rpc(name, "jobs")):
                self.faults.append(f"stage {name!r} holds requests that have ended")
        await asyncio.sleep(0.5)  # ZMQ closes its descriptors in the background

    async def _call(self, numbers: Iterator[int]) -> None:
        for number in numbers:
            draws = random.Random(f"{self._seed} {number}")
            (fate,) = draws.choices(list(FATES), list(FATES.values()))
            try:
                with anyio.fail_after(HUNG_S):
                    fault = await self._meet(fate, number, draws)
            except TimeoutError:
                fault = "it hung"
            except OmniError as error:
                fault = f"it failed: {error!r}"
            if fault:
                self.faults.append(f"request {number} ({fate}): {fault}")
            self.counts.update([fate, "ended"])
            self._ended.set()

    async def _meet(self, fate: str, number: int, draws: random.Random) -> str | None:
        """Returns what went wrong."""
        id, which = f"r{number}", number % len(self._calm)
        request, calm = self._graph.request(which), self._calm[which]
        if fate == "malformed":
            request = draws.choice(self._graph.malformed)
            with suppress(InvalidRequest, StageError):
                await self._omni.generate(request.inputs, **_options(request, id, 0))
                return "it was not refused"
            return None
        options = _options(request, id, draws.choice([0, 0, 0, 1, -1]))
        if fate in ("plain", "aborted"):
            running = asyncio.create_task(self._omni.generate(request.inputs, **options))
            if fate == "aborted":
                await asyncio.sleep(draws.random() / 10)
                if await self._omni.abort(id):
                    with suppress(Aborted):
                        await running
                        return "it finished after its abort"
                    return None
            return self._compare(await running, id, calm)

        events, wanted = [], draws.randrange(1, 6) if fate == "dropped" else None
        async with self._omni.stream(request.inputs, **options) as stream:
            async for event in stream:
                events.append(event)
                if len(events) == wanted:
                    break
        text = "".join(event.text for event in events if isinstance(event, TextDelta))
        if len(events) == wanted:
            return None if calm[0].startswith(text) else f"its stream began {text!r}"
        ends = [e.stage for e in events if isinstance(e, StageDone)]
        results = [event for event in events if isinstance(event, Result)]
        if text != calm[0] or sorted(ends) != sorted(self._omni.config.stages) or len(results) != 1:
            return f"it streamed {text!r}, the ends of {ends} and {len(results)} results"
        return self._compare(results[0], id, calm)

    def _compare(self, result: Result, id: str, calm: tuple[Any, ...]) -> str | None:
        self.counts["results compared"] += 1
        if result.request_id != id or not same(self._graph.summary(result), calm):
            return "its result differs from the calm run's"
        return None


def _options(request: Request, id: str, priority: int) -> dict[str, Any]:
    return {"seed": request.seed, "params": request.params, "request_id": id, "priority": priority}


def leaks(censuses: list[census.Census]) -> list[str]:
    """What must hold exactly. The number of segments follows the ages of the replicas."""
    first = censuses[0]
    return [
        f"round {round}: {now}, after {first}"
        for round, now in enumerate(censuses, 1)
        if now.orphans or now.processes != first.processes or now.descriptors > first.descriptors
    ]
