"""`create_app`: builds the ASGI application from the table of endpoints."""

from collections.abc import AsyncIterator, Awaitable, Iterable
from contextlib import asynccontextmanager
from functools import partial
from typing import TYPE_CHECKING, Any

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import BaseRoute, Route, WebSocketRoute
from starlette.types import ASGIApp, Receive, Scope, Send

from ..orchestrator.config.loading import ConfigLike
from ..orchestrator.orchestrator import Orchestrator
from ..transport.errors import ConfigError
from .auth import Access
from .call import Call
from .endpoint import Endpoint, PathApp, error_response
from .errors import APIError
from .openapi import document
from .realtime.socket import REALTIME, converse
from .routes import ENDPOINTS
from .server import Server

if TYPE_CHECKING:  # It needs the `otel` extra.
    from .tracing import Tracing


def create_app(
    config: ConfigLike | list[ConfigLike] | tuple[ConfigLike, ...],
    *more: ConfigLike,
    api_keys: str | Iterable[str] | None = None,
    admin_key: str | None = None,
    allowed_hosts: str | Iterable[str] = (),
    otel: bool = False,
) -> "App":
    """Check one config or several, and return an ASGI application that serves them.

    The stages load and close in the application's lifespan. The keys default to those in the
    environment, as for `omnistage serve`; `api_keys=[]` asks for none. Without an API key, a call's
    Host must be localhost, an IP address or among `allowed_hosts`, in which "*" allows any.
    """
    configs = [*config, *more] if isinstance(config, list | tuple) else [config, *more]
    if not configs:
        raise ConfigError("create_app: expected at least one config")
    access = Access(api_keys, admin_key, allowed_hosts)
    return App(Server(configs, access, _tracing() if otel else None))


class App(Starlette):
    """The application of a `Server`. The admin routes exist only if there is an admin key."""

    def __init__(self, server: Server) -> None:
        async def openapi(call: Call) -> Any:
            return document(call, endpoints)

        self.server = server
        endpoints = [e for e in ENDPOINTS if e.key != "admin" or server.access.has_key("admin")]
        endpoints += [Endpoint("GET", "/openapi.json", openapi, "This document", covers_all=True)]
        routes: list[BaseRoute] = [WebSocketRoute(REALTIME, partial(converse, server))]
        fixed = dict[tuple[Any, Any], ASGIApp]()
        for path in dict.fromkeys(endpoint.path for endpoint in endpoints):
            path_app = PathApp(server, {e.method: e for e in endpoints if e.path == path})
            routes.append(Route(path, path_app, methods=path_app.endpoints))
            fixed |= {(method, path): path_app for method in path_app.endpoints if "{" not in path}
        handlers = {HTTPException: _no_route}
        super().__init__(routes=routes, exception_handlers=handlers, lifespan=self.lifespan)
        self.add_middleware(_shortcut, fixed)
        if origins := server.options.allow_origins:
            self.add_middleware(CORSMiddleware, origins, ["*"], ["*"], expose_headers=["*"])

    @asynccontextmanager
    async def lifespan(self, app: object = None) -> AsyncIterator[None]:
        """Load the stages, and drain them at the end. Each entry makes new orchestrators.

        Starlette does not run a mounted application's lifespan, so give this one to the parent.
        """
        if self.server.state == "closed":
            self.server.reset()
        elif self.server.state != "new":
            raise RuntimeError("the application's lifespan is already running")
        await self.server.start()
        try:
            yield
        finally:
            await self.server.close()

    @property
    def orchestrators(self) -> dict[str, Orchestrator]:
        """Each pipeline's orchestrator, by the name that clients give as `model`."""
        return {name: service.observer.omni for name, service in self.server.services.items()}

    @property
    def orchestrator(self) -> Orchestrator:
        """The orchestrator of the only pipeline."""
        if not self.server.only:
            names = ", ".join(map(repr, self.orchestrators))
            raise AttributeError(f"there are several pipelines; `orchestrators` has {names}")
        return self.server.only.observer.omni


def _tracing() -> "Tracing":
    try:
        from .tracing import Tracing
    except ImportError as error:
        raise ConfigError(f"otel: {error}; install omnistage with its `otel` extra") from None
    return Tracing()


def _shortcut(router: ASGIApp, fixed: dict[tuple[Any, Any], ASGIApp]) -> ASGIApp:
    """Send a call with a fixed path straight to it, past Starlette's layers and search.

    Those take about 4% of a no-op request's time over HTTP."""

    def dispatch(scope: Scope, receive: Receive, send: Send) -> Awaitable[None]:
        return fixed.get((scope.get("method"), _own_path(scope)), router)(scope, receive, send)

    return dispatch


def _own_path(scope: Scope) -> str:
    """Return the path without the prefix under which the application is mounted."""
    path: str = scope.get("path", "")
    return path.removeprefix(scope.get("root_path", ""))


async def _no_route(request: Request, error: Exception) -> Response:
    assert isinstance(error, HTTPException)
    message = f"there is no route {request.method} {request.scope['path']}"
    if _own_path(request.scope).startswith("/admin") and error.status_code == 404:
        message += "; admin routes need --admin-key, or `admin_key` in `create_app`"
    if _own_path(request.scope) == REALTIME:
        message += "; it is a WebSocket, so a proxy must pass the `Upgrade` header on"
    return error_response(APIError(error.status_code, "no_route", message, headers=error.headers))
