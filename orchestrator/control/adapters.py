"""Adds, removes, pins and lists a running stage's LoRA adapters."""

import os
import shutil
from collections.abc import Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import anyio.to_thread

from ...stages.options.common import WEIGHT_FILES, located_model
from ...stages.options.lora import PEFT_CONFIG, Lora, adapter_file
from ...transport.calls import AddLora, ListLoras, PinLora, RemoveLora, ResolveRevision
from ...transport.errors import InvalidRequest, StageError
from ..pool.change import Change, located

MAX_NAME = 256


async def add_lora(
    change: Change,
    name: str,
    path: str | os.PathLike[str],
    *,
    pin: bool,
    replace: bool,
    load_kwargs: Mapping[str, Any] | None,
) -> list[Lora]:
    """Add an adapter. A local one is copied to the spool, and a hub one is pinned to its commit."""
    change.require(AddLora)
    desired, kwargs = change.pool.desired, dict(load_kwargs or {})
    if not isinstance(name, str) or not 0 < len(name) <= MAX_NAME:
        raise InvalidRequest(f"name: expected 1 to {MAX_NAME} characters, got {name!r}")
    found = _locate_adapter(path, kwargs)

    async def work() -> dict[int, Any]:
        change.check_awake(AddLora.method)
        if name in desired.loras and not replace:
            raise InvalidRequest(f"there is an adapter {name!r}; pass replace=True to change it")
        with ExitStack() as stack:
            source: Path | str = found
            if os.path.isabs(found):
                folder = stack.enter_context(desired.spool.folder())
                source = await anyio.to_thread.run_sync(_copy_adapter, Path(found), folder)
            else:
                kwargs["revision"] = await _commit_of(change, found, kwargs)
            call = AddLora(name, source, found, kwargs, pin=bool(pin) or name in desired.pinned)
            return await change.apply(call, drain=name in desired.loras)

    return [Lora(**each) for each in (await change.in_turn(work)).values()]


async def remove_lora(change: Change, name: str) -> list[None]:
    """Remove an adapter, once the requests that have asked for it are through the stage."""
    change.require(RemoveLora)
    change.pool.check_lora(name)

    async def work() -> list[None]:
        change.pool.check_lora(name)  # An earlier change may have removed it meanwhile.
        return list((await change.apply(RemoveLora(name))).values())

    await change.let_pass(lora=name)
    return await change.in_turn(work)


async def pin_lora(change: Change, name: str, pinned: bool) -> list[Lora]:
    change.require(PinLora)

    async def work() -> list[Lora]:
        change.pool.check_lora(name)
        change.check_awake(PinLora.method)
        answers = await change.apply(PinLora(name, bool(pinned)))
        return [Lora(**each) for each in answers.values()]

    return await change.in_turn(work)


async def list_loras(change: Change) -> list[dict[str, Lora]]:
    change.require(ListLoras)
    answers = await change.ask(ListLoras())
    return [{name: Lora(**each) for name, each in answer.items()} for answer in answers]


def _locate_adapter(path: Any, load_kwargs: dict[str, Any]) -> str:
    """Return an absolute path or a hub id.

    For a local folder, `subfolder` and `weight_name` move from `load_kwargs` into the path."""
    if not isinstance(path, str | os.PathLike):
        raise InvalidRequest(f"path: expected a file, a folder or a hub id, got {path!r}")
    found = located(located_model, "path", os.fspath(path), Path.cwd(), WEIGHT_FILES)
    if os.path.isdir(found):
        inner = [str(load_kwargs.pop(key, None) or "") for key in ("subfolder", "weight_name")]
        found = located(
            located_model, "path", os.path.join(found, *inner), Path.cwd(), WEIGHT_FILES
        )
    return found


def _copy_adapter(path: Path, folder: Path) -> Path:
    """Copy an adapter's weights, and peft's config if there is one. Return the weights' copy."""
    file = adapter_file(path)
    if (config := file.parent / PEFT_CONFIG).is_file():
        shutil.copyfile(config, folder / PEFT_CONFIG)
    return Path(shutil.copyfile(file, folder / file.name))


async def _commit_of(change: Change, repository: str, load_kwargs: dict[str, Any]) -> Any:
    """Resolve a hub adapter's revision, so that every replica and every later load agree."""
    try:
        commit, _ = await change.prepare(ResolveRevision(repository, load_kwargs))
        return commit
    except StageError as error:
        raise InvalidRequest(f"{repository} cannot be loaded: {error}", stage=error.stage) from None
