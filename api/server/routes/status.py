"""The routes for the model's name, health and metrics, and the playground's files."""

from pathlib import Path
from typing import Any

import anyio
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4, generate_latest
from starlette.responses import Response

from ..call import Call
from ..endpoint import Router, json_response
from ..errors import APIError

router = Router()
_PLAYGROUND = Path(__file__).parents[1] / "playground"
_TYPES = {".js": "text/javascript", ".css": "text/css"}
_ASSETS = {file.name: file for file in _PLAYGROUND.iterdir() if file.suffix in _TYPES}
_POLICY = (
    "default-src 'none'; script-src 'self'; style-src 'self'; "
    "img-src data: blob:; media-src blob:; connect-src 'self'; base-uri 'none'; "
    "form-action 'none'; frame-ancestors 'none'"
)


@router.add("GET", "/v1/models")
async def models(call: Call) -> Any:
    """List the pipeline as the only model."""
    return {"object": "list", "data": [await model(call)]}


@router.add("GET", "/v1/models/{model:path}")
async def model(call: Call) -> Any:
    """Get the model by its name."""
    service, name = call.service, call.http.path_params.get("model")
    service.check_model(name)
    fields = {"object": "model", "created": service.created, "owned_by": "omnistage"}
    return {"id": name or service.model} | fields


def _replica_states(call: Call) -> tuple[dict[str, list[str]], list[list[str]]]:
    """Return every stage's replica states, and those of the stages that are not optional."""
    stages, health = call.observer.config.stages, call.observer.omni.health()
    states = {name: [r.state for r in replicas] for name, replicas in health.items()}
    return states, [states[name] for name in stages if not stages[name].optional]


@router.add("GET", "/health", key="none", always_on=True)
async def health(call: Call) -> Response:
    """Say whether the server is ready."""
    states, required = _replica_states(call)
    if (state := call.observer.state) == "running":
        state = "ready" if all("ready" in replicas for replicas in required) else "down"
    return json_response({"status": state, "stages": states}, 200 if state == "ready" else 503)


@router.add("GET", "/live", key="none", always_on=True)
async def live(call: Call) -> Response:
    """Say whether the server is alive.

    Once all the replicas of a required stage have been given up, only a new server helps.
    """
    lost = any(set(replicas) == {"failed"} for replicas in _replica_states(call)[1])
    return json_response({"status": "failed" if lost else "alive"}, 503 if lost else 200)


@router.add("GET", "/metrics", always_on=True, gives=("text/plain",))
async def metrics(call: Call) -> Response:
    """Get the Prometheus metrics."""
    text = generate_latest(call.service.metrics.registry)
    return Response(text, media_type=CONTENT_TYPE_PLAIN_0_0_4)


@router.add("GET", "/", key="none", always_on=True, gives=("text/html",))
async def playground(call: Call) -> Response:
    """Open the playground."""
    page = await anyio.Path(_PLAYGROUND / "index.html").read_bytes()
    return Response(page, headers={"content-security-policy": _POLICY}, media_type="text/html")


@router.add("GET", "/playground/{name}", key="none", always_on=True, gives=(*_TYPES.values(),))
async def asset(call: Call) -> Response:
    """Get one of the playground's scripts or styles."""
    if not (file := _ASSETS.get(call.http.path_params["name"])):
        raise APIError(404, "not_found", "the playground has no such file")
    return Response(await anyio.Path(file).read_bytes(), media_type=_TYPES[file.suffix])
