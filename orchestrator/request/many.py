"""Feeds an iterable of requests into a pipeline, a bounded number at a time."""

import asyncio
import itertools
from collections.abc import AsyncIterable, AsyncIterator, Awaitable, Callable, Iterable
from functools import partial

from ..faults import reported
from ..results import Inputs, Outcome, Request
from .mailbox import Mailbox
from .runner import RequestRunner

Item = Inputs | Request
Requests = Iterable[Item] | AsyncIterable[Item]


class Feed:
    def __init__(
        self,
        launch: Callable[[Item, Callable[[Outcome], None]], RequestRunner],
        wait_for_room: Callable[[Item], Awaitable[None]],
        concurrency: int,
    ) -> None:
        self._launch = launch
        self._wait_for_room = wait_for_room
        self._places = asyncio.Semaphore(concurrency)  # one comes free when an outcome is taken
        self._flights: dict[int, RequestRunner | None] = {}
        self._idle = asyncio.Event()
        self.outcomes: Mailbox[tuple[int, Outcome]] = Mailbox()

    async def run(self, requests: Requests) -> None:
        failure = None
        try:
            indices = itertools.count()
            await self._places.acquire()
            async for item in _each(requests):
                await self._wait_for_room(item)
                self._start(next(indices), item)
                await self._places.acquire()
        except Exception as error:  # raised to the caller after the outcomes before it
            failure = error
        if self._flights:
            await self._idle.wait()
        self.outcomes.close(failure)

    def _start(self, index: int, item: Item) -> None:
        self._flights[index] = None  # it may end before `launch` returns
        self._idle.clear()
        try:
            flight = self._launch(item, partial(self._on_end, index))
        except Exception as error:
            self._on_end(index, reported(error))
        else:
            if index in self._flights:
                self._flights[index] = flight

    def _on_end(self, index: int, outcome: Outcome) -> None:
        del self._flights[index]
        self.outcomes.put((index, outcome), self._places.release)
        if not self._flights:
            self._idle.set()

    def abort(self) -> None:
        for flight in filter(None, list(self._flights.values())):
            flight.abort()
        self.outcomes.close()


async def _each(requests: Requests) -> AsyncIterator[Item]:
    if isinstance(requests, AsyncIterable):
        async for item in requests:
            yield item
    else:
        for item in requests:
            yield item
