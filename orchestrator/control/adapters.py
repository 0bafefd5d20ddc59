"""The calls that add, remove, pin and list a running stage's adapters."""

import os
from collections.abc import Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import anyio.to_thread

from ...stages.options.common import located_model
from ...stages.options.lora import Lora
from ...transport.errors import InvalidRequest, StageError
from ..config.arguments import checked_seconds
from ..pipeline import Pipeline
from ..replicas.desired_state import AddedLora
from .change import Change
from .rpc import as_request, ask, check_awake, in_turn, offering, passed
from .spool import copy_adapter

MAX_NAME = 256


async def add_lora(
    pipeline: Pipeline,
    stage: str,
    name: str,
    path: str | os.PathLike[str],
    *,
    pin: bool = False,
    replace: bool = False,
    load_kwargs: Mapping[str, Any] | None = None,
    timeout: float,
) -> list[Lora]:
    """`path` is a file, a folder or a hub id; `load_kwargs` go to the stock loader."""
    own = offering(pipeline, stage, "add_lora")
    desired, kwargs = own.desired, dict(load_kwargs or {})
    if not isinstance(name, str) or not 0 < len(name) <= MAX_NAME:
        raise InvalidRequest(f"name: expected 1 to {MAX_NAME} characters, got {name!r}")
    found = _located_adapter(path, kwargs)

    async def work(change: Change) -> list[Lora]:
        check_awake(own, "add_lora")
        if name in desired.loras and not replace:
            raise InvalidRequest(f"there is an adapter {name!r}; pass replace=True to change it")
        with ExitStack() as stack:
            added = AddedLora(found, found, kwargs, None)
            if os.path.isabs(found):
                added.copy = stack.enter_context(desired.spool.folder())
                file = await anyio.to_thread.run_sync(copy_adapter, Path(found), added.copy)
                added.source = str(file)
            else:  # every replica, and every later load, reads the same commit
                kwargs["revision"] = await _commit_of(change, found, kwargs)
            pinned = bool(pin) or name in desired.pinned

            def commit() -> None:
                desired.set_lora(name, added)
                desired.pinned.update([name] * pinned)

            args = [name, added.source, found, kwargs, pinned, False]
            answers = await change.apply("add_lora", args, commit, drain=name in desired.loras)
        return [Lora(**each) for each in answers.values()]

    return await in_turn(own, timeout, work)


async def remove_lora(pipeline: Pipeline, stage: str, name: str, *, timeout: float) -> list[None]:
    """Once the requests that have already asked for it are through the stage."""
    own = offering(pipeline, stage, "remove_lora")
    own.check_lora(name)

    async def work(change: Change) -> list[None]:
        own.check_lora(name)
        answers = await change.apply(
            "remove_lora", [name], lambda: own.desired.set_lora(name, None)
        )
        return list(answers.values())

    change = Change(own, checked_seconds("timeout", timeout))
    await passed(
        own, change, [f for f in pipeline.admission.requests.values() if f.uses(stage, name)]
    )
    return await own.replica_set.in_turn(work(change), change.waiting)


async def pin_lora(
    pipeline: Pipeline, stage: str, name: str, pinned: bool = True, *, timeout: float
) -> list[Lora]:
    """A pinned adapter stays loaded."""
    own = offering(pipeline, stage, "pin_lora")

    async def work(change: Change) -> list[Lora]:
        own.check_lora(name)
        check_awake(own, "pin_lora")
        commit = own.desired.pinned.add if pinned else own.desired.pinned.discard
        answers = await change.apply("pin_lora", [name, bool(pinned)], lambda: commit(name))
        return [Lora(**each) for each in answers.values()]

    return await in_turn(own, timeout, work)


async def list_loras(pipeline: Pipeline, stage: str, *, timeout: float) -> list[dict[str, Lora]]:
    answers = await ask(offering(pipeline, stage, "list_loras"), "list_loras", [], timeout)
    return [{name: Lora(**each) for name, each in own.items()} for own in answers]


async def _commit_of(change: Change, repository: str, load_kwargs: dict[str, Any]) -> Any:
    try:
        commit, _ = await change.prepare("_resolve_revision", repository, load_kwargs)
        return commit
    except StageError as error:
        raise InvalidRequest(f"{repository} cannot be loaded: {error}", stage=error.stage) from None


def _located_adapter(path: Any, load_kwargs: dict[str, Any]) -> str:
    """An absolute path, which takes the place of the loader's ways to name a file; or a hub id."""
    if not isinstance(path, str | os.PathLike):
        raise InvalidRequest(f"path: expected a file, a folder or a hub id, got {path!r}")
    found = as_request(located_model, "path", os.fspath(path), Path.cwd(), True)
    if os.path.isdir(found):
        inner = [str(load_kwargs.pop(key, None) or "") for key in ("subfolder", "weight_name")]
        found = as_request(located_model, "path", os.path.join(found, *inner), Path.cwd(), True)
    return found
