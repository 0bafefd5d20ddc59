"""The routes that change a running stage. Whoever has the admin key may name paths.

Each route calls the orchestrator's method of the same purpose. The fields of its body are that
method's keywords, and an absent field keeps the method's default.
"""

from functools import partial
from typing import Any, Literal

from msgspec import Struct, structs

from ...transport.errors import unknown
from ..call import Call
from ..endpoint import Endpoint
from ..errors import APIError
from ..response.rendering import as_json


class Timed(Struct, forbid_unknown_fields=True, kw_only=True):
    """A control call, with a timeout in seconds."""

    timeout: float | None = None


class AddLora(Timed, kw_only=True):
    """The keywords of `Orchestrator.add_lora`."""

    name: str
    path: str
    pin: bool | None = None
    replace: bool | None = None
    load_kwargs: dict[Literal["weight_name", "subfolder", "revision"], str] | None = None


class Sleep(Timed, kw_only=True):
    """The keywords of `Orchestrator.sleep`."""

    level: int | None = None


class Wake(Timed, kw_only=True):
    """The keywords of `Orchestrator.wake_up`."""

    tags: list[str] | None = None


class Weights(Timed, kw_only=True):
    """The keywords of `Orchestrator.update_weights`."""

    weights: str
    component: str | None = None
    version: int | str | None = None


class Profile(Timed, kw_only=True):
    """The keywords of `Orchestrator.start_profile`."""

    folder: str | None = None
    profiler: Literal["torch", "cuda"] | None = None
    record_shapes: bool | None = None
    profile_memory: bool | None = None
    with_stack: bool | None = None


class Restart(Struct, forbid_unknown_fields=True, kw_only=True):
    """The keywords of `Orchestrator.restart`."""

    drain: float | None = None


class Scale(Restart, kw_only=True):
    """The keywords of `Orchestrator.scale`."""

    replicas: int


async def _control(method: str, call: Call, body: Struct | None = None) -> Any:
    omni, given = call.observer.omni, call.http.path_params | (structs.asdict(body) if body else {})
    if (stage := given["stage"]) not in omni.config.stages:
        raise APIError(404, "not_found", unknown("stage", stage, omni.config.stages))
    replies = await getattr(omni, method)(**{k: v for k, v in given.items() if v is not None})
    return {"replicas": await as_json(omni.health()[stage] if replies is None else replies)}


_PREFIX = "/admin/stages/{stage}/"
router = [
    Endpoint(verb, _PREFIX + path, partial(_control, name), summary=summary, body=body, key="admin")
    for verb, path, summary, name, body in (
        ("GET", "loras", "List a stage's adapters", "list_loras", None),
        ("POST", "loras", "Register an adapter", "add_lora", AddLora),
        ("DELETE", "loras/{name:path}", "Remove an adapter", "remove_lora", None),
        ("POST", "sleep", "Drain a stage and free its memory", "sleep", Sleep),
        ("POST", "wake", "Wake a stage", "wake_up", Wake),
        ("POST", "weights", "Load new weights from a file or folder", "update_weights", Weights),
        ("POST", "profile/start", "Start a profiler", "start_profile", Profile),
        ("POST", "profile/stop", "Stop the profiler and write its traces", "stop_profile", Timed),
        ("POST", "scale", "Set the number of replicas", "scale", Scale),
        ("POST", "restart", "Restart the replicas one at a time", "restart", Restart),
    )
]
