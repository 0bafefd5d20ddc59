"""Builds the Starlette application from the table of endpoints."""

from collections.abc import Awaitable
from functools import partial
from typing import Any

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import BaseRoute, Route, WebSocketRoute
from starlette.types import ASGIApp, Receive, Scope, Send

from .call import Call
from .endpoint import Endpoint, PathApp, error_response
from .errors import APIError
from .openapi import document
from .realtime.socket import REALTIME, converse
from .routes import ENDPOINTS
from .service import Service


def application(service: Service) -> Starlette:
    """Build the application. The admin routes exist only if there is an admin key."""

    async def openapi(call: Call) -> Any:
        return document(service, endpoints)

    endpoints = [e for e in ENDPOINTS if e.key != "admin" or service.access.has_key("admin")]
    endpoints.append(Endpoint("GET", "/openapi.json", openapi, summary="This document"))
    routes: list[BaseRoute] = [WebSocketRoute(REALTIME, partial(converse, service))]
    fixed = dict[tuple[Any, Any], ASGIApp]()
    for path in dict.fromkeys(endpoint.path for endpoint in endpoints):
        path_app = PathApp(service, {e.method: e for e in endpoints if e.path == path})
        routes.append(Route(path, path_app, methods=path_app.endpoints))
        fixed |= {(method, path): path_app for method in path_app.endpoints if "{" not in path}

    def shortcut(router: ASGIApp) -> ASGIApp:
        """Send a call with a fixed path straight to it, past Starlette's layers and search.

        Those take about 4% of a no-op request's time over HTTP."""

        def dispatch(scope: Scope, receive: Receive, send: Send) -> Awaitable[None]:
            return fixed.get((scope.get("method"), scope.get("path")), router)(scope, receive, send)

        return dispatch

    app = Starlette(routes=routes, exception_handlers={HTTPException: _no_route})
    app.add_middleware(shortcut)
    if origins := service.options.allow_origins:
        app.add_middleware(CORSMiddleware, origins, ["*"], ["*"], expose_headers=["*"])
    return app


async def _no_route(request: Request, error: Exception) -> Response:
    assert isinstance(error, HTTPException)
    message = f"there is no route {request.method} {request.scope['path']}"
    if request.scope["path"].startswith("/admin") and error.status_code == 404:
        message += "; admin routes need --admin-key"
    if request.scope["path"] == REALTIME:
        message += "; it is a WebSocket, so a proxy must pass the `Upgrade` header on"
    return error_response(APIError(error.status_code, "no_route", message, headers=error.headers))
