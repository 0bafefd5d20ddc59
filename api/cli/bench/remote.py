"""A running server, as the target of a load."""

import asyncio
import base64
import mimetypes
import resource
import time
from collections import Counter
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import httpx2
import msgspec
from msgspec import Struct

from ...transport.errors import InvalidRequest, OmniError, unknown
from ..run import input_files
from ..run.rows import Row
from .figures import INVALID, OVERLOADED, UNREACHABLE, Failure, Node, Sample, Steps, Times

T = TypeVar("T")
ANSWER_S = 10  # for the routes that run no stage
MAX_EVENT = 2**31


class _Pipeline(Struct):
    stages: list[Node]


class _Load(Struct):
    stages: dict[str, Steps]


class _Error(Struct):
    message: str
    code: str | None = None


class _Refusal(Struct):
    error: _Error


class _Usage(Struct):
    completion_tokens: int


class _Output(Struct):
    usage: _Usage | None = None


class _Text(Struct):
    stage: str


class _Ended(Struct):
    stage: str
    outcome: str
    output: _Output | list[_Output] | None = None
    stats: Times | None = None


class Remote:
    def __init__(self, url: str, api_key: str | None, want: list[str] | None) -> None:
        self._url = url.rstrip("/").removesuffix("/v1")
        try:
            self._generate = httpx2.URL(f"{self._url}/v1/generate")
        except httpx2.InvalidURL as error:
            raise InvalidRequest(f"{url}: {error}") from None
        if not self._generate.host or not 0 < (self._generate.port or 80) < 2**16:
            raise InvalidRequest(f"{url}: expected a URL such as http://127.0.0.1:8000")
        if api_key and not (api_key.isascii() and api_key.isprintable()):
            raise InvalidRequest("the API key has characters that a header cannot carry")
        self._headers = {"Content-Type": "application/json"}
        self._headers |= {"Authorization": f"Bearer {api_key.strip()}"} if api_key else {}
        self._want = want
        self.nodes: list[Node] = []
        # One pool walks all its connections at each request's start and end, so each connection
        # has its own. Servers drop an idle one after 5 s.
        self._idle: list[httpx2.AsyncHTTPTransport] = []
        self._connection = partial(
            httpx2.AsyncHTTPTransport,
            httpx2.create_ssl_context(),
            limits=httpx2.Limits(keepalive_expiry=3),
        )

    def read(self, files: input_files.Pictures) -> dict[str, Any]:
        """Each file as it is, so that the server has a real client's upload to decode."""

        def upload(file: input_files.Picture) -> msgspec.Raw:
            kind = mimetypes.guess_type(file.path)[0] or "application/octet-stream"
            data = base64.b64encode(Path(file.path).read_bytes()).decode()
            tagged = {"$audio" if file.is_sound else "$image": f"data:{kind};base64,{data}"}
            return msgspec.Raw(msgspec.json.encode(tagged))

        return input_files.each(files, upload)

    async def open(self) -> None:
        _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
        with suppress(ValueError, OSError):  # macOS refuses its own hard limit
            resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
        stages = (await self._get("/v1/pipeline", _Pipeline)).stages
        names = [stage.name for stage in stages]
        needed = set(self._want or names)
        if stray := needed.difference(names):
            raise InvalidRequest(f"--want: {unknown('stage', min(stray), names)}")
        for stage in reversed(stages):
            needed.update(stage.after if stage.name in needed else ())
        self.nodes = [stage for stage in stages if stage.name in needed]

    async def close(self) -> None:
        while self._idle:
            await self._idle.pop().aclose()

    async def steps(self) -> dict[str, Steps]:
        return (await self._get("/v1/pipeline/load", _Load)).stages

    async def _get(self, path: str, kind: type[T]) -> T:
        url = self._url + path
        try:
            async with asyncio.timeout(ANSWER_S), self._call("GET", url) as response:
                body = await response.aread()
        except TimeoutError:
            raise OmniError(f"{url} did not answer within {ANSWER_S} s") from None
        except httpx2.RequestError as error:
            raise OmniError(self._lost(error).message) from None
        if response.status_code == 401:
            problem = "refused the API key" if "Authorization" in self._headers else "needs a key"
            raise InvalidRequest(f"{self._url} {problem}: see --api-key and OMNISTAGE_API_KEY")
        if response.is_server_error:
            raise OmniError(f"{url}: {_refusal(response.status_code, body).message}")
        try:
            return msgspec.json.decode(body, type=kind)
        except msgspec.DecodeError:
            what = f"status {response.status_code}, and not as `omnistage serve` does"
            raise InvalidRequest(f"{url} answered with {what}") from None

    async def send(self, row: Row, seed: int, sample: Sample) -> None:
        body = {"inputs": row.inputs, "params": row.params, "seed": seed, "stream": True}
        body |= {"outputs": self._want} if self._want else {}
        try:
            async with self._call("POST", self._generate, msgspec.json.encode(body)) as response:
                if response.is_success:
                    await _follow(response, sample)
                else:
                    sample.failure = _refusal(response.status_code, await response.aread())
        except (httpx2.RequestError, msgspec.DecodeError) as error:
            sample.failure = self._lost(error)

    @asynccontextmanager
    async def _call(
        self, method: str, url: httpx2.URL | str, body: bytes | None = None
    ) -> AsyncIterator[httpx2.Response]:
        request = httpx2.Request(method, url, headers=self._headers, content=body)
        connection = self._idle.pop() if self._idle else self._connection()
        try:
            response = await connection.handle_async_request(request)
            response.request = request
            try:
                yield response
            finally:
                await response.aclose()
        finally:
            self._idle.append(connection)

    def _lost(self, error: Exception) -> Failure:
        cause: BaseException = error
        while deeper := cause.__cause__:  # the first says only that all attempts failed
            cause = deeper
        said = str(cause) or type(error).__name__
        if isinstance(error, httpx2.ConnectError):
            return Failure(UNREACHABLE, f"cannot connect to {self._url}: {said}")
        return Failure("dropped", f"the answer of {self._url} broke off: {said}")


async def _follow(response: httpx2.Response, sample: Sample) -> None:
    deltas, counted = Counter[str](), {}
    sample.failure = Failure("dropped", "the stream ended without a result")
    # Reading on to the end lets the connection be used again.
    async for event in httpx2.EventSource(response, MAX_EVENT):
        match event.event:
            case "text":
                sample.first = sample.first or time.perf_counter()
                deltas[msgspec.json.decode(event.data, type=_Text).stage] += 1
            case "chunk" | "item":
                sample.first = sample.first or time.perf_counter()
            case "stage_ended":
                end = msgspec.json.decode(event.data, type=_Ended)
                if end.outcome == "done" and end.stats:
                    sample.stages[end.stage] = end.stats
                    made = end.output if isinstance(end.output, list) else [end.output]
                    if usages := [each.usage for each in made if each and each.usage]:
                        counted[end.stage] = sum(usage.completion_tokens for usage in usages)
            case "result":
                sample.failure = None
            case "error":
                sample.failure = _refusal(response.status_code, event.data.encode())
    sample.tokens = {**deltas, **counted}


def _refusal(status: int, body: bytes) -> Failure:
    try:
        error = msgspec.json.decode(body, type=_Refusal).error
    except msgspec.DecodeError:  # from a proxy, perhaps
        error = _Error(f"status {status}: {body[:200].decode(errors='replace')}")
    if 400 <= status < 500:
        return Failure(OVERLOADED if status == 429 else INVALID, error.message)
    return Failure(error.code or f"status_{status}", error.message)
