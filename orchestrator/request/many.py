"""`generate_many`: submits an iterable of requests, a bounded number at a time."""

import asyncio
import itertools
from collections.abc import AsyncIterable, AsyncIterator, Awaitable, Callable, Iterable
from contextlib import asynccontextmanager
from functools import partial

import anyio
from msgspec import structs

from ..pool.faults import reported
from ..results import Inputs, Outcome, Request
from .mailbox import Mailbox
from .runner import RequestRunner

Requests = Iterable[Inputs | Request] | AsyncIterable[Inputs | Request]


@asynccontextmanager
async def submit_many(
    requests: Requests,
    defaults: Request,
    *,
    concurrency: int,
    submit: Callable[[Request, Callable[[Outcome], None]], RequestRunner],
    wait_for_room: Callable[[str | None], Awaitable[None]],
) -> AsyncIterator[Mailbox[tuple[int, Outcome]]]:
    """Yield each request's index and outcome as it ends. Leaving the block aborts the rest.

    `defaults` has the settings for requests that lack their own."""
    outcomes: Mailbox[tuple[int, Outcome]] = Mailbox()
    slots = asyncio.Semaphore(concurrency)  # a slot is freed when the caller takes an outcome
    running: dict[int, RequestRunner | None] = {}
    idle = asyncio.Event()

    def on_end(index: int, outcome: Outcome) -> None:
        del running[index]
        outcomes.put((index, outcome), slots.release)
        if not running:
            idle.set()

    def start(index: int, request: Request) -> None:
        running[index] = None  # the request may end before `submit` returns
        idle.clear()
        try:
            runner = submit(request, partial(on_end, index))
        except Exception as error:
            on_end(index, reported(error))
        else:
            if index in running:
                running[index] = runner

    async def feed() -> None:
        failure, indices = None, itertools.count()
        try:
            await slots.acquire()
            async for item in _iterate(requests):
                own = _with_defaults(item, defaults)
                await wait_for_room(own.tenant if isinstance(own.tenant, str) else defaults.tenant)
                start(next(indices), own)
                await slots.acquire()
        except Exception as error:  # the caller gets it after the outcomes of earlier requests
            failure = error
        if running:
            await idle.wait()
        outcomes.close(failure)

    # A task group would wrap the caller's own errors in an ExceptionGroup.
    feeder = asyncio.create_task(feed())
    try:
        yield outcomes
    finally:
        feeder.cancel()
        for runner in filter(None, list(running.values())):
            runner.abort()
        outcomes.close()
        with anyio.CancelScope(shield=True):
            await asyncio.wait([feeder])


def _with_defaults(item: Inputs | Request, defaults: Request) -> Request:
    if not isinstance(item, Request):
        return structs.replace(defaults, inputs=item)
    own = {name: value for name, value in structs.asdict(item).items() if value is not None}
    return structs.replace(defaults, **own | {"inputs": item.inputs})


async def _iterate(requests: Requests) -> AsyncIterator[Inputs | Request]:
    if isinstance(requests, AsyncIterable):
        async for item in requests:
            yield item
    else:
        for item in requests:
            yield item
