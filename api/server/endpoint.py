"""Declares endpoints, and does what every call needs around its handler.

That is checking the key, reading the body, choosing the pipeline, sending the response or the
error, and aborting the call's requests when the client disconnects.
"""

from collections.abc import AsyncGenerator, Awaitable, Callable, Mapping
from contextlib import aclosing
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple, TypeVar

import msgspec
from msgspec import Struct
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import Message, Receive, Scope, Send

from .auth import KeyKind
from .call import Call
from .errors import REQUEST_ID, APIError, ErrorBody, as_api_error
from .request.bodies import parse
from .server import Server

JSON, EVENTS = "application/json", "text/event-stream"
DISCONNECTED = 499  # Proxies log this status for a client that left before its response began.
_UNBUFFERED = [(b"cache-control", b"no-cache"), (b"x-accel-buffering", b"no")]
_JSON_TYPE = b"content-type", JSON.encode()
_encode = msgspec.json.Encoder().encode
Handler = TypeVar("Handler", bound=Callable[..., Awaitable[Any]])


@dataclass(frozen=True)
class Endpoint:
    """One method of one path.

    `handler` takes the `Call`, and then the parsed body or query if the endpoint has one. It
    returns a `Response`, a `Stream`, or data to send as JSON, in which bytes become base64.
    """

    method: str
    path: str
    handler: Callable[..., Awaitable[Any]]
    summary: str
    body: type[Struct] | None = None
    query: type[Struct] | None = None
    takes_forms: bool = False  # The body may be a form as well as JSON.
    key: KeyKind = "api"
    always_on: bool = False  # It also answers while the stages load or drain.
    covers_all: bool = False  # It belongs to the whole server, so no pipeline is chosen for it.
    gives: tuple[str, ...] = (JSON,)  # Its media types, for the OpenAPI document.

    @cached_property
    def model_in_query(self) -> bool:
        """Whether the query chooses the pipeline, as there is no body with a `model`."""
        return not (self.covers_all or (self.body and "model" in self.body.__struct_fields__))


class Router(list[Endpoint]):
    """The endpoints of one family of routes."""

    def add(self, method: str, path: str, **options: Any) -> Callable[[Handler], Handler]:
        """Register the decorated handler, with any other fields of `Endpoint` as `options`.

        The annotation of the handler's argument `body` or `query` is the struct to parse, and the
        first line of its docstring is the summary in the OpenAPI document.
        """

        def register(handler: Handler) -> Handler:
            summary = (handler.__doc__ or "").partition("\n")[0].rstrip(".")
            body, query = map(handler.__annotations__.get, ("body", "query"))
            self.append(Endpoint(method, path, handler, summary, body=body, query=query, **options))
            return handler

        return register


class Stream(NamedTuple):
    """A streamed response.

    The status is sent with the first chunk, so a failure before that chunk gets its own status.
    """

    chunks: AsyncGenerator[bytes, None]
    media_type: str = EVENTS


def event(data: Any) -> bytes:
    """Encode a server-sent event that has no name."""
    return b"data: " + _encode(data) + b"\n\n"


def named_event(name: str, fields: dict[str, Any]) -> bytes:
    """Encode a server-sent event whose name is also the `type` in its data."""
    return f"event: {name}\n".encode() + event({"type": name, **fields})


def json_response(
    data: Any, status: int = 200, headers: Mapping[str, str] | None = None
) -> Response:
    return Response(_encode(data), status, headers, JSON)


def error_response(error: APIError) -> Response:
    return json_response(ErrorBody(error.problem), error.status, error.headers)


@dataclass
class PathApp:
    """The ASGI application of one path."""

    server: Server
    endpoints: dict[str, Endpoint]  # by method

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        endpoint = self.endpoints["GET" if scope["method"] == "HEAD" else scope["method"]]
        call, status = Call(self.server, Request(scope, receive), endpoint.path), DISCONNECTED
        REQUEST_ID.set(call.request_id)

        def send_with_headers(message: Message) -> Awaitable[None]:
            nonlocal status
            if call.disconnected:
                raise ClientDisconnect
            if message["type"] == "http.response.start":
                status = message["status"]
                message["headers"] = [*message["headers"], *call.response_headers()]
            return send(message)

        slow_calls, watch = self.server.slow_calls, call.watch
        try:
            call.check_key(endpoint.key)
            self.server.check_running(endpoint.always_on)
            slow_calls.add(watch)
            if endpoint.model_in_query:
                call.choose(call.queried_model)
            arguments = []
            if endpoint.query:
                arguments.append(parse(dict(call.http.query_params), endpoint.query, strict=False))
            if endpoint.body:
                arguments.append(await call.read(endpoint.body, endpoint.takes_forms))
            await _respond(call, await endpoint.handler(call, *arguments), send_with_headers)
        except ClientDisconnect:
            pass
        except Exception as error:
            call.abort()  # Now, since sending the error may wait for the client.
            response = error_response(as_api_error(error))
            # A response that has begun is left unfinished, which is how its client can tell.
            if status == DISCONNECTED and not call.disconnected:
                await response(scope, receive, send_with_headers)
        finally:
            slow_calls.discard(watch)
            call.abort()
            call.count_response(status)


async def _respond(call: Call, result: Any, send: Send) -> None:
    """Send what a handler has returned."""
    if isinstance(result, Stream):
        await _stream(result, send)
    elif isinstance(result, Response):
        await result(call.http.scope, call.http.receive, send)
    else:  # The usual answer is sent without the cost of building a Response.
        body = _encode(result)
        headers = [(b"content-length", b"%d" % len(body)), _JSON_TYPE]
        await send({"type": "http.response.start", "status": 200, "headers": headers})
        await send({"type": "http.response.body", "body": body})


async def _stream(stream: Stream, send: Send) -> None:
    async def write(chunk: bytes, more: bool = True) -> None:
        await send({"type": "http.response.body", "body": chunk, "more_body": more})

    headers = [(b"content-type", stream.media_type.encode()), *_UNBUFFERED]
    async with aclosing(stream.chunks) as chunks:
        first = await anext(chunks, b"")
        await send({"type": "http.response.start", "status": 200, "headers": headers})
        try:
            await write(first)
            async for chunk in chunks:
                await write(chunk)
        except Exception as error:
            if stream.media_type != EVENTS or isinstance(error, ClientDisconnect):
                raise
            await write(named_event("error", {"error": as_api_error(error).problem}))
    await write(b"", more=False)
