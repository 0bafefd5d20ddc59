"""The async API: takes requests for a pipeline."""

import asyncio
import itertools
import random
import sys
from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import asynccontextmanager
from functools import partial
from typing import Any

import anyio
from msgspec.structs import replace

from ..stages.queue import TenantShares
from ..transport.errors import InvalidRequest, OmniError, Overloaded
from ..transport.values.copying import IMMUTABLE
from .config.arguments import (
    as_submitted,
    checked_integer,
    checked_label,
    checked_seconds,
    checked_seed,
    named_inputs,
    stage_params,
    wanted_outputs,
    with_integer_seeds,
)
from .config.loading import ConfigLike
from .config.schema import Config
from .config.subgraph import Subgraph
from .control.model import Control
from .faults import reported
from .request.mailbox import Mailbox
from .request.many import Feed, Item, Requests
from .request.runner import OnEvent, RequestRunner, Watch
from .results import Event, Inputs, Outcome, Outputs, Params, Request, Result, SeedLike

MAX_PRIORITY = 100


class Orchestrator(Control):
    """Use it with `async with`, or call `start` and `close`, all on one asyncio loop."""

    def __init__(self, config: ConfigLike, *, handle_signals: bool = False) -> None:
        super().__init__(config, handle_signals=handle_signals)
        self._numbers = itertools.count()
        self._calls = itertools.count()
        self._shares = TenantShares()  # of max_requests
        self._random = random.Random()  # a user's random.seed() must not repeat the drawn seeds

    async def generate(
        self,
        request: Inputs,
        *,
        seed: SeedLike | None = None,
        params: Params | None = None,
        request_id: str | None = None,
        timeout: float | None = None,
        priority: int = 0,
        outputs: Outputs | None = None,
        tenant: str | None = None,
        cache_salt: str | None = None,
    ) -> Result:
        """Runs one request. Cancelling the calling task aborts it."""
        ended: asyncio.Future[Result] = asyncio.Future()
        whole = Request(
            request, seed, params, request_id, timeout, priority, outputs, tenant, cache_salt
        )
        flight = self._launch(whole, None, partial(_settle, ended))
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
        seed: SeedLike | None = None,
        params: Params | None = None,
        request_id: str | None = None,
        timeout: float | None = None,
        priority: int = 0,
        keep_items: bool = False,
        outputs: Outputs | None = None,
        tenant: str | None = None,
        cache_salt: str | None = None,
    ) -> AsyncIterator[AsyncIterator[Event]]:
        """Yields a request's events, the last being its Result. Leaving the block aborts it."""
        events: Mailbox[Event] = Mailbox()

        def on_end(outcome: Outcome) -> None:
            if isinstance(outcome, Result):
                events.put(outcome)
            events.close(outcome if isinstance(outcome, OmniError) else None)

        whole = Request(
            request, seed, params, request_id, timeout, priority, outputs, tenant, cache_salt
        )
        flight = self._launch(whole, events.put, on_end, keep_items)
        try:
            yield events
        finally:
            flight.abort()

    @asynccontextmanager
    async def generate_many(
        self,
        requests: Requests,
        *,
        seed: SeedLike | None = None,
        params: Params | None = None,
        concurrency: int | None = None,
        priority: int = 0,
        outputs: Outputs | None = None,
        tenant: str | None = None,
        cache_salt: str | None = None,
    ) -> AsyncIterator[AsyncIterator[tuple[int, Outcome]]]:
        """Yields (index, Result or OmniError) as each request ends. At most `concurrency` are
        running or waiting to be taken. The other keywords are for items without their own.
        Without a `tenant`, the call is a tenant of its own."""
        if isinstance(requests, str | Mapping):
            raise InvalidRequest("generate_many takes an iterable of requests, not one request")
        if concurrency is not None and concurrency < 1:
            raise InvalidRequest("concurrency: expected at least 1")
        if checked_label("tenant", tenant) is None:
            tenant = f"generate_many-{next(self._calls)}"
        common = {
            "seed": seed,
            "params": as_submitted("params", params),
            "priority": priority,
            "outputs": outputs,
            "tenant": tenant,
            "cache_salt": cache_salt,
        }

        def launch(item: Item, on_end: Callable[[Outcome], None]) -> RequestRunner:
            own = item if isinstance(item, Request) else Request(item)
            unset = {name: value for name, value in common.items() if getattr(own, name) is None}
            return self._launch(replace(own, **unset), None, on_end)

        async def wait_for_room(item: Item) -> None:
            own = item.tenant if isinstance(item, Request) else None
            await self._wait_for_room(own if isinstance(own, str) else tenant)

        feed = Feed(launch, wait_for_room, concurrency or self.concurrency)
        # Not a task group: that would wrap the caller's own errors in an ExceptionGroup.
        feeder = asyncio.create_task(feed.run(requests))
        try:
            yield feed.outcomes
        finally:
            feeder.cancel()
            feed.abort()
            with anyio.CancelScope(shield=True):
                await asyncio.wait([feeder])

    def _has_room(self, tenant: str | None) -> bool:
        limit = self.config.max_requests
        return len(self._flights) < limit or self._shares.gets_spare(tenant, limit)

    async def _wait_for_room(self, tenant: str | None) -> None:
        while not self._has_room(tenant) and self._state != "closed":
            self._room.clear()
            await self._room.wait()
        self._check_running()

    @property
    def concurrency(self) -> int:
        """How many requests at once keep every stage's batches full."""
        return min(self.config.max_requests, sum(s.capacity for s in self._stages.values()))

    async def abort(self, request_id: str) -> bool:
        """Stops a request at its next step. False if no such request is running."""
        if flight := self._flights.get(request_id):
            flight.abort()
        return flight is not None

    def _launch(
        self,
        request: Request,
        on_event: OnEvent | None,
        on_end: Callable[[Outcome], None],
        keep_items: bool = True,
        *,
        watch: Watch | None = None,
        part: Subgraph | None = None,
    ) -> RequestRunner:
        """Checks the request, and puts it in line at the entrance."""
        if self._state != "running":
            self._check_running()
        config, deciders = part or (self.config, self._deciders)
        flights, id, timeout = self._flights, request.request_id, request.timeout
        if id is None:
            while id is None or id in flights:
                id = f"request-{next(self._numbers)}"
        elif not isinstance(id, str) or not id:
            raise InvalidRequest("request_id: expected a string that is not empty")
        elif id in flights:
            raise InvalidRequest(f"request_id: {id!r} is running already")
        if timeout is not None:
            timeout = checked_seconds("timeout", timeout)
        priority = 0 if request.priority is None else request.priority
        if type(priority) is not int or priority:
            priority = checked_integer("priority", priority, -MAX_PRIORITY, MAX_PRIORITY)
        tenant, salt = request.tenant, request.cache_salt
        if tenant is not None or salt is not None:
            tenant, salt = checked_label("tenant", tenant), checked_label("cache_salt", salt)
        if len(flights) >= config.max_requests and not self._has_room(tenant):
            raise Overloaded(f"{config.max_requests} requests are running, which is max_requests")
        inputs, given = named_inputs(request.inputs), request.params
        if watch is None:  # a server does not change its requests' values
            if not IMMUTABLE.issuperset(map(type, inputs.values())):
                inputs = as_submitted("inputs", inputs)
            if given is not None:
                given = as_submitted("params", given)
        seed = self._random.getrandbits(32) if request.seed is None else checked_seed(request.seed)
        inputs = with_integer_seeds(config, inputs)
        outputs = None if request.outputs is None else wanted_outputs(config, request.outputs)
        params = self._stage_params(config, inputs, given, seed, outputs)
        for name, own in params.items():
            stage = self._stages[name]
            # The others may do without it, which is known when their turn comes.
            if not stage.options.optional and name not in config.graph.skippable:
                stage.check_open(sys.maxsize, own)
        flight = flights[id] = RequestRunner(
            id, seed, config, self._stages, deciders, inputs, params, on_event,
            partial(self._forget, id, on_end), outputs or config.outputs, timeout, priority,
            keep_items, self._timeline, watch, tenant, salt,
        )  # fmt: skip
        self._shares.take(tenant)
        self._entrance.arrive(flight)
        return flight

    def _stage_params(
        self,
        config: Config,
        inputs: dict[str, Any],
        given: Params | None,
        seed: int,
        outputs: list[str] | None,
    ) -> dict[str, dict[str, Any]]:
        usual = (
            config is self.config
            and outputs is None
            and (given is None or (type(given) is dict and not given))
        )
        if usual and (params := self._precedents.stage_params(inputs)):
            return params
        needed = config.stages if outputs is None else config.graph.needed_for(outputs)
        params = stage_params(config, self._signatures, inputs, given, seed, needed)
        if usual:
            self._precedents.add(inputs)
        return params

    def _forget(self, id: str, on_end: Callable[[Outcome], None], outcome: Outcome) -> None:
        self._room.set()
        flight = self._flights.pop(id)
        self._shares.release(flight.tenant)
        try:
            on_end(outcome)
        except Exception as error:  # whatever ended this request may be serving others
            reported(error)
        self._entrance.leave(flight)


def _settle(ended: asyncio.Future[Result], outcome: Outcome) -> None:
    if ended.done():
        return
    if isinstance(outcome, Result):
        ended.set_result(outcome)
    else:
        ended.set_exception(outcome)
