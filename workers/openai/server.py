"""The calls to the server, and what each way of failing means."""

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
from ...transport.errors import ConfigError, InvalidRequest, OmniError, StageError
from .reply import Event, Reply

MAX_BODY = 8 * 2**20  # of a reply that is not a stream
MAX_EVENT = 8 * 2**20
MAX_BACKOFF_S = 30
CLOSING_S = 2  # for what follows the finish reason
NOT_THE_REQUEST = (401, 402, 403, 404, 405, 407)


class Outage(StageError):
    """Another try may succeed. `wait` is the server's Retry-After."""

    def __init__(self, message: str, wait: float = 0) -> None:
        super().__init__(message)
        self.wait = wait


class Unauthorized(StageError):
    pass


class _Model(msgspec.Struct):
    id: str


class _Models(msgspec.Struct):
    data: list[_Model]


class Server:
    def __init__(self, options: OpenAIOptions) -> None:
        self._options = options
        self._key = _key(options.api_key_env)
        headers = httpx2.Headers({"Accept-Encoding": "identity"})  # compression holds tokens back
        headers.update(options.headers)
        if self._key:
            headers["Authorization"] = f"Bearer {self._key}"
        self._client = httpx2.AsyncClient(
            base_url=options.base_url,
            headers=headers,
            timeout=httpx2.Timeout(None, connect=options.connect_timeout),
            # The scheduler bounds the calls. Servers drop an idle connection after 5 s.
            limits=httpx2.Limits(keepalive_expiry=3),
        )

    async def close(self) -> None:
        await self._client.aclose()

    async def models(self) -> list[str]:
        async with self._call("GET", "models", self._options.connect_timeout) as (response, _):
            body = await _body(response)
        try:
            return [model.id for model in msgspec.json.decode(body, type=_Models).data]
        except msgspec.DecodeError:
            raise StageError(f"expected a list of models, got: {self._quote(body)}") from None

    async def complete(
        self, path: str, body: bytes, reply: Reply, tell: Callable[[str], Awaitable[None]]
    ) -> None:
        """Fills `reply`, and tells its text. Cancelling this closes the connection."""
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
                        continue  # reading on to the end lets the connection be used again
                    text = reply.add(self._event(sent))
                    # Not httpx's read timeout, which pings and empty events would put off for ever.
                    if reply.size > size or reply.finish_reason != finished:
                        deadline.reschedule(None)  # a slow reader is not the server's fault
                        await tell(text)
                        deadline.reschedule(now() + (CLOSING_S if reply.finish_reason else silence))
        except Outage:
            if not reply.finish_reason:  # else at most the usage is lost
                raise
        if not reply.finish_reason:
            raise Outage("the stream ended without a finish reason")

    @asynccontextmanager
    async def _call(
        self, method: str, path: str, seconds: float, body: bytes | None = None
    ) -> AsyncIterator[tuple[httpx2.Response, asyncio.Timeout]]:
        headers = {"Content-Type": "application/json"} if body else {}
        try:
            async with (
                asyncio.timeout(seconds) as deadline,
                self._client.stream(method, path, content=body, headers=headers) as response,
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
        if sent.event != "error":
            try:
                event = msgspec.json.decode(sent.data, type=Event)
            except msgspec.DecodeError as error:
                got = self._quote(sent.data)
                raise StageError(f"an event is not a completion's ({error}): {got}") from None
            if not event.error and event.object != "error":
                return event
        code = _error(sent.data).get("code")
        raise self._refusal(code if isinstance(code, int) else None, sent.data)

    def _refusal(self, status: int | None, said: str, wait: float = 0) -> OmniError:
        what = "an error" if status is None else f"status {status}"
        message = f"it answered with {what}: {self._quote(str(_error(said).get('message', said)))}"
        if status is None or status in (408, 429) or status >= 500:
            return Outage(message, wait)
        if status == 401:
            name = self._options.api_key_env
            hint = f"the key is from ${name}" if name else "name its key's variable in api_key_env"
            return Unauthorized(f"{message} ({hint})")
        if status < 400 or status in NOT_THE_REQUEST:
            return StageError(message)
        return InvalidRequest(message)

    def _quote(self, said: str) -> str:
        """Short, and without the key, which some servers repeat in their errors."""
        line = " ".join((said.replace(self._key, "***") if self._key else said).split())
        return f"{line[:500]}…" if len(line) > 500 else line or "(nothing)"


def backoff(first: float, failures: int) -> float:
    """With jitter, so that calls which failed together do not come back together."""
    return min(first * 2.0 ** min(failures - 1, 64), MAX_BACKOFF_S) * random.uniform(0.75, 1)


def _key(variable: str | None) -> str:
    if variable is None:
        return ""
    if not (key := os.environ.get(variable, "").strip()):
        # Not its name either: that may be the key itself, put there by mistake.
        raise ConfigError("api_key_env: the environment variable that it names is not set")
    if not (key.isascii() and key.isprintable()):
        raise ConfigError(f"api_key_env: ${variable} has characters that no key has")
    return key


async def _body(response: httpx2.Response) -> str:
    body = bytearray()
    async for part in response.aiter_bytes():
        body += part
        if len(body) > MAX_BODY:
            break
    return body.decode(errors="replace")


def _error(said: str) -> dict[str, Any]:
    """The error's fields, wherever this server keeps them."""
    with suppress(msgspec.DecodeError, RecursionError):
        whole = msgspec.json.decode(said, type=dict[str, Any])
        error = whole.get("error") or whole.get("detail") or whole
        return error if isinstance(error, dict) else {"message": error}
    return {}


def _retry_after(response: httpx2.Response) -> float:
    value = response.headers.get("retry-after", "")
    with suppress(ValueError):
        return max(0, float(value))
    with suppress(ValueError, OverflowError):
        return max(0, parsedate_to_datetime(value).timestamp() - time.time())
    return 0
