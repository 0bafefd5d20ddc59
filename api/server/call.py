"""One HTTP call, through which a handler starts requests in the pipeline."""

import asyncio
import os
from collections.abc import Collection
from typing import Any, cast

import anyio.to_thread
from msgspec import Struct, structs
from starlette.requests import ClientDisconnect
from starlette.requests import Request as HTTPRequest

from ..orchestrator.config.arguments import TurnOptions
from ..orchestrator.config.schema import Config
from ..orchestrator.observe.timings import ObservedRequest, total_usage
from ..orchestrator.observer import Observer
from ..orchestrator.results import Outcome, Request
from ..orchestrator.routes.answers import Answer
from ..stages.types.text import Usage
from ..transport.values.references import MIN_REFERENCE_BYTES, as_references
from .auth import KeyKind, Owner, foreign_origin
from .errors import APIError, invalid
from .request.bodies import BodyReader, OpenAIBody, parse, split_extras, threaded_if_large
from .request.building import RequestBuilder
from .request.limits import check_request
from .request.uploads import Uploads, find_tagged
from .response.headers import server_timing, usable_id, warnings_header
from .server import Server
from .service import Service

MAX_BODY_S = 600


class Call:
    """One HTTP call: its owner, its pipeline, its uploads, and the requests that it has started.

    The requests in `runs` are aborted when the call ends.
    """

    # `choose` sets these. A call that covers all pipelines has none of them.
    service: Service
    observer: Observer
    uploads: Uploads
    model = ""

    owner: Owner = None
    disconnected = _is_late = False
    _receiver: asyncio.Task[Any] | None = None  # The task that is receiving the body.
    _received: asyncio.Event | None = None
    _user: str | None = None
    _body_bytes = _submitted = 0
    _warnings: tuple[str, ...] = ()

    def __init__(self, server: Server, http: HTTPRequest, route: str) -> None:
        self.server, self.http, self._route = server, http, route
        self.id = os.urandom(16).hex()
        self.extras: dict[str, Any] = {}  # The fields of an OpenAI body that its struct lacks.
        self.runs: list[ObservedRequest] = []
        # Uploads that are already in shared memory, so that several choices share one copy.
        self._references: dict[int, tuple[Any, Any]] = {}
        raw = reversed(http.scope["headers"])  # The first header of a name counts.
        self.headers = {name.decode("latin-1"): value.decode("latin-1") for name, value in raw}
        self._given_id = usable_id(self.headers.get("x-request-id"))
        self.request_id = self._given_id or self.id  # Unlike `id`, it may repeat or be guessed.

    def check_key(self, kind: KeyKind) -> None:
        """Refuse the call unless it may use routes of this kind, and note its owner."""
        origins = self.server.options.allow_origins
        self.owner = self.server.access.check(kind, self.http.scope, self.headers, origins)

    @property
    def queried_model(self) -> str | None:
        return self.http.query_params.get("model")

    def choose(self, model: str | None) -> None:
        """Direct the call to the pipeline that `model` names."""
        service = self.service = self.server.find(model)
        self.model, self.observer = service.model, service.observer
        self.uploads = Uploads(service.options)
        # So far, a page has been let in if any pipeline allows its origin.
        if (origins := self.server.options.allow_origins) and (
            (origin := foreign_origin(self.headers)) in origins
            and origin not in service.options.allow_origins
        ):
            message = f"{origin} is not in `serve.allow_origins` of {service.model!r}"
            raise APIError(403, "origin_refused", message)

    def covered(self) -> list[Service]:
        """Return every pipeline, or only the one that the query names."""
        model = self.queried_model
        return [self.server.find(model)] if model else [*self.server.services.values()]

    async def read(self, kind: type[Struct], takes_forms: bool) -> Struct:
        """Receive the body, parse it as `kind`, and choose the pipeline that it names."""
        reader = BodyReader(self.http, kind, self.server.options)
        self._receiver = asyncio.current_task()
        try:
            fields, self._body_bytes = await reader.read(self.headers, takes_forms), reader.size
        except asyncio.CancelledError:
            if not (self._is_late and self._receiver and self._receiver.uncancel() == 0):
                raise
            message = f"the body did not arrive within {MAX_BODY_S} s"
            raise APIError(408, "timeout", message) from None
        finally:
            self._receiver = None
            if self._received:
                self._received.set()
        body: Any
        if is_openai := issubclass(kind, OpenAIBody):
            body, self.extras = await threaded_if_large(reader.size, split_extras, fields, kind)
        else:
            body = await threaded_if_large(reader.size, parse, fields, kind)
        if not self.model:
            self.choose(body.model)
        if not self.server.only:
            await threaded_if_large(reader.size, reader.check_against, self.service.options)
        if is_openai:
            self._user = body.user
            await self.decode(self.extras, *body.params.values())
        return cast(Struct, body)

    async def decode(self, *mappings: dict[str, Any]) -> None:
        """Replace each {"$image": URL} and the like in `mappings` with its value, in place."""
        found = await threaded_if_large(self._body_bytes, find_tagged, *mappings)
        for container, key, field, tag in found:
            container[key] = await self.uploads.value(field, tag, container[key][tag])

    async def ask(
        self, builder: RequestBuilder, streamed: Collection[str] = (), choice: int = 0
    ) -> Answer:
        """Start the builder's request, and return the answer of its target."""
        run = await self.start(builder.request(choice), builder.subgraph, streamed, builder.turn)
        return Answer(builder.target, run)

    async def start(
        self,
        request: Request,
        subgraph: Config | None = None,
        streamed: Collection[str] = (),
        turn: TurnOptions | None = None,
    ) -> ObservedRequest:
        """Check a request against the limits and submit it. Stages in `streamed` send events."""
        if self.owner and (request.priority or 0) > 0:
            raise invalid("priority", "expected 0 or less, since several API keys share the server")
        config = subgraph or self.observer.config
        await threaded_if_large(self._body_bytes, check_request, self.observer, config, request)
        if self.service.shares_uploads and self.uploads.decoded_bytes >= MIN_REFERENCE_BYTES:
            values = [request.inputs, request.params]
            values = await anyio.to_thread.run_sync(as_references, values, self._references)
            request = structs.replace(request, inputs=values[0], params=values[1])
        if self.disconnected:
            raise ClientDisconnect
        self.runs.append(self.submit(request, subgraph, streamed, turn))
        return self.runs[-1]

    def submit(
        self,
        request: Request,
        subgraph: Config | None,
        streamed: Collection[str],
        turn: TurnOptions | None = None,
    ) -> ObservedRequest:
        """Submit a checked request as this call's owner, with metrics and tracing."""
        service, route, salt = self.service, self._route, request.cache_salt
        prefix = f"{self._given_id}/" if self._given_id else ""
        number, self._submitted = self._submitted, self._submitted + 1
        request = structs.replace(
            request,
            request_id=f"{prefix}{self.id}-{number}",
            tenant=self.owner or self.id,
            cache_salt=f"{self.owner}:{salt or ''}" if self.owner else salt,
        )
        tracing = self.server.tracing
        span = tracing and tracing.begin(route, self.headers, self._user, self.request_id)
        if span and not self.server.only:
            span.set_attribute("gen_ai.request.model", service.model)

        # This does not refer to the call, since a video's request outlives the call and its body.
        def on_end(run: ObservedRequest, outcome: Outcome) -> None:
            service.metrics.on_end(route, run, outcome)
            if tracing and span:
                tracing.end(span, run, outcome)

        streamed = service.always_streamed.union(streamed)
        return self.observer.submit(request, streamed, subgraph=subgraph, turn=turn, on_end=on_end)

    def warn(self, warning: str) -> None:
        """Tell the client that a field of its call could not be applied in full."""
        self._warnings += (warning,)

    def warnings(self) -> dict[str, list[str]]:
        """Return the field `warnings` to merge into a response, or nothing if there are none."""
        warnings = [*self._warnings]
        for run in self.runs:
            warnings += run.warnings
        return {"warnings": [*dict.fromkeys(warnings)]} if warnings else {}

    def response_headers(self) -> list[tuple[bytes, bytes]]:
        """Return the headers that every response has, with what is known so far."""
        headers = [(b"x-request-id", self.request_id.encode())]
        if timing := server_timing(self.runs):
            headers.append((b"server-timing", timing))
        if warnings := self.warnings():
            headers.append((b"x-omnistage-warnings", warnings_header(warnings["warnings"])))
        return headers

    def count_response(self, status: int) -> None:
        self.server.metrics.on_response(self._route, status, self.model)

    def abort(self) -> None:
        for run in self.runs:
            run.abort()

    async def watch(self) -> None:
        """Give the body its time to arrive, and then wait for the client to leave.

        The handler of a client that has left fails, at its requests or at its response."""
        if self._receiver:
            self._received = asyncio.Event()
            with anyio.move_on_after(MAX_BODY_S):
                await self._received.wait()
        if self._receiver:
            self._is_late = self._receiver.cancel()
            return
        while (await self.http.receive())["type"] != "http.disconnect":
            pass
        self.disconnected = True
        self.abort()

    def usage(self) -> Usage:
        """Sum the tokens of every language model that has run for this call."""
        return total_usage(usage for run in self.runs for usage in run.usage.values())

    def reasoning_tokens(self) -> int:
        return sum(run.reasoning_tokens for run in self.runs)
