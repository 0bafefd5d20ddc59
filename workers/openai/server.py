"""The HTTP client of an openai stage, and the error that each kind of failure becomes."""

import asyncio
import os
import random
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, suppress
from email.utils import parsedate_to_datetime
from typing import Any

import httpx2
import msgspec

from ...stages.types.openai import OpenAIOptions
from ...transport.errors import ConfigError, InvalidRequest, OmniError, PromptTooLong, StageError
from ...transport.messages import TextDelta
from .reply import Event, Reply

MAX_BODY = 8 * 2**20  # Bytes that are read of a reply that is not a stream.
MAX_EVENT = 8 * 2**20
MAX_BACKOFF_S = 30
CLOSING_S = 2  # How long to wait for the events after the finish reason.
NOT_THE_REQUEST = (401, 402, 403, 404, 405, 407)  # These statuses are not the caller's fault.
_TOO_LONG = {"context_length_exceeded", "exceed_context_size_error"}  # OpenAI's and llama.cpp's.


class Outage(StageError):
    """A failure that a retry may fix. `wait` is the server's Retry-After, in seconds."""

    def __init__(self, message: str, wait: float = 0) -> None:
        super().__init__(message)
        self.wait = wait


class Unauthorized(StageError):
    """The server answered 401."""


class _Model(msgspec.Struct):
    """One entry in the reply to `/models`."""

    id: str


class _Models(msgspec.Struct):
    """The reply to `/models`."""

    data: list[_Model]


class Server:
    """Makes single calls to the server. Retrying is up to the caller."""

    def __init__(self, options: OpenAIOptions) -> None:
        self._options = options
        self._key = _key(options.api_key_env)
        headers = httpx2.Headers({"Accept-Encoding": "identity"})  # Compression delays tokens.
        headers.update(options.headers)
        if self._key:
            headers["Authorization"] = f"Bearer {self._key}"
        self.client = httpx2.AsyncClient(
            base_url=options.base_url,
            headers=headers,
            timeout=httpx2.Timeout(None, connect=options.connect_timeout),
            # The scheduler bounds the number of calls. Servers drop an idle connection after 5 s.
            limits=httpx2.Limits(keepalive_expiry=3),
        )

    async def models(self) -> list[str]:
        async with self._call("GET", "models", self._options.connect_timeout) as (response, _):
            body = await _body(response)
        try:
            return [model.id for model in msgspec.json.decode(body, type=_Models).data]
        except msgspec.DecodeError:
            raise StageError(f"expected a list of models, got: {self._quote(body)}") from None

    async def complete(
        self, path: str, body: bytes, reply: Reply, emit: Callable[[TextDelta], Awaitable[None]]
    ) -> None:
        """Stream a call into `reply`, passing new text to `emit`. Cancelling closes the socket."""
        silence, now = self._options.read_timeout, asyncio.get_running_loop().time
        try:
            async with self._call("POST", path, silence, body) as (response, deadline):
                kind = response.headers.get("content-type", "no content type")
                if not kind.lower().startswith("text/event-stream"):
                    got = self._quote(await _body(response))
                    raise StageError(f"expected a stream of events, got {kind}: {got}")
                async for sent in httpx2.EventSource(response, MAX_EVENT):
                    size, finished = reply.size, reply.finish_reason
                    if sent.data == "[DONE]" and not finished:
                        break
                    if sent.data in ("", "[DONE]") or sent.event not in ("message", "error"):
                        continue  # Reading to the end lets the connection be reused.
                    delta = reply.add(self._event(sent))
                    # Pings and empty events would put off httpx's own read timeout for ever.
                    if reply.size > size or reply.finish_reason != finished:
                        deadline.reschedule(None)  # A slow reader is not the server's fault.
                        await emit(delta)
                        deadline.reschedule(now() + (CLOSING_S if reply.finish_reason else silence))
        except Outage:
            if not reply.finish_reason:  # After the finish reason, at most the usage is lost.
                raise
        if not reply.finish_reason:
            raise Outage("the stream ended without a finish reason")

    @asynccontextmanager
    async def _call(
        self, method: str, path: str, seconds: float, body: bytes | None = None
    ) -> AsyncIterator[tuple[httpx2.Response, asyncio.Timeout]]:
        """Yield a successful response and its deadline, and translate httpx's errors."""
        headers = {"Content-Type": "application/json"} if body else {}
        try:
            async with (
                asyncio.timeout(seconds) as deadline,
                self.client.stream(method, path, content=body, headers=headers) as response,
            ):
                if not response.is_success:
                    said = response.headers.get("location") or await _body(response)
                    raise self._refusal(response.status_code, said, _retry_after(response))
                yield response, deadline
        except httpx2.ConnectTimeout:
            limit = self._options.connect_timeout
            raise Outage(f"no connection within the connect_timeout of {limit:g} s") from None
        except TimeoutError:
            option = "read_timeout" if body else "connect_timeout"
            raise Outage(f"nothing new came within the {option} of {seconds:g} s") from None
        except (httpx2.SSEError, httpx2.DecodingError, httpx2.LocalProtocolError) as error:
            raise StageError(self._quote(str(error))) from None
        except httpx2.TransportError as error:
            what = "cannot connect" if isinstance(error, httpx2.ConnectError) else "connection lost"
            raise Outage(f"{what}: {self._quote(str(error) or type(error).__name__)}") from None

    def _event(self, sent: httpx2.ServerSentEvent) -> Event:
        """Decode an event, and raise if it reports an error."""
        if sent.event != "error":
            try:
                event = msgspec.json.decode(sent.data, type=Event)
            except msgspec.DecodeError as error:
                got = self._quote(sent.data)
                raise StageError(f"an event is not a completion ({error}): {got}") from None
            if not event.error and event.object != "error":
                return event
        code = _error(sent.data).get("code")
        raise self._refusal(code if isinstance(code, int) else None, sent.data)

    def _refusal(self, status: int | None, said: str, wait: float = 0) -> OmniError:
        """Return the error for a failed call. Its type says whether a retry may help."""
        what = "an error" if status is None else f"status {status}"
        error = _error(said)
        message = f"the server sent {what}: {self._quote(str(error.get('message', said)))}"
        if status is None or status in (408, 429) or status >= 500:
            return Outage(message, wait)
        if status == 401:
            name = self._options.api_key_env
            hint = f"the key is from ${name}" if name else "name its key's variable in api_key_env"
            return Unauthorized(f"{message} ({hint})")
        if status < 400 or status in NOT_THE_REQUEST:
            return StageError(message)
        kinds = {str(error.get(key)) for key in ("code", "type")}
        return (PromptTooLong if kinds & _TOO_LONG else InvalidRequest)(message)

    def _quote(self, said: str) -> str:
        """Shorten the server's words, and mask the key, which some servers repeat in errors."""
        line = " ".join((said.replace(self._key, "***") if self._key else said).split())
        return f"{line[:500]}…" if len(line) > 500 else line or "(nothing)"


