"""What all routes share, and one client's call."""

import asyncio
import secrets
import time
from collections.abc import Collection
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

import anyio.to_thread
from msgspec import structs
from starlette.requests import Request as HTTPRequest

from ..orchestrator.config.subgraph import Subgraph
from ..orchestrator.observe.observer import Observer, Run
from ..orchestrator.results import Outcome, Request
from ..stages.options.common import HUB_ID, ModelOptions
from ..transport.values.sealing import SEALED_BYTES, sealed
from ..transport.values.shared_memory import Pool
from . import limits as guard
from .auth import Access
from .errors import Refusal, invalid
from .metrics import Metrics
from .request.bodies import sized
from .request.targets import Target, targets, writes
from .request.uploads import Intake, tagged
from .store import Owner, Store

if TYPE_CHECKING:
    from .routes.videos import Job
    from .tracing import Tracing


class Service:
    def __init__(self, omni: Observer, access: Access, tracing: "Tracing | None") -> None:
        self.omni = omni
        self.options = omni.config.serve
        self.access = access
        self.tracing = tracing
        self.store = Store(int(self.options.max_stored), self.options.keep_seconds)
        self.metrics = Metrics(omni, self.store)
        self.jobs: dict[str, tuple[Job, asyncio.Task[None]]] = {}  # unfinished videos
        self.targets: dict[str, Target] = {}
        self.serving = False
        self.created = int(time.time())
        stages, origin = omni.config.stages, omni.config.origin
        models = {each.model for each in stages.values() if isinstance(each, ModelOptions)}
        if origin in models:
            name = origin if HUB_ID.fullmatch(origin) else Path(origin).name
        else:
            name = Path(origin).stem
        self.model = self.options.model or name
        self.names = {self.model, *models}
        # Always streamed from their stages, for the time to their first token.
        self.writers = frozenset(name for name, each in stages.items() if writes(each))
        # Another package's stage type may look at the values that it checks.
        own = (type(each).__module__.startswith("omnistage.stages.") for each in stages.values())
        self.seals = all(own) and Pool().usable

    async def start(self) -> None:
        await self.omni.start()
        self.targets = targets(self.omni)
        self.serving = True

    def check_model(self, name: str | None) -> None:
        if name and name not in self.names:
            message = f"there is no model {name!r}; this server has {self.model!r}"
            raise Refusal(404, "model_not_found", message, "model")

    def check_on(self, route: str) -> None:
        if getattr(self.options.routes, route) is False:
            raise Refusal(400, "unsupported_route", f"serve.routes.{route} turns this route off")

    def target(self, route: str) -> Target:
        self.check_on(route)
        if route not in self.targets:
            offered = ", ".join([*self.targets, "/v1/generate"])
            message = f"this pipeline has no stage for {route}; supported: {offered}"
            raise Refusal(400, "unsupported_route", message)
        return self.targets[route]


@dataclass
class Call:
    """When it ends, so do its `runs`."""

    service: Service
    http: HTTPRequest
    route: str
    id: str = field(default_factory=lambda: secrets.token_hex(16))
    extras: dict[str, Any] = field(default_factory=dict)
    user: str | None = None
    owner: Owner = None
    size: int = 0  # of its body, in bytes
    runs: list[Run] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.omni = self.service.omni
        self.intake = Intake(self.service.options)
        self._parcels: dict[int, tuple[Any, Any]] = {}
        raw = reversed(self.http.scope["headers"])  # the first of a name counts
        self.headers = {name.decode("latin-1"): value.decode("latin-1") for name, value in raw}

    def warned(self) -> dict[str, list[str]]:
        """To add to an answer."""
        warnings = [*dict.fromkeys(warning for run in self.runs for warning in run.warnings)]
        return {"warnings": warnings} if warnings else {}

    async def decode(self, fields: dict[str, Any], params: dict[str, dict[str, Any]]) -> None:
        """Decode each {"$image": URL} and its like in fields and stages' parameters, in place."""
        for holder, key, name, tag in await sized(self.size, tagged, fields, params):
            holder[key] = await self.intake.value(name, tag, holder[key][tag])

    async def start(
        self, request: Request, part: Subgraph | None = None, streamed: Collection[str] = ()
    ) -> Run:
        service, route, user = self.service, self.route, self.user
        assert isinstance(request.inputs, dict)
        if self.owner and (request.priority or 0) > 0:
            raise invalid("priority", "expected 0 or less, since several API keys share the server")
        config = part.config if part else self.omni.config
        await sized(self.size, guard.check, self.omni, config, request.inputs, request.params or {})
        if service.seals and self.intake.decoded_bytes >= SEALED_BYTES:
            given = [request.inputs, request.params]
            inputs, params = await anyio.to_thread.run_sync(sealed, given, self._parcels)
            request = structs.replace(request, inputs=inputs, params=params)
        headers = self.headers if service.tracing else {}

        def on_end(run: Run, outcome: Outcome) -> None:
            service.metrics.on_end(route, run, outcome)
            if service.tracing:
                service.tracing.on_end(route, run, outcome, headers, user)

        salt = request.cache_salt
        named = structs.replace(
            request,
            request_id=f"{self.id}-{len(self.runs)}",
            tenant=self.owner or self.id,
            cache_salt=f"{self.owner}:{salt or ''}" if self.owner else salt,
        )
        run = self.omni.watch(named, service.writers.union(streamed), part=part, on_end=on_end)
        self.runs.append(run)
        return run
