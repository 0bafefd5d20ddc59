"""A running `omnistage serve`, as the target of a load test.

The structs declare only the parts of the server's answers that the test reads, so the decoder skips
the pictures and the other large values.
"""

import asyncio
import mimetypes
import resource
from collections.abc import AsyncIterator
from contextlib import aclosing, asynccontextmanager, suppress
from pathlib import Path
from typing import Any, TypeVar

import httpx2
import msgspec
from msgspec import Struct

from ...orchestrator.config.references import REQUEST
from ...orchestrator.observe.load import Load
from ...stages.options.schemas import Schema
from ...transport.errors import InvalidRequest, OmniError, unknown
from ...transport.values.media import data_url
from ..run.input_files import InputFile, refused_at
from ..run.rows import Declared, Row
from .figures import INVALID, OVERLOADED, UNREACHABLE, Failure, Node, Sample, Times

T = TypeVar("T")
ANSWER_S = 10  # the timeout for the routes that run no stage
KEEP_ALIVE = httpx2.Limits(keepalive_expiry=3)  # servers drop an idle connection after 5 s
MAX_EVENT = 2**31  # bytes


class _Stage(Node, frozen=True):
    """A stage in the answer of /v1/pipeline."""

    only_called: bool = False
    parameters: dict[str, Schema] = {}


class _Pipeline(Struct):
    """The answer of /v1/pipeline."""

    stages: list[_Stage]
    inputs: dict[str, Schema] = {}


class _Error(Struct):
    """An error in OpenAI's form."""

    message: str
    code: str | None = None


class _Refusal(Struct):
    """The body of an error response, or the data of an `error` event."""

    error: _Error


class _Usage(Struct):
    """An output's token counts."""

    completion_tokens: int


class _Output(Struct):
    """A stage's output."""

    usage: _Usage | None = None


class _StageEvent(Struct):
    """The data of a `text` event, which has only a stage, or of `stage_ended` or `call`."""

    stage: str
    outcome: str = "done"
    output: _Output | list[_Output] | None = None
    stats: Times | None = None


class Remote:
    """Sends each request to /v1/generate, and reads its stream of events."""

    def __init__(self, url: str, api_key: str | None, model: str | None, want: list[str]) -> None:
        self._url = url.rstrip("/").removesuffix("/v1")
        with refused_at(url):
            self._generate = httpx2.URL(f"{self._url}/v1/generate")
        if not self._generate.host or not 0 < (self._generate.port or 80) < 2**16:
            raise InvalidRequest(f"{url}: expected a URL such as http://127.0.0.1:8000")
        if api_key and not (api_key.isascii() and api_key.isprintable()):
            raise InvalidRequest("the API key has characters that a header cannot carry")
        self._headers = {"Content-Type": "application/json"}
        self._headers |= {"Authorization": f"Bearer {api_key.strip()}"} if api_key else {}
        self._model, self._want = {} if model is None else {"model": model}, want
        self.nodes: list[Node] = []
        self.declared = Declared(takes_any={REQUEST})
        # A pool walks all its connections at each request's start and end, so each connection gets
        # a pool of its own.
        self._idle: list[httpx2.AsyncHTTPTransport] = []
        self._ssl = httpx2.create_ssl_context()

    def read(self, name: str, file: InputFile) -> Any:
        """Encode the file as it is, so that the server has a real client's upload to decode."""
        kind = mimetypes.guess_type(file.path)[0] or "application/octet-stream"
        url = data_url(kind, Path(file.path).read_bytes())
        tag = "$audio" if file.is_sound else "$image"
        tagged = {"$bytes" if file.is_video and "video" in name else tag: url}
        return msgspec.Raw(msgspec.json.encode(tagged))

    async def open(self) -> None:
        """Raise the limit on open files, and ask the server for its stages."""
        _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
        with suppress(ValueError, OSError):  # macOS refuses its own hard limit
            resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
        pipeline = await self._get("/v1/pipeline", _Pipeline)
        self.declared, stages = _declared_by(pipeline), pipeline.stages
        names = [stage.name for stage in stages if not stage.only_called]
        needed = set(self._want or names)
        if stray := needed.difference(names):
            raise InvalidRequest(f"--want: {unknown('stage', min(stray), names)}")
        for stage in reversed(stages):
            needed.update(stage.after if stage.name in needed else ())
        for _ in stages:  # A callee may come before its caller, and may have callees of its own.
            needed.update(*(stage.calls for stage in stages if stage.name in needed))
        self.nodes = [stage for stage in stages if stage.name in needed]

    async def close(self) -> None:
        while self._idle:
            await self._idle.pop().aclose()

    async def load(self) -> Load:
        return await self._get("/v1/pipeline/load", Load)

    async def _get(self, path: str, kind: type[T]) -> T:
        """Ask a route that runs no stage, and decode its answer as `kind`."""
        url = httpx2.URL(self._url + path, params=self._model or None)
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
        with suppress(msgspec.DecodeError):
            refused = msgspec.json.decode(body, type=_Refusal).error
            if (refused.code or "").startswith("model_"):
                raise InvalidRequest(f"--model: {refused.message}")
        try:
            return msgspec.json.decode(body, type=kind)
        except msgspec.DecodeError:
            what = f"status {response.status_code}, and not as `omnistage serve` does"
            raise InvalidRequest(f"{url} answered with {what}") from None

    async def send(self, row: Row, seed: int, sample: Sample) -> None:
        body = {"inputs": row.inputs, "params": row.params, "seed": seed, "stream": True}
        body |= self._model | ({"outputs": self._want} if self._want else {})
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
        """Send a request on an idle connection, or on a new one if none is idle."""
        request = httpx2.Request(method, url, headers=self._headers, content=body)
        if not self._idle:
            self._idle.append(httpx2.AsyncHTTPTransport(self._ssl, limits=KEEP_ALIVE))
        connection = self._idle.pop()
        try:
            async with aclosing(await connection.handle_async_request(request)) as response:
                response.request = request
                yield response
        finally:
            self._idle.append(connection)

    def _lost(self, error: Exception) -> Failure:
        """Describe a failure of the connection."""
        cause: BaseException = error
        while deeper := cause.__cause__:  # the outermost error says only that all attempts failed
            cause = deeper
        said = str(cause) or type(error).__name__
        if isinstance(error, httpx2.ConnectError):
            return Failure(UNREACHABLE, f"cannot connect to {self._url}: {said}")
        return Failure("dropped", f"the answer of {self._url} broke off: {said}")


