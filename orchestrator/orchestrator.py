"""The async API: starts a pipeline's stages and takes requests for them."""

import asyncio
import itertools
import random
from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import asynccontextmanager
from typing import Any, Self

import anyio
from msgspec.structs import replace

from ..transport.errors import Aborted, InvalidRequest, OmniError, Overloaded, unknown
from .arguments import checked_seed, named_inputs, stage_params
from .config import load_config
from .feed import Feed, Item, Requests
from .flight import Flight
from .mailbox import Mailbox
from .results import Event, Inputs, Outcome, Params, ReplicaHealth, Request, Result
from .sources import ConfigLike
from .stage import Stage
from .threads import ThreadShares


class Orchestrator:
    """Use it with `async with`, or call `start` and `close`, all on one asyncio loop."""

    def __init__(self, config: ConfigLike) -> None:
        self.config = load_config(config)
        threads = ThreadShares(self.config.stages.values())
        self._stages = {
            name: Stage(name, options, threads, self._on_loaded)
            for name, options in self.config.stages.items()
        }
        self._flights: dict[str, Flight] = {}
        self._state = "new"
        self._numbers = itertools.count()
        self._random = random.Random()  # a user's random.seed() must not repeat the drawn seeds
        self._room = asyncio.Event()

    async def __aenter__(self) -> Self:
        await self.start()
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def start(self) -> None:
        """Loads all stages side by side. If one fails, the others are stopped."""
        if self._state != "new":
            raise RuntimeError("an orchestrator starts only once")
        self._state = "starting"
        self._loaded: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        try:
            for stage in self._stages.values():
                stage.start()
            await self._loaded
            if self._state != "starting":
                raise Aborted("the orchestrator was closed")
        except BaseException:
            await self.close()
            raise
        self._signatures = {name: stage.signature for name, stage in self._stages.items()}
        self._state = "running"

    def _on_loaded(self, stage: Stage, error: OmniError | None) -> None:
        if self._loaded.done():
            return
        try:
            if error is not None:
                raise error
            self.config.check_signature(stage.name, stage.signature)
        except OmniError as failure:
            self._loaded.set_exception(failure)
        else:
            if all(replica.ready for s in self._stages.values() for replica in s.replicas):
                self._loaded.set_result(None)

    async def close(self) -> None:
        """Aborts what is running, and returns once every stage's process has gone."""
        if self._state == "starting" and not self._loaded.done():
            self._loaded.set_result(None)
        self._state = "closed"
        replicas = [replica for stage in self._stages.values() for replica in stage.replicas]
        for replica in replicas:
            replica.close()
        for flight in list(self._flights.values()):
            flight.fail(Aborted("the orchestrator was closed"))
        with anyio.CancelScope(shield=True):
            for client in [client for replica in replicas for client in replica.clients]:
                await client.exited.wait()

    async def generate(
        self,
        request: Inputs,
        *,
        seed: int | None = None,
        params: Params | None = None,
        request_id: str | None = None,
        timeout: float | None = None,
    ) -> Result:
        """Runs one request. Cancelling the calling task aborts it."""
        ended: asyncio.Future[Result] = asyncio.get_running_loop().create_future()

        def on_end(outcome: Outcome) -> None:
            if ended.done():
                return
            if isinstance(outcome, Result):
                ended.set_result(outcome)
            else:
                ended.set_exception(outcome)

        flight = self._launch(Request(request, seed, params, request_id, timeout), None, on_end)
        try:
            return await ended
        except asyncio.CancelledError:
            flight.abort()
            raise

    @asynccontextmanager
    async def stream(
        self,
        request: Inputs,
        *,
        seed: int | None = None,
        params: Params | None = None,
        request_id: str | None = None,
        timeout: float | None = None,
    ) -> AsyncIterator[AsyncIterator[Event]]:
        """Yields a request's events, the last being its Result. Leaving the block aborts it."""
        events: Mailbox[Event] = Mailbox()

        def on_end(outcome: Outcome) -> None:
            if isinstance(outcome, Result):
                events.put(outcome)
            events.close(outcome if isinstance(outcome, OmniError) else None)

        whole = Request(request, seed, params, request_id, timeout)
        flight = self._launch(whole, events.put, on_end)
        try:
            yield events
        finally:
            flight.abort()

    @asynccontextmanager
    async def generate_many(
        self,
        requests: Requests,
        *,
        seed: int | None = None,
        params: Params | None = None,
        concurrency: int | None = None,
    ) -> AsyncIterator[AsyncIterator[tuple[int, Outcome]]]:
        """Yields (index, Result or OmniError) as each request ends. At most `concurrency` are
        running or waiting to be taken. `seed` and `params` are for items that have none."""
        if isinstance(requests, str | Mapping):
            raise InvalidRequest("generate_many takes an iterable of requests, not one request")
        if concurrency is not None and concurrency < 1:
            raise InvalidRequest("concurrency: expected at least 1")

        def launch(item: Item, on_end: Callable[[Outcome], None]) -> Flight:
            own = item if isinstance(item, Request) else Request(item)
            own_seed = seed if own.seed is None else own.seed
            own_params = params if own.params is None else own.params
            return self._launch(replace(own, seed=own_seed, params=own_params), None, on_end)

        feed = Feed(launch, self._wait_for_room, concurrency or self.concurrency)
        # Not a task group: that would wrap the caller's own errors in an ExceptionGroup.
        feeder = asyncio.create_task(feed.run(requests))
        try:
            yield feed.outcomes
        finally:
            feeder.cancel()
            feed.abort()
            with anyio.CancelScope(shield=True):
                await asyncio.wait([feeder])

    async def _wait_for_room(self) -> None:
        while len(self._flights) >= self.config.max_requests:
            self._room.clear()
            await self._room.wait()
        self._check_running()

    @property
    def concurrency(self) -> int:
        """How many requests at once keep every stage's batches full."""
        stages = self.config.stages.values()
        return min(self.config.max_requests, sum(s.replicas * s.max_batch_size for s in stages))

    async def abort(self, request_id: str) -> bool:
        """Stops a request at its next step. False if no such request is running."""
        if flight := self._flights.get(request_id):
            flight.abort()
        return flight is not None

    async def rpc(
        self, stage: str, method: str, /, *args: Any, timeout: float = 60, **kwargs: Any
    ) -> list[Any]:
        """Calls a method on each of a stage's replicas, between two of its steps."""
        self._check_running()
        if stage not in self._stages:
            raise InvalidRequest(unknown("stage", stage, self._stages))
        if not isinstance(method, str):
            raise InvalidRequest("method: expected a name")
        _check_timeout(timeout)
        replicas = self._stages[stage].replicas
        calls = (replica.client.call(method, list(args), kwargs, timeout) for replica in replicas)
        answers = await asyncio.gather(*calls, return_exceptions=True)
        for answer in answers:
            if isinstance(answer, BaseException):
                raise answer
        return answers

    def health(self) -> dict[str, list[ReplicaHealth]]:
        return {name: [r.health() for r in stage.replicas] for name, stage in self._stages.items()}

    def _check_running(self) -> None:
        if self._state == "closed":
            raise Aborted("the orchestrator was closed")
        if self._state != "running":
            raise RuntimeError("the orchestrator has not started: enter it with `async with`")

    def _launch(
        self,
        request: Request,
        on_event: Callable[[Event], None] | None,
        on_end: Callable[[Outcome], None],
    ) -> Flight:
        self._check_running()
        id = request.request_id
        if id is None:
            id = next(i for n in self._numbers if (i := f"request-{n}") not in self._flights)
        elif not isinstance(id, str) or not id:
            raise InvalidRequest("request_id: expected a string that is not empty")
        elif id in self._flights:
            raise InvalidRequest(f"request_id: {id!r} is running already")
        if len(self._flights) >= self.config.max_requests:
            raise Overloaded(f"{len(self._flights)} requests are running, which is max_requests")
        if request.timeout is not None:
            _check_timeout(request.timeout)
        inputs = named_inputs(request.inputs)
        seed = self._random.getrandbits(32) if request.seed is None else checked_seed(request.seed)
        params = stage_params(self.config, self._signatures, inputs, request.params, seed)

        def forget(outcome: Outcome) -> None:
            del self._flights[id]
            self._room.set()
            on_end(outcome)

        flight = Flight(id, seed, self.config, self._stages, params, on_event, forget)
        self._flights[id] = flight
        flight.start(inputs, request.timeout)
        return flight


def _check_timeout(timeout: float) -> None:
    if not isinstance(timeout, int | float) or not 0 <= timeout <= 1e8:
        raise InvalidRequest(f"timeout: expected a number of seconds, got {timeout!r}")
