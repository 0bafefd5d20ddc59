"""The state that all calls to one pipeline share."""

import time
from asyncio import Task
from pathlib import Path
from typing import Any

from ..orchestrator.observer import Observer
from ..orchestrator.routes.targets import Target, find_targets
from ..stages.options.common import HUB_ID, ModelOptions
from ..transport.values.shared_memory import Pool
from .errors import APIError
from .metrics import Metrics
from .store import Store


class Service:
    """One served pipeline, with its limits, stored files, metrics and the stage of each route."""

    def __init__(self, observer: Observer) -> None:
        self.observer = observer
        self.options = observer.config.serve
        self.store = Store(int(self.options.max_stored), self.options.keep_seconds)
        # Every response is stored by default, so they would evict the videos from a shared store.
        limit = int(self.options.max_stored_responses)
        self.responses = Store(limit, self.options.keep_seconds, "max_stored_responses")
        self.metrics = Metrics(observer, self.store)
        self.jobs: dict[str, tuple[Any, Task[None]]] = {}  # Unfinished videos and their tasks.
        self.targets: dict[str, Target] = {}
        self.created = int(time.time())
        stages, origin = observer.config.stages, observer.config.origin
        self._models = {each.model for each in stages.values() if isinstance(each, ModelOptions)}
        if origin in self._models:
            name = origin if HUB_ID.fullmatch(origin) else Path(origin).name
        else:
            name = Path(origin).stem
        self.model = self.options.model or name
        # Language models always stream to the server, so that it can time their first token.
        self.always_streamed = frozenset(name for name, each in stages.items() if each.makes_text)
        # Whether large uploads may be moved to shared memory before the stages check them.
        self.shares_uploads = all(s.takes_references for s in stages.values()) and Pool().usable

    async def start(self) -> None:
        await self.observer.omni.start()
        found = find_targets(self.observer.config, self.observer.ready).items()
        self.targets = {name: each for name, each in found if getattr(self.options.routes, name)}

    @property
    def routes(self) -> list[str]:
        """The keys of `serve.routes` that this pipeline serves."""
        converses = self.options.routes.realtime and self.targets.keys() & {
            "chat",
            "transcriptions",
        }
        return [*self.targets, "realtime"] if converses else [*self.targets]

    def answers_to(self, name: str) -> bool:
        """Whether this is the pipeline's name, or the `model` of one of its stages."""
        return name == self.model or name in self._models

    def check_enabled(self, route: str) -> None:
        if getattr(self.options.routes, route) is False:
            raise APIError(400, "unsupported_route", f"serve.routes.{route} turns this route off")

    def target(self, route: str) -> Target:
        """Return the target of a key of `serve.routes`, or refuse the call if it has none."""
        self.check_enabled(route)
        if route not in self.targets:
            offered = ", ".join([*self.targets, "/v1/generate"])
            message = f"this pipeline has no stage for {route}; supported: {offered}"
            raise APIError(400, "unsupported_route", message)
        return self.targets[route]
