"""The routes that change a running stage. Whoever has their key may name paths."""

from collections.abc import Awaitable, Callable
from typing import Any, Literal

from msgspec import Struct, structs

from ...transport.errors import unknown
from ..endpoint import Endpoint
from ..errors import Refusal
from ..response.rendering import as_json
from ..service import Call


class Wish(Struct, forbid_unknown_fields=True, kw_only=True):
    """Its fields are the keywords of the orchestrator's method; absent ones keep its defaults."""


class Timed(Wish, kw_only=True):
    timeout: float | None = None


class AddLora(Timed, kw_only=True):
    name: str
    path: str
    pin: bool | None = None
    replace: bool | None = None
    load_kwargs: dict[Literal["weight_name", "subfolder", "revision"], str] | None = None


class Sleep(Timed, kw_only=True):
    level: int | None = None


class Wake(Timed, kw_only=True):
    tags: list[str] | None = None


class Weights(Timed, kw_only=True):
    weights: str
    component: str | None = None
    version: int | str | None = None


class Profile(Timed, kw_only=True):
    folder: str | None = None
    profiler: Literal["torch", "cuda"] | None = None
    record_shapes: bool | None = None
    profile_memory: bool | None = None
    with_stack: bool | None = None


class Scale(Wish, kw_only=True):
    replicas: int
    drain: float | None = None


class Restart(Wish, kw_only=True):
    drain: float | None = None


def _calling(method: str) -> Callable[..., Awaitable[Any]]:
    async def handler(call: Call, body: Wish = Wish()) -> Any:  # noqa: B008
        omni, given = call.omni, call.http.path_params | structs.asdict(body)
        if (stage := given["stage"]) not in omni.config.stages:
            raise Refusal(404, "not_found", unknown("stage", stage, omni.config.stages))
        answers = await getattr(omni, method)(**{k: v for k, v in given.items() if v is not None})
        return {"replicas": await as_json(omni.health()[stage] if answers is None else answers)}

    return handler


ENDPOINTS = [
    Endpoint(verb, f"/admin/stages/{{stage}}/{path}", summary, _calling(method), body, key="admin")
    for verb, path, summary, method, body in (
        ("GET", "loras", "A stage's adapters", "list_loras", None),
        ("POST", "loras", "Register an adapter", "add_lora", AddLora),
        ("DELETE", "loras/{name:path}", "Remove an adapter", "remove_lora", None),
        ("POST", "sleep", "Drain a stage and free its memory", "sleep", Sleep),
        ("POST", "wake", "Wake a stage", "wake_up", Wake),
        ("POST", "weights", "Load new weights from a file or folder", "update_weights", Weights),
        ("POST", "profile/start", "Start a profiler", "start_profile", Profile),
        ("POST", "profile/stop", "Stop it and write its traces", "stop_profile", Timed),
        ("POST", "scale", "Set the number of replicas", "scale", Scale),
        ("POST", "restart", "Restart the replicas one at a time", "restart", Restart),
    )
]
