"""The openai engine. Each request is one streamed call, which is retried after an outage."""

import asyncio
import logging
import math
import re
import time
from functools import partial
from typing import Any

import msgspec
from msgspec import structs

from ...stages.options.schemas import text_arguments
from ...stages.types.history import dropped_warning, shortened, shortenings
from ...stages.types.openai import OpenAIOptions, OpenAIRequest
from ...transport.errors import (
    ConfigError,
    InvalidRequest,
    OmniError,
    PromptTooLong,
    StageError,
    listed,
)
from ...transport.messages import Ready, TextDelta
from ..function.coroutines import AsyncEngine
from ..model.reasoning import opens_reasoning
from ..runtime.engine import Job
from ..runtime.scheduler import Limits
from .body import body, parameters
from .output import output_of
from .reply import Reply
from .server import Outage, Server, Unauthorized, backoff

log = logging.getLogger(__name__)
MAX_RETRY_AFTER_S = 60
START_PAUSE_S = 0.25
_UNASKED = {"seed", "stream_options"}  # Every call has these fields, which some servers refuse.


class OpenAIEngine(AsyncEngine[OpenAIRequest]):
    """Runs each request as a coroutine. The server does the batching."""

    def __init__(self, options: OpenAIOptions, threads: int) -> None:
        super().__init__()
        self._options = options
        self._server = Server(options)
        self._refused: set[str] = set()
        try:
            self._model = self.loop.run_until_complete(self._find_model())
        except BaseException:
            self.shut_down()
            raise
        self.limits = Limits(options.max_batch_size)
        schemas = text_arguments(OpenAIRequest, options.template_fields, takes=["image"])
        where = f"{self._model!r} at {options.base_url}"
        self.ready = Ready(options.signature(), "remote", where, schemas=schemas)

    async def _find_model(self) -> str:
        """Wait for the server, and return the name of the model to call."""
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
            log.warning("%s", problem)  # A gateway may have no list, or hide it from this key.
            return model
        names = listed(served) or "none"
        if model is None and len(served) != 1:
            raise ConfigError(f"model: name one of those at {url}, which has {names}")
        if model is not None and model not in served:  # Servers accept unlisted aliases.
            log.warning("%s does not list the model %r, only %s", url, model, names)
        return model or served[0]

    async def _wait_for_models(self) -> list[str]:
        """Return the server's models, retrying for up to `start_wait` seconds."""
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
        if request.seed is None:  # An input of None has overridden the request's seed.
            job.state = structs.replace(request, seed=job.params["seed"])
        job.settled_params = parameters(job.state)
        job.used_seed = request.temperature != 0

    def step(self, jobs: list[Job[OpenAIRequest]]) -> None:
        (job,) = jobs
        self.spawn(job, self._answer(job, job.state))

    async def _answer(self, job: Job[OpenAIRequest], request: OpenAIRequest) -> None:
        """Make the job's call, and set its output."""
        counts, dropped = shortenings(request), 0
        while True:
            # Encoding images takes long enough to stall the other streams, so it runs on a thread.
            fields = await asyncio.to_thread(body, self._options, self._model, job)
            try:
                reply = await self._call_without_refused(job, fields)
                job.output = output_of(request, reply, job.warnings)
                break
            except OmniError as error:
                if not (counts and isinstance(error, PromptTooLong)):
                    raise type(error)(f"{self._options.base_url}: {error}") from None
            # Only the server can count tokens, so each refusal costs a third of the turns left.
            dropped, *counts = counts[len(counts) // 3 :]
            job.state = shortened(request, dropped)
        if dropped:
            job.output["dropped_messages"] = dropped
            job.warnings.append(dropped_warning(dropped))
        if reply.finish_reason == "length" and reply.usage:
            made = reply.usage.completion_tokens
            if made < fields.get("max_tokens", math.inf):
                job.warnings.append(f"the server cut the text after {made} tokens")

    async def _call_without_refused(self, job: Job[OpenAIRequest], fields: dict[str, Any]) -> Reply:
        """Make the call without the fields that the stage adds unasked and the server refuses."""
        refused = set(self._refused)
        while True:
            try:
                reply = await self._call(job, {k: v for k, v in fields.items() if k not in refused})
                break
            except InvalidRequest as error:
                left = (fields.keys() & _UNASKED) - refused
                if not (named := {name for name in left if re.search(rf"\b{name}\b", str(error))}):
                    raise
                refused |= named
        self._refused |= refused  # Only now is it certain that these were at fault.
        if "seed" in refused and "seed" in fields:
            job.warnings.append("the server refuses a `seed`, so the text may not repeat")
        return reply

    async def _call(self, job: Job[OpenAIRequest], fields: dict[str, Any]) -> Reply:
        """Make the call, and retry it after each outage, up to `http_retries` times."""
        try:
            data = msgspec.json.encode(fields)
        except TypeError as error:
            raise InvalidRequest(f"the request cannot be sent as JSON: {error}") from None
        path = "completions" if job.state.raw else "chat/completions"
        thinking = job.state.raw and opens_reasoning(fields["prompt"])
        reply, tries = None, 0
        while True:
            reply = Reply(job.state, thinking, reply if job.outlet else None)
            tries += 1
            try:
                await self._server.complete(path, data, reply, partial(self._emit, job))
                return reply
            except Outage as outage:
                if tries > self._options.http_retries:
                    raise StageError(f"{outage} (try {tries} of {tries})") from None
                if outage.wait > MAX_RETRY_AFTER_S:
                    raise StageError(f"{outage} (it asks to wait {outage.wait:.0f} s)") from None
                log.info("%s: %s; trying again", self._options.base_url, outage)
                await asyncio.sleep(max(outage.wait, backoff(self._options.http_backoff, tries)))

    async def _emit(self, job: Job[OpenAIRequest], delta: TextDelta) -> None:
        if (delta.text or delta.reasoning) and job.outlet:
            job.outlet.emit(delta)
            await self.sent(job)

    def shut_down(self) -> None:
        self.loop.run_until_complete(self._server.client.aclose())
        super().shut_down()
