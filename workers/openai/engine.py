"""A request is one streamed call to the server, tried again after an outage."""

import asyncio
import logging
import time
from functools import partial
from typing import Any

import msgspec
from msgspec import structs

from ...stages.options.schemas import text_arguments
from ...stages.types.openai import OpenAIOptions, OpenAIRequest
from ...transport.errors import ConfigError, InvalidRequest, OmniError, StageError, listed
from ...transport.messages import Ready, TextDelta
from ..function.coroutines import AsyncEngine
from ..runtime.engine import Job
from ..runtime.scheduler import Limits
from ..text.output.answer import THINK
from .body import body, parameters, with_salt
from .reply import Reply
from .server import Outage, Server, Unauthorized, backoff

log = logging.getLogger(__name__)
MAX_RETRY_AFTER_S = 60
START_PAUSE_S = 0.25
FINISH_REASONS = {"length": "length"} | dict.fromkeys(
    ("stop", "eos", "eos_token", "stop_sequence"), "stop"
)


class Transcript:
    """One try's text. What earlier tries have streamed stands, so it has to start with that."""

    def __init__(self, streamed: str) -> None:
        self._streamed = streamed
        self._pieces: list[str] = []
        self._length = 0

    @property
    def text(self) -> str:
        return "".join(self._pieces)

    @property
    def streamed(self) -> str:
        return max(self._streamed, self.text, key=len)

    def add(self, piece: str) -> str:
        """Returns what is new of it."""
        known = self._streamed[self._length : self._length + len(piece)]
        if not piece.startswith(known):
            raise _contradiction()
        self._pieces.append(piece)
        self._length += len(piece)
        return piece[len(known) :]

    def check_complete(self) -> None:
        if self._length < len(self._streamed):
            raise _contradiction()


def _contradiction() -> StageError:
    return StageError("the stream broke off, and the next try contradicted what had been streamed")


class OpenAIEngine(AsyncEngine[OpenAIRequest]):
    def __init__(self, options: OpenAIOptions, threads: int) -> None:
        super().__init__()
        self._options = options
        self._server = Server(options)
        try:
            self._model = self.loop.run_until_complete(self._find_model())
        except BaseException:
            self.shut_down()
            raise
        self.limits = Limits(options.max_batch_size)
        schemas = text_arguments(OpenAIRequest, options.template_fields, sees=True)
        where = f"{self._model!r} at {options.base_url}"
        self.ready = Ready(options.signature(), "remote", where, schemas=schemas)

    async def _find_model(self) -> str:
        url, model = self._options.base_url, self._options.model
        try:
            served = await self._wait_for_models()
        except Outage as outage:
            waited = f"the start_wait of {self._options.start_wait:g} s"
            raise StageError(f"{url} was not up within {waited}: {outage}") from None
        except Unauthorized as error:
            raise ConfigError(f"api_key_env: {url}: {error}") from None
        except OmniError as error:
            problem = f"{url} did not list its models: {error}"
            if model is None:
                raise ConfigError(f"base_url: {problem}; check it, or name a `model`") from None
            log.warning("%s", problem)  # a gateway may have no list, or keep it from this key
            return model
        names = listed(served) or "none"
        if model is None and len(served) != 1:
            raise ConfigError(f"model: name one of those at {url}, which has {names}")
        if model is not None and model not in served:  # servers take aliases that they do not list
            log.warning("%s does not list the model %r, only %s", url, model, names)
        return model or served[0]

    async def _wait_for_models(self) -> list[str]:
        end = time.monotonic() + self._options.start_wait
        while True:
            try:
                return await self._server.models()
            except Outage as outage:
                if (left := end - time.monotonic()) <= 0:
                    raise
                await asyncio.sleep(min(max(outage.wait, START_PAUSE_S), left))

    def open(self, job: Job[OpenAIRequest]) -> None:
        request = job.state = self._options.parse(job.params | job.inputs)
        if request.seed is None:  # an input of None has covered the request's
            job.state = structs.replace(request, seed=job.params["seed"])
        job.settled_params = parameters(job.state)

    def step(self, jobs: list[Job[OpenAIRequest]]) -> None:
        (job,) = jobs
        self.spawn(job, self._answer(job, job.state))

    async def _answer(self, job: Job[OpenAIRequest], request: OpenAIRequest) -> None:
        # On a thread, since pictures take long enough to hold up the other streams.
        arguments = job.params | job.inputs
        fields = await asyncio.to_thread(body, self._options, self._model, request, arguments)
        try:
            encoded = msgspec.json.encode(with_salt(fields, request, job.cache_salt))
        except TypeError as error:
            raise InvalidRequest(f"the request cannot be sent as JSON: {error}") from None
        path = "completions" if request.raw else "chat/completions"
        thinking = request.raw and fields["prompt"].rstrip().endswith(THINK)
        try:
            reply, text = await self._call(job, path, encoded, thinking)
            job.output = _output(request, reply, text)
        except OmniError as error:
            raise type(error)(f"{self._options.base_url}: {error}") from None
        if reply.finish_reason == "length" and reply.usage:
            made = reply.usage.completion_tokens
            if made < fields.get("max_tokens", 0):
                job.warnings.append(f"the server cut the text after {made} tokens")

    async def _call(
        self, job: Job[OpenAIRequest], path: str, encoded: bytes, thinking: bool
    ) -> tuple[Reply, str]:
        streamed, tries = "", 0
        while True:
            reply = Reply(job.settled_params.get("max_tokens"), thinking)
            transcript = Transcript(streamed)
            tries += 1
            try:
                await self._server.complete(
                    path, encoded, reply, partial(self._tell, job, transcript)
                )
            except Outage as outage:
                if tries > self._options.http_retries:
                    raise StageError(f"{outage} (try {tries} of {tries})") from None
                if outage.wait > MAX_RETRY_AFTER_S:
                    raise StageError(f"{outage} (it asks to wait {outage.wait:.0f} s)") from None
                log.info("%s: %s; trying again", self._options.base_url, outage)
                streamed = transcript.streamed if job.outlet else ""
                await asyncio.sleep(max(outage.wait, backoff(self._options.http_backoff, tries)))
            else:
                transcript.check_complete()
                return reply, transcript.text

    async def _tell(self, job: Job[OpenAIRequest], transcript: Transcript, piece: str) -> None:
        if (new := transcript.add(piece)) and job.outlet:
            job.outlet.emit(TextDelta(new))
            await self.sent(job)

    def shut_down(self) -> None:
        self.loop.run_until_complete(self._server.close())
        super().shut_down()


def _output(request: OpenAIRequest, reply: Reply, text: str) -> dict[str, Any]:
    if (reason := FINISH_REASONS.get(reply.finish_reason or "")) is None:
        raise StageError(
            f"it gave no whole answer: the finish reason is {reply.finish_reason!r:.60}"
        )
    if reply.thinking or (reason == "length" and reply.reasoning and not text):
        raise StageError(
            "the model was still reasoning, and gave no answer; raise max_tokens, or turn "
            "reasoning off in extra_body"
        )
    return {
        "text": text,
        "finish_reason": reason,
        "usage": reply.usage and structs.asdict(reply.usage),
        "seed": request.seed,
        "reasoning": reply.reasoning,
        "json": None if request.json_schema is None else _parsed(text, reason),
    }


def _parsed(text: str, reason: str) -> Any:
    if reason == "length":
        raise StageError("the JSON was not complete; raise max_tokens")
    try:
        return msgspec.json.decode(text)
    except (msgspec.DecodeError, RecursionError) as error:
        raise StageError(f"it did not keep to json_schema: {error}") from None
