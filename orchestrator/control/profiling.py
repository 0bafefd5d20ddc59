"""The calls that watch a running pipeline: each stage's profiler, and the timeline of requests."""

import os
from pathlib import Path
from typing import Any, Literal

import anyio.to_thread

from ...transport.errors import InvalidRequest, unknown
from ..pipeline import Pipeline
from ..timeline import Timeline
from .rpc import ask

PathLike = str | os.PathLike[str]


async def start_profile(
    pipeline: Pipeline,
    stage: str,
    folder: PathLike | None = None,
    *,
    profiler: Literal["torch", "cuda"] = "torch",
    flags: dict[str, bool],
    timeout: float,
) -> list[None]:
    """torch's traces will go into `folder`, by default ./traces. CUDA's belong to Nsight."""
    own = pipeline.pool(stage)
    settings = {name: True for name, wanted in flags.items() if wanted}
    if profiler not in ("torch", "cuda"):
        raise InvalidRequest(f"profiler: {unknown('profiler', profiler, ['torch', 'cuda'])}")
    if profiler == "cuda" and (unread := [*settings, *["folder"] * (folder is not None)]):
        raise InvalidRequest(f"{unread[0]}: has no effect with CUDA's profiler; tell Nsight")
    where = None if profiler == "cuda" else _writable("folder", folder or "traces")
    return await ask(own, "start_profile", [profiler, where, settings], timeout)


async def stop_profile(pipeline: Pipeline, stage: str, *, timeout: float) -> list[Path | None]:
    """The trace of each rank of each replica; None after CUDA's profiler, or for one that
    started since."""
    each = await ask(pipeline.pool(stage), "stop_profile", [], timeout, answer_from=None)
    answers = [answer for ranks in each for answer in ranks]
    if not any(ran for ran, _ in answers):
        raise InvalidRequest(f"stage {stage!r}: no profile is running", stage=stage)
    return [path for _, path in answers]


async def start_timeline(pipeline: Pipeline) -> None:
    """Records the requests that are made from now on."""
    pipeline.check_running()
    if pipeline.timeline is not None:
        raise InvalidRequest("a timeline is being recorded already")
    pipeline.timeline = Timeline(list(pipeline.pools))
    for pool in pipeline.pools.values():
        pool.step_listeners.append(pipeline.timeline.on_step)


async def stop_timeline(pipeline: Pipeline, path: PathLike) -> Path:
    """Writes it as a Chrome trace, which ui.perfetto.dev opens. If that fails, it goes on."""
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
    if pipeline.timeline is timeline:  # another call may have stopped it meanwhile
        pipeline.timeline = None
        for pool in pipeline.pools.values():
            pool.step_listeners.remove(timeline.on_step)
    return file


def _writable(option: str, folder: Any) -> Path:
    try:
        path = Path(folder).expanduser().absolute()
        path.mkdir(parents=True, exist_ok=True)
    except (OSError, TypeError, ValueError) as error:
        raise InvalidRequest(f"{option}: {error}") from None
    if not os.access(path, os.W_OK):
        raise InvalidRequest(f"{option}: {path} cannot be written to")
    return path
