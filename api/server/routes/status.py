"""The routes for the models' names, health and metrics, and the playground's files."""

from functools import partial
from pathlib import Path
from typing import Any

import anyio
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4, generate_latest
from starlette.responses import Response

from ...orchestrator.results import ReplicaHealth
from ..call import Call
from ..endpoint import Router, json_response
from ..errors import APIError
from ..service import Service

router = Router()
_add_open = partial(router.add, "GET", key="none", always_on=True, covers_all=True)
_PLAYGROUND = Path(__file__).parents[1] / "playground"
_TYPES = {".js": "text/javascript", ".css": "text/css"}
_ASSETS = {file.name: file for file in _PLAYGROUND.iterdir() if file.suffix in _TYPES}
_POLICY = (
    "default-src 'none'; script-src 'self'; style-src 'self'; "
    "img-src data: blob:; media-src blob:; connect-src 'self'; base-uri 'none'; "
    "form-action 'none'; frame-ancestors 'none'"
)


def _described(service: Service, name: str) -> dict[str, Any]:
    return {"id": name, "object": "model", "created": service.created, "owned_by": "omnistage"}


@router.add("GET", "/v1/models", covers_all=True)
async def models(call: Call) -> Any:
    """List each pipeline as a model."""
    data = [_described(service, name) for name, service in call.server.services.items()]
    return {"object": "list", "data": data}


@router.add("GET", "/v1/models/{model:path}", covers_all=True)
async def model(call: Call) -> Any:
    """Get a model by its name."""
    service = call.server.find(name := call.http.path_params["model"])
    return _described(service, name or service.model)


def _required_stages(
    service: Service, health: dict[str, list[ReplicaHealth]]
) -> list[list[ReplicaHealth]]:
    """Return the replicas of each stage that is not optional."""
    stages = service.observer.config.stages
    return [health[name] for name in stages if not stages[name].optional]


def _report(call: Call, service: Service) -> dict[str, Any]:
    health = service.observer.omni.health()
    if (status := call.server.state) == "running":
        stages = _required_stages(service, health)
        serving = (any(r.state == "ready" or r.wakes_on_request for r in each) for each in stages)
        status = "ready" if all(serving) else "down"
    states = {name: [replica.state for replica in replicas] for name, replicas in health.items()}
    return {"status": status, "stages": states}


@_add_open("/health")
async def health(call: Call) -> Response:
    """Say whether every pipeline is ready, or the one that the query `model` names."""
    services = call.covered()
    reports = {each.model: _report(call, each) for each in services}
    status = next(
        (each["status"] for each in reports.values() if each["status"] != "ready"), "ready"
    )
    body = {"status": status, "models": reports} if services[1:] else reports[services[0].model]
    return json_response(body, 200 if status == "ready" else 503)


@_add_open("/live")
async def live(call: Call) -> Response:
    """Say whether the server is alive.

    Once all the replicas of a required stage have been given up, only a new server helps.
    """
    lost = any(
        {replica.state for replica in replicas} == {"failed"}
        for service in call.covered()
        for replicas in _required_stages(service, service.observer.omni.health())
    )
    return json_response({"status": "failed" if lost else "alive"}, 503 if lost else 200)


@router.add("GET", "/metrics", always_on=True, covers_all=True, gives=("text/plain",))
async def metrics(call: Call) -> Response:
    """Get the Prometheus metrics."""
    text = generate_latest(call.server.metrics.registry)
    return Response(text, media_type=CONTENT_TYPE_PLAIN_0_0_4)


@_add_open("/", gives=("text/html",))
async def playground(call: Call) -> Response:
    """Open the playground."""
    page = await anyio.Path(_PLAYGROUND / "index.html").read_bytes()
    return Response(page, headers={"content-security-policy": _POLICY}, media_type="text/html")


@_add_open("/playground/{name}", gives=(*_TYPES.values(),))
async def asset(call: Call) -> Response:
    """Get one of the playground's scripts or styles."""
    if not (file := _ASSETS.get(call.http.path_params["name"])):
        raise APIError(404, "not_found", "the playground has no such file")
    return Response(await anyio.Path(file).read_bytes(), media_type=_TYPES[file.suffix])