def _declared_by(pipeline: _Pipeline) -> Declared:
    declared = Declared(outputs={stage.name: () for stage in pipeline.stages})
    for name, schema in pipeline.inputs.items():
        declared.add(name, schema)
    for stage in pipeline.stages:
        # An argument that an edge fills is no parameter. So a first stage that has an input among
        # its parameters has no edges, and takes each of them as an input too.
        is_first = not (stage.after or stage.only_called)
        takes_all = is_first and not pipeline.inputs.keys().isdisjoint(stage.parameters)
        for name, schema in stage.parameters.items():
            declared.add_parameter(stage.name, name, schema)
            if takes_all and name != "seed":
                declared.add(name, schema)
    return declared


async def _follow(response: httpx2.Response, sample: Sample) -> None:
    """Read a request's events into its sample."""
    sample.failure = Failure("dropped", "the stream ended without a result")
    # Reading on to the end lets the connection be used again.
    async for event in httpx2.EventSource(response, MAX_EVENT):
        match event.event:
            case "text":
                sample.on_text(msgspec.json.decode(event.data, type=_StageEvent).stage)
            case "chunk" | "item":
                sample.on_output()
            case "stage_ended" | "call":
                end = msgspec.json.decode(event.data, type=_StageEvent)
                if end.outcome == "done" and end.stats:
                    sample.stages[end.stage] = end.stats
                    sample.on_stage_done(end.stage, end.output)
            case "result":
                sample.failure = None
            case "error":
                sample.failure = _refusal(response.status_code, event.data.encode())


def _refusal(status: int, body: bytes) -> Failure:
    """Describe an error response, or an `error` event."""
    try:
        error = msgspec.json.decode(body, type=_Refusal).error
    except msgspec.DecodeError:  # from a proxy, perhaps
        error = _Error(f"status {status}: {body[:200].decode(errors='replace')}")
    # A stage finds a prompt too long only after the stream has begun with the status 200.
    if 400 <= status < 500 or error.code == "context_length_exceeded":
        return Failure(OVERLOADED if status == 429 else INVALID, error.message)
    return Failure(error.code or f"status_{status}", error.message)
