"""A minimal HTTP client for every server. A general one takes more CPU than a no-op server."""

import asyncio
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from typing import Any, NamedTuple

import httptools
import msgspec
import uvloop


class Route(NamedTuple):
    """How to ask one server for a piece of work, and how to read its answer."""

    port: int
    path: str
    body: Callable[[Any], Any] = lambda work: work
    read: Callable[[Any], Any] = lambda answer: answer

    async def once(self, work: Any) -> Any:
        async with connected(self) as connection:
            return await connection.ask(work)

    def attempt(self, work: Any) -> Any:
        return uvloop.run(self.once(work))


class Connection(asyncio.Protocol):
    """One keep-alive connection, which carries one request at a time."""

    _answer: asyncio.Future[bytes]

    def __init__(self, route: Route) -> None:
        self._route = route
        self._head = (
            f"POST {route.path} HTTP/1.1\r\nhost: 127.0.0.1:{route.port}\r\n"
            "content-type: application/json\r\ncontent-length: "
        ).encode()
        self._loop = asyncio.get_running_loop()
        self._parts: list[bytes] = []
        self.on_body = self._parts.append
        self._parser = httptools.HttpResponseParser(self)

    async def ask(self, work: Any) -> Any:
        body = msgspec.json.encode(self._route.body(work))
        self._answer = self._loop.create_future()
        self.transport.write(b"%s%d\r\n\r\n%s" % (self._head, len(body), body))
        return self._route.read(msgspec.json.decode(await self._answer))

    def connection_made(self, transport: Any) -> None:
        self.transport = transport

    def data_received(self, data: bytes) -> None:
        self._parser.feed_data(data)

    def on_message_complete(self) -> None:
        body = b"".join(self._parts)
        self._parts.clear()
        if (status := self._parser.get_status_code()) == 200:
            self._answer.set_result(body)
        else:
            self._answer.set_exception(ConnectionError(f"{status}: {body!r}"))

    def connection_lost(self, error: Exception | None) -> None:
        if hasattr(self, "_answer") and not self._answer.done():
            self._answer.set_exception(ConnectionError("the server closed the connection"))


@asynccontextmanager
async def connected(route: Route) -> AsyncIterator[Connection]:
    loop = asyncio.get_running_loop()
    _, connection = await loop.create_connection(lambda: Connection(route), "127.0.0.1", route.port)
    try:
        yield connection
    finally:
        connection.transport.close()
