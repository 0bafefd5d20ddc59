"""Builds the Starlette application from the table of endpoints."""

from typing import Any

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from .call import Call
from .endpoint import Endpoint, PathApp, error_response
from .errors import APIError
from .openapi import document
from .routes import ENDPOINTS
from .service import Service


def application(service: Service) -> Starlette:
    """Build the application. The admin routes exist only if there is an admin key."""

    async def openapi(call: Call) -> Any:
        return document(service, endpoints)

    endpoints = [e for e in ENDPOINTS if e.key != "admin" or service.access.has_key("admin")]
    endpoints.append(Endpoint("GET", "/openapi.json", openapi, summary="This document"))
    paths: dict[str, dict[str, Endpoint]] = {}
    for endpoint in endpoints:
        paths.setdefault(endpoint.path, {})[endpoint.method] = endpoint
    routes = [Route(path, PathApp(service, own), methods=own) for path, own in paths.items()]
    app = Starlette(routes=routes, exception_handlers={HTTPException: _no_route})
    if origins := service.options.allow_origins:
        app.add_middleware(CORSMiddleware, origins, ["*"], ["*"], expose_headers=["*"])
    return app


async def _no_route(request: Request, error: Exception) -> Response:
    assert isinstance(error, HTTPException)
    message = f"there is no route {request.method} {request.scope['path']}"
    if request.scope["path"].startswith("/admin") and error.status_code == 404:
        message += "; admin routes need --admin-key"
    return error_response(APIError(error.status_code, "no_route", message, headers=error.headers))
