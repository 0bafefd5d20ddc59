"""The state that all calls share: the keys, the metrics and the pipelines."""

import asyncio
import logging
from collections.abc import Iterable
from typing import TYPE_CHECKING

from msgspec import structs

from ..orchestrator.config.loading import ConfigLike, read_source
from ..orchestrator.observer import Observer
from ..orchestrator.sharing import orchestrators_for
from ..transport.errors import Aborted, ConfigError, OmniError
from .auth import Access
from .errors import NO_RETRY, RETRY_LATER, APIError
from .metrics import ServerMetrics
from .service import Service
from .slow_calls import SlowCalls

if TYPE_CHECKING:  # It needs the `otel` extra.
    from .tracing import Tracing

log = logging.getLogger("omnistage")
_NOT_STARTED = (
    "the pipelines were never started, because the application's lifespan has not run. If it is "
    "mounted, give it to the parent, as in `FastAPI(lifespan=app.lifespan)`. In a test, use "
    "`with TestClient(app) as client`"
)


class Server:
    """Starts and closes the pipelines together, and finds the one that a `model` names.

    `state` is new, starting, running or closed."""

    def __init__(
        self, configs: Iterable[ConfigLike], access: Access, tracing: "Tracing | None"
    ) -> None:
        self.access, self.tracing = access, tracing
        self._sources = [read_source(config) for config in configs]
        self.reset()
        every = [service.options for service in self.services.values()]
        # These hold until a call's pipeline is known, since a body is read before its `model`.
        self.options = structs.replace(
            every[0],
            max_body=max(int(each.max_body) for each in every),
            max_values=max(each.max_values for each in every),
            allow_origins=[origin for each in every for origin in each.allow_origins],
        )

    def reset(self) -> None:
        """Make pipelines that have yet to start. An orchestrator starts only once."""
        self.state = "new"
        self.slow_calls = SlowCalls()
        self.services: dict[str, Service] = {}
        for omni in orchestrators_for(self._sources):
            service = Service(Observer(omni))
            if (first := self.services.setdefault(service.model, service)) is not service:
                raise ConfigError(
                    f"{first.observer.config.origin} and {omni.config.origin} are both named "
                    f"{service.model!r}; give one of them another `serve.model`"
                )
        self.only = None if len(self.services) > 1 else service
        self.metrics = ServerMetrics({name: each.metrics for name, each in self.services.items()})

    async def start(self) -> None:
        """Load all pipelines side by side. If one fails, the others are stopped."""
        self.state = "starting"
        starts = [asyncio.create_task(self._start(each)) for each in self.services.values()]
        try:
            await asyncio.gather(*starts)
        except BaseException:
            await self.close()
            await asyncio.wait(starts)
            raise
        if self.state == "starting":
            self.state = "running"

    async def _start(self, service: Service) -> None:
        try:
            await service.start()
        except OmniError as error:
            if not (self.only or isinstance(error, Aborted)):  # The error names only its stage.
                log.error("the pipeline %r failed to start", service.model)
            raise

    async def close(self) -> None:
        """Refuse new calls, and drain all pipelines side by side."""
        self.state = "closed"
        await asyncio.gather(*(each.observer.omni.close() for each in self.services.values()))

    def check_running(self, always_on: bool = False) -> None:
        """Refuse a call unless the server runs. One that is `always_on` needs only a start."""
        if self.state == "new":
            log.error(_NOT_STARTED)
            raise APIError(500, "not_started", _NOT_STARTED, headers=NO_RETRY)
        if self.state != "running" and not always_on:
            doing = "closing" if self.state == "closed" else "loading its stages"
            raise APIError(503, "unavailable", f"the server is {doing}", headers=RETRY_LATER)

    def find(self, model: str | None) -> Service:
        """Return the pipeline of this name, or else the only one that has a stage of this model."""
        if service := self.services.get(model) if model else self.only:
            return service
        offered = ", ".join(map(repr, self.services))
        if not model:
            message = f"model: is needed, since this server has several: {offered}"
            raise APIError(400, "model_required", message, "model")
        found = [name for name, each in self.services.items() if each.answers_to(model)]
        if not found:
            message = f"there is no model {model!r}; this server has {offered}"
            raise APIError(404, "model_not_found", message, "model")
        if found[1:]:
            message = f"model: several pipelines use {model!r}; name one of {str(found)[1:-1]}"
            raise APIError(400, "model_ambiguous", message, "model")
        return self.services[found[0]]

    def sole_model(self, route: str) -> str | None:
        """Return the name of the pipeline that serves a route, if exactly one does.

        This is for the calls in which clients have no way to give a `model`."""
        found = [name for name, each in self.services.items() if route in each.targets]
        return found[0] if len(found) == 1 else None
