"""Starts and stops a stage's profiler, and the pipeline's timeline of requests."""

import os
from pathlib import Path
from typing import Any, Literal

import anyio.to_thread

from ...transport.calls import StartProfile, StopProfile
from ...transport.errors import InvalidRequest, unknown
from ..pipeline import Pipeline
from ..pool.change import Change
from ..timeline import Timeline

PathLike = str | os.PathLike[str]


async def start_profile(
    change: Change,
    folder: PathLike | None,
    *,
    profiler: Literal["torch", "cuda"],
    flags: dict[str, bool],
) -> list[None]:
    """Start a profiler in each replica. `folder` and `flags` apply only to torch's."""
    settings = {name: True for name, wanted in flags.items() if wanted}
    if profiler not in ("torch", "cuda"):
        raise InvalidRequest(f"profiler: {unknown('profiler', profiler, ['torch', 'cuda'])}")
    if profiler == "cuda" and (unread := [*settings, *["folder"] * (folder is not None)]):
        raise InvalidRequest(f"{unread[0]}: has no effect with CUDA's profiler; tell Nsight")
    where = None if profiler == "cuda" else _writable("folder", folder or "traces")
    return await change.ask(StartProfile(profiler, where, settings))


async def stop_profile(change: Change) -> list[Path | None]:
    """Return the trace file of each rank of each replica.

    There is none after CUDA's profiler, or for a replica that has started since the profile did."""
    stage, replicas = change.stage, await change.ask(StopProfile(answer_from=None))
    answers = [answer for ranks in replicas for answer in ranks]
    if not any(ran for ran, _ in answers):
        raise InvalidRequest(f"stage {stage!r}: no profile is running", stage=stage)
    return [path for _, path in answers]


async def start_timeline(pipeline: Pipeline) -> None:
    """Record the requests that are made from now on."""
    pipeline.check_running()
    if pipeline.timeline is not None:
        raise InvalidRequest("a timeline is being recorded already")
    pipeline.timeline = Timeline(list(pipeline.pools))
    for user in pipeline.users.values():
        user.step_listeners.append(pipeline.timeline.on_step)


async def stop_timeline(pipeline: Pipeline, path: PathLike) -> Path:
    """Write the timeline as a Chrome trace. Recording goes on if the file cannot be written."""
    if (timeline := pipeline.timeline) is None:
        raise InvalidRequest("no timeline is being recorded")
    if not isinstance(path, str | os.PathLike):
        raise InvalidRequest(f"path: expected a path, got {path!r}")
    file = Path(path).expanduser().absolute()
    _writable("path", file.parent)
    try:
        await anyio.to_thread.run_sync(timeline.snapshot().write, file)
    except OSError as error:
        raise InvalidRequest(f"path: {error}") from None
    timeline.stop()
    if pipeline.timeline is timeline:  # Another call may have stopped it meanwhile.
        pipeline.timeline = None
        for user in pipeline.users.values():
            user.step_listeners.remove(timeline.on_step)
    return file


def _writable(option: str, folder: Any) -> Path:
    """Create a folder, and return its absolute path. Raise if it cannot be written to."""
    try:
        path = Path(folder).expanduser().absolute()
        path.mkdir(parents=True, exist_ok=True)
    except (OSError, TypeError, ValueError) as error:
        raise InvalidRequest(f"{option}: {error}") from None
    if not os.access(path, os.W_OK):
        raise InvalidRequest(f"{option}: {path} cannot be written to")
    return path
