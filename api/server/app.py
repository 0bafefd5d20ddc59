"""The table of routes, as a Starlette application."""

from collections.abc import Awaitable
from itertools import groupby
from typing import Any

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.middleware import Middleware
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route
from starlette.types import ASGIApp, Receive, Scope, Send

from .endpoint import Endpoint, Exchange, refused
from .errors import Refusal
from .openapi import document
from .routes import admin, chat, completions, images, native, speech, status, transcriptions, videos
from .service import Call, Service


class _Direct:
    """Takes a fixed path straight to its exchange, past Starlette's layers and its search."""

    def __init__(self, app: ASGIApp, exchanges: dict[tuple[str, str], Exchange]) -> None:
        self._app = app
        self._exchanges = exchanges

    def __call__(self, scope: Scope, receive: Receive, send: Send) -> Awaitable[None]:
        app = self._exchanges.get((scope.get("method", ""), scope.get("path", "")), self._app)
        return app(scope, receive, send)


def application(service: Service) -> Starlette:
    async def described(call: Call) -> Any:
        return document(service, endpoints)

    groups = (native, chat, completions, images, speech, transcriptions, videos, status)
    endpoints = [endpoint for group in groups for endpoint in group.ENDPOINTS]
    endpoints += admin.ENDPOINTS if service.access.has_key("admin") else []
    endpoints.append(Endpoint("GET", "/openapi.json", "This document", described))
    routes, fixed = [], dict[tuple[str, str], Exchange]()
    for path, group in groupby(endpoints, key=lambda endpoint: endpoint.path):
        own = list(group)
        exchange, methods = Exchange(service, own), [each.method for each in own]
        routes.append(Route(path, exchange, methods=methods))
        fixed |= {(method, path): exchange for method in methods if "{" not in path}
    origins = service.options.allow_origins
    cors = Middleware(CORSMiddleware, origins, ["*"], ["*"], expose_headers=["*"])
    return Starlette(
        routes=routes,
        middleware=[*[cors] * bool(origins), Middleware(_Direct, fixed)],
        exception_handlers={HTTPException: _no_route},
    )


async def _no_route(request: Request, error: Exception) -> Response:
    assert isinstance(error, HTTPException)
    path = request.scope["path"]
    hint = "; admin routes need --admin-key" * (
        path.startswith("/admin") and error.status_code == 404
    )
    message = f"there is no route {request.method} {path}{hint}"
    return refused(Refusal(error.status_code, "no_route", message, None, error.headers))
