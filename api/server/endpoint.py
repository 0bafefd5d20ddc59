"""One route's way from bytes to bytes: who may call it, its body, and its client's leaving."""

import asyncio
from collections.abc import AsyncGenerator, Awaitable, Callable, Mapping
from contextlib import aclosing
from dataclasses import dataclass
from typing import Any, NamedTuple

import anyio
import msgspec
from msgspec import Struct
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import Message, Receive, Scope, Send

from .auth import KeyKind
from .errors import LATER, ErrorBody, Problem, Refusal, refusal_of
from .request import bodies
from .service import Call, Service

EVENTS = "text/event-stream"
BODY_S = 600
_UNWATCHED_S = 0.05  # a task that waits for a client to leave costs a tenth of a quick request
LEFT = 499  # as proxies log a client that has gone
_JSON = b"content-type", b"application/json"
encode = msgspec.json.Encoder().encode


class Stream(NamedTuple):
    """Its status is sent with its first piece, so that a failure until then has its own."""

    pieces: AsyncGenerator[bytes, None]
    media_type: str = EVENTS


def event(data: Any, name: str | None = None) -> bytes:
    line = b"data: " + encode(data) + b"\n\n"
    return f"event: {name}\n".encode() + line if name else line


def json_response(
    data: Any, status: int = 200, headers: Mapping[str, str] | None = None
) -> Response:
    return Response(encode(data), status, headers, "application/json")


def refused(refusal: Refusal) -> Response:
    return json_response(ErrorBody(refusal.problem), refusal.status, refusal.headers)


@dataclass(frozen=True)
class Endpoint:
    """`handler` takes the call, and any body or query. It returns a Response, a Stream or data."""

    method: str
    path: str
    summary: str
    handler: Callable[..., Awaitable[Any]]
    body: type[Struct] | None = None
    takes_forms: bool = False
    key: KeyKind = "api"
    early: bool = False  # it answers while the stages load or drain
    query: type[Struct] | None = None
    gives: tuple[str, ...] = ("application/json",)


class Exchange:
    """The ASGI application of one path."""

    def __init__(self, service: Service, endpoints: list[Endpoint]) -> None:
        self._service = service
        self._endpoints = {endpoint.method: endpoint for endpoint in endpoints}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        endpoint = self._endpoints["GET" if scope["method"] == "HEAD" else scope["method"]]
        call = Call(self._service, Request(scope, receive), endpoint.path)
        status = LEFT

        async def tell(message: Message) -> None:
            nonlocal status
            if message["type"] == "http.response.start":
                status = message["status"]
                message["headers"] = [*message["headers"], (b"x-request-id", call.id.encode())]
            await send(message)

        try:
            _check_access(self._service, endpoint, call)
            await _answer(call, endpoint, await _body(call, endpoint), tell)
        except ClientDisconnect:
            pass
        except Exception as error:
            if isinstance(error, HTTPException):  # from Starlette's form parser
                error = Refusal(error.status_code, "invalid_request", error.detail)
            refusal = refusal_of(error)
            if status == LEFT:  # else it stays unfinished, which is how a client can tell
                await refused(refusal)(scope, receive, tell)
        finally:
            self._service.metrics.on_response(endpoint.path, status)


async def _body(call: Call, endpoint: Endpoint) -> list[Struct]:
    if endpoint.query:
        return [bodies.parse(dict(call.http.query_params), endpoint.query, strict=False)[0]]
    if (kind := endpoint.body) is None:
        return []
    try:
        async with asyncio.timeout(BODY_S):
            options = call.service.options
            fields, call.size = await bodies.read(call.http, kind, options, endpoint.takes_forms)
    except TimeoutError:
        raise Refusal(408, "timeout", f"the body did not arrive within {BODY_S} s") from None
    body, call.extras = await bodies.sized(call.size, bodies.parse, fields, kind)
    if isinstance(body, bodies.OpenAIBody):
        call.service.check_model(body.model)
        call.user = body.user
        await call.decode(call.extras, body.params)
    return [body]


async def _answer(call: Call, endpoint: Endpoint, body: list[Struct], send: Send) -> None:
    receive, scope = call.http.receive, anyio.CancelScope()
    watcher: asyncio.Handle | asyncio.Task[None]

    async def notice_leaving() -> None:
        while (await receive())["type"] != "http.disconnect":
            pass
        scope.cancel()

    def watch() -> None:
        nonlocal watcher
        watcher = asyncio.create_task(notice_leaving())

    watcher = asyncio.get_running_loop().call_later(_UNWATCHED_S, watch)
    try:
        with scope:
            answer = await endpoint.handler(call, *body)
            if isinstance(answer, Stream):
                await _stream(answer, send)
            elif isinstance(answer, Response):
                await answer(call.http.scope, receive, send)
            else:
                data = encode(answer)
                headers = [(b"content-length", b"%d" % len(data)), _JSON]
                await send({"type": "http.response.start", "status": 200, "headers": headers})
                await send({"type": "http.response.body", "body": data})
    finally:
        watcher.cancel()
        for run in call.runs:
            run.flight.abort()


async def _stream(stream: Stream, send: Send) -> None:
    async def write(piece: bytes, more: bool = True) -> None:
        await send({"type": "http.response.body", "body": piece, "more_body": more})

    headers = [(b"content-type", stream.media_type.encode()), (b"cache-control", b"no-cache")]
    headers.append((b"x-accel-buffering", b"no"))
    async with aclosing(stream.pieces) as pieces:
        first = await anext(pieces, b"")
        await send({"type": "http.response.start", "status": 200, "headers": headers})
        try:
            await write(first)
            async for piece in pieces:
                await write(piece)
        except Exception as error:
            if stream.media_type != EVENTS:
                raise
            await write(event(_Failure(refusal_of(error).problem), "error"))
    await write(b"", more=False)


class _Failure(Struct, tag="error"):
    error: Problem


def _check_access(service: Service, endpoint: Endpoint, call: Call) -> None:
    call.owner = service.access.check(endpoint.key, call.headers, service.options.allow_origins)
    if not service.serving and not endpoint.early:
        doing = "closing" if service.omni.state == "closed" else "loading its stages"
        raise Refusal(503, "unavailable", f"the server is {doing}", None, LATER)
