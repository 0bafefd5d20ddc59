"""The chaos run. The seed fixes each request's kind and the signals' order, but no timing."""

import asyncio
import itertools
import math
import os
import random
import signal
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import Any, NamedTuple

import anyio

from omnistage import (
    Aborted,
    Failure,
    InvalidRequest,
    OmniError,
    Orchestrator,
    Request,
    Result,
    Session,
    StageDone,
    StageError,
    TextDelta,
)

from . import census
from .conversation import TURNS, Conversation, Turn, record
from .graphs import Graph, same

CALLERS = 48
HUNG_S = 300
KINDS = {"plain": 45, "streamed": 35, "dropped": 7, "aborted": 7, "malformed": 6}
HELD = "requests in a replica of {} that died"


class Fault(Exception):
    """A request did not end as it should have."""


class Attempt(NamedTuple):
    """A request's id, its key in `KINDS`, and the source of its other random choices."""

    id: str
    kind: str
    draws: random.Random


class ChaosRun:
    """Sends requests while it signals the stages, and compares them with an undisturbed run."""

    def __init__(self, graph: Graph, seed: int) -> None:
        self._graph = graph
        self._seed = seed
        self._draws = random.Random(seed)
        self._expected: dict[int, tuple[Any, ...]] = {}
        self._conversations: list[list[Turn]] = []
        self._ended = asyncio.Event()
        turns = ["turns finished", "turns that left no trace"] if graph.turn_share else []
        # Each count is present from the start, so that one which stays at zero shows.
        self.counts = Counter(dict.fromkeys([*KINDS, *turns], 0))
        self.faults: list[str] = []
        self.censuses: list[census.Census] = []

    async def run(self, requests: int, kills: int, rounds: int) -> None:
        """Record the expected results, then run the rounds. Each ends with a census."""
        await self._record(requests)
        async with Orchestrator(self._graph.config) as self._omni:
            self._omni.on_failure(self._on_failure)
            stages = list(self._omni.config.stages)
            self._targets = itertools.cycle(self._draws.sample(stages, len(stages)))
            self.counts.update(dict.fromkeys(map(HELD.format, stages), 0))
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
        self.counts.update(self._graph.count_stages())
        if self.counts["ended"] != requests:
            self.faults.append(f"{self.counts['ended']} of {requests} requests ended")

    async def _record(self, requests: int) -> None:
        """Make the undisturbed run, of each distinct request and conversation."""
        graph = self._graph
        numbers = range(min(requests, graph.distinct or requests))
        async with Orchestrator(graph.calm_config or graph.config) as omni:
            async with omni.generate_many(map(graph.request, numbers)) as outcomes:
                async for number, outcome in outcomes:
                    if isinstance(outcome, OmniError):
                        raise outcome
                    self._expected[number] = graph.summary(outcome)
            conversations = range(math.ceil(len(numbers) * graph.turn_share / TURNS))
            self._conversations = await asyncio.gather(
                *(record(omni, graph, number) for number in conversations)
            )

    def _on_failure(self, failure: Failure) -> None:
        self.counts["deaths"] += 1
        self.counts["requests in a replica that died"] += failure.requests
        self.counts[HELD.format(failure.stage)] += failure.requests

    async def _send_signals(self, signals: list[signal.Signals], requests: int) -> None:
        """Space the signals over the requests.

        The stages take turns, and each signal goes to a replica that serves or loads."""
        began = self.counts["ended"]
        self._signalled: set[int] = set()
        for count, number in enumerate(signals, 1):
            while self.counts["ended"] - began < requests * count // (len(signals) + 1):
                self._ended.clear()
                await self._ended.wait()
            stage, pick = next(self._targets), self._draws.random()
            while not (pids := self._healthy([stage], "ready", "restarting")):
                await asyncio.sleep(0.01)
            pid = pids[int(pick * len(pids))]
            self._signalled.add(pid)
            os.kill(pid, number)
            self.counts[number.name] += 1

    def _healthy(self, stages: Iterable[str], *states: str) -> list[int]:
        """Return the pids of the replicas in these states that have had no signal."""
        health = self._omni.health()
        replicas = (replica for stage in stages for replica in health[stage])
        return [r.pid for r in replicas if r.state in states and r.pid not in self._signalled]

    async def _settle(self) -> None:
        """Wait until every replica is ready again, and check that none holds a request."""
        health = self._omni.health()
        with anyio.fail_after(HUNG_S):
            while len(self._healthy(health, "ready")) < sum(map(len, health.values())):
                await asyncio.sleep(0.05)
        for name in health:
            if any(await self._omni.rpc(name, "jobs")):
                self.faults.append(f"stage {name!r} holds requests that have ended")
        await asyncio.sleep(0.5)  # ZMQ closes its descriptors in the background

    async def _call(self, numbers: Iterator[int]) -> None:
        """Be one client, which sends request after request and records their faults."""
        conversation = None
        for number in numbers:
            draws = random.Random(f"{self._seed} {number}")
            (kind,) = draws.choices(list(KINDS), list(KINDS.values()))
            is_turn, fault = draws.random() < self._graph.turn_share, None
            attempt = Attempt(f"r{number}", kind, draws)
            try:
                with anyio.fail_after(HUNG_S):
                    if is_turn:
                        turns = draws.choice(self._conversations)
                        conversation = conversation or Conversation(self._omni, turns)
                        await self._turn(conversation, attempt)
                    else:
                        which = number % len(self._expected)
                        request = self._graph.request(which)
                        await self._request(self._omni, attempt, request, self._expected[which])
            except TimeoutError:
                fault = "it hung"
            except OmniError as error:
                fault = f"it failed: {error!r}"
            except Fault as error:
                fault = str(error)
            if fault:
                self.faults.append(f"{'turn' if is_turn else 'request'} {number} ({kind}): {fault}")
            if conversation and (fault or not conversation.turns):
                conversation.session.close()
                conversation = None
            self.counts.update([kind, "ended"])
            self._ended.set()
        if conversation:
            conversation.session.close()

    async def _turn(self, conversation: Conversation, attempt: Attempt) -> None:
        """Send a session's next turn, and check the history that it leaves."""
        request, expected, _ = conversation.turns[0]
        finished = await self._request(conversation.session, attempt, request, expected)
        # A turn may have finished before its stream was dropped.
        if (finished or attempt.kind == "dropped") and conversation.advance():
            self.counts["turns finished"] += 1
        elif not finished and conversation.is_unchanged():
            self.counts["turns that left no trace"] += 1
        else:
            raise Fault(f"it left the history {conversation.session.history}")

    async def _request(
        self,
        caller: Orchestrator | Session,
        attempt: Attempt,
        request: Request,
        expected: tuple[Any, ...],
    ) -> bool:
        """Send one request, and return whether it gave a result. Raise `Fault` if it went wrong."""
        id, kind, draws = attempt
        if kind == "malformed":
            request = draws.choice(self._graph.malformed)
            with suppress(InvalidRequest, StageError):
                await caller.generate(request.inputs, **_options(request, id, 0))
                raise Fault("it was not refused")
            return False
        options = _options(request, id, draws.choice([0, 0, 0, 1, -1]))
        if kind in ("plain", "aborted"):
            running = asyncio.create_task(caller.generate(request.inputs, **options))
            if kind == "aborted":
                await asyncio.sleep(draws.random() / 10)
                if await self._omni.abort(id):
                    with suppress(Aborted):
                        await running
                        raise Fault("it finished after its abort")
                    return False
            self._compare(await running, id, expected)
            return True

        events, wanted = [], draws.randrange(1, 6) if kind == "dropped" else None
        async with caller.stream(request.inputs, **options) as stream:
            async for event in stream:
                events.append(event)
                if len(events) == wanted:
                    break
        text = "".join(e.text for e in events if isinstance(e, TextDelta) and e.call is None)
        if len(events) == wanted:
            if not expected[0].startswith(text):
                raise Fault(f"its stream began {text!r}")
            return False
        ends = [e.stage for e in events if isinstance(e, StageDone)]
        results = [event for event in events if isinstance(event, Result)]
        stages = self._omni.config.stages.keys() - self._omni.config.graph.only_called
        if text != expected[0] or sorted(ends) != sorted(stages) or len(results) != 1:
            raise Fault(f"it streamed {text!r}, the ends of {ends} and {len(results)} results")
        self._compare(results[0], id, expected)
        return True

    def _compare(self, result: Result, id: str, expected: tuple[Any, ...]) -> None:
        self.counts["results compared"] += 1
        for name, count in self._graph.count_result(result).items():
            self.counts[name] += count
        if result.request_id != id or not same(self._graph.summary(result), expected):
            raise Fault("its result differs from the undisturbed run's")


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