def backoff(first: float, failures: int) -> float:
    """Return the pause before a retry. Jitter keeps calls that failed together apart."""
    return min(first * 2.0 ** min(failures - 1, 64), MAX_BACKOFF_S) * random.uniform(0.75, 1)


def _key(variable: str | None) -> str:
    """Read the API key from an environment variable."""
    if variable is None:
        return ""
    if not (key := os.environ.get(variable, "").strip()):
        # The message omits the variable's name, which may be the key itself by mistake.
        raise ConfigError("api_key_env: the environment variable that it names is not set")
    if not (key.isascii() and key.isprintable()):
        raise ConfigError(f"api_key_env: ${variable} has characters that no key has")
    return key


async def _body(response: httpx2.Response) -> str:
    """Read a response as text, stopping after about `MAX_BODY` bytes."""
    body = bytearray()
    async for part in response.aiter_bytes():
        body += part
        if len(body) > MAX_BODY:
            break
    return body.decode(errors="replace")


def _error(said: str) -> dict[str, Any]:
    """Return an error's fields, wherever this server puts them."""
    with suppress(msgspec.DecodeError, RecursionError):
        whole = msgspec.json.decode(said, type=dict[str, Any])
        error = whole.get("error") or whole.get("detail") or whole
        return error if isinstance(error, dict) else {"message": error}
    return {}


def _retry_after(response: httpx2.Response) -> float:
    """Return the Retry-After header in seconds. It holds either seconds or a date."""
    value = response.headers.get("retry-after", "")
    with suppress(ValueError):
        return max(0, float(value))
    with suppress(ValueError, OverflowError):
        return max(0, parsedate_to_datetime(value).timestamp() - time.time())
    return 0
