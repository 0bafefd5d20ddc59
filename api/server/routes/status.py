"""The routes that say what the server is and how it does, and the playground."""

from pathlib import Path
from typing import Any

import anyio
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4, generate_latest
from starlette.responses import HTMLResponse, Response

from ..endpoint import Endpoint, json_response
from ..service import Call

_POLICY = (
    "default-src 'none'; script-src 'unsafe-inline'; style-src 'unsafe-inline'; "
    "img-src data: blob:; media-src data: blob:; connect-src 'self'; base-uri 'none'; "
    "form-action 'none'; frame-ancestors 'none'"
)


def _needed(call: Call) -> dict[str, list[str]]:
    """The replicas' states, of the stages that a request cannot do without."""
    stages, health = call.omni.config.stages, call.omni.health()
    return {name: [r.state for r in health[name]] for name in stages if not stages[name].optional}


async def health(call: Call) -> Response:
    state = call.omni.state
    if state == "running" and call.service.serving:
        state = "ready" if all("ready" in each for each in _needed(call).values()) else "down"
    stages = {name: [r.state for r in each] for name, each in call.omni.health().items()}
    return json_response({"status": state, "stages": stages}, 200 if state == "ready" else 503)


async def live(call: Call) -> Response:
    """Once the supervisor has given up on a stage, only a new server helps."""
    lost = any(set(each) == {"failed"} for each in _needed(call).values())
    return json_response({"status": "failed" if lost else "alive"}, 503 if lost else 200)


async def metrics(call: Call) -> Response:
    text = generate_latest(call.service.metrics.registry)
    return Response(text, media_type=CONTENT_TYPE_PLAIN_0_0_4)


async def model(call: Call) -> Any:
    service, name = call.service, call.http.path_params.get("model")
    service.check_model(name)
    about = {"object": "model", "created": service.created, "owned_by": "omnistage"}
    return {"id": name or service.model} | about


async def models(call: Call) -> Any:
    return {"object": "list", "data": [await model(call)]}


async def playground(call: Call) -> Response:
    page = await anyio.Path(Path(__file__).parents[1] / "playground/index.html").read_bytes()
    return HTMLResponse(page, headers={"content-security-policy": _POLICY})


ENDPOINTS = [
    Endpoint("GET", "/v1/models", "The pipeline, as one model", models),
    Endpoint("GET", "/v1/models/{model:path}", "The same, by name", model),
    Endpoint("GET", "/health", "Whether it is ready", health, key="none", early=True),
    Endpoint("GET", "/live", "Whether it is alive", live, key="none", early=True),
    Endpoint("GET", "/metrics", "Prometheus metrics", metrics, early=True, gives=("text/plain",)),
    Endpoint(
        "GET", "/", "The playground", playground, key="none", early=True, gives=("text/html",)
    ),
]
