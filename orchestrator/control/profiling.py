"""The calls that watch a running pipeline: each stage's profiler, and the timeline of requests."""

import os
from pathlib import Path
from typing import Any, Literal

import anyio.to_thread

from ...transport.errors import InvalidRequest, unknown
from ..observe.timeline import Timeline
from .rpc import Calls

PathLike = str | os.PathLike[str]


class Profiling(Calls):
    _timeline: Timeline | None = None

    async def start_profile(
        self,
        stage: str,
        folder: PathLike | None = None,
        *,
        profiler: Literal["torch", "cuda"] = "torch",
        record_shapes: bool = False,
        profile_memory: bool = False,
        with_stack: bool = False,
        timeout: float = 60,
    ) -> list[None]:
        """torch's traces will go into `folder`, by default ./traces. CUDA's belong to Nsight."""
        own = self._stage(stage)
        flags = {
            "record_shapes": record_shapes,
            "profile_memory": profile_memory,
            "with_stack": with_stack,
        }
        settings = {name: True for name, wanted in flags.items() if wanted}
        if profiler not in ("torch", "cuda"):
            raise InvalidRequest(f"profiler: {unknown('profiler', profiler, ['torch', 'cuda'])}")
        if profiler == "cuda" and (unread := [*settings, *["folder"] * (folder is not None)]):
            raise InvalidRequest(f"{unread[0]}: has no effect with CUDA's profiler; tell Nsight")
        where = None if profiler == "cuda" else _writable("folder", folder or "traces")
        return await self._ask(own, "start_profile", [profiler, where, settings], timeout)

    async def stop_profile(self, stage: str, *, timeout: float = 600) -> list[Path | None]:
        """The trace of each rank of each replica; None after CUDA's profiler, or for one that
        started since."""
        each = await self._ask(self._stage(stage), "stop_profile", [], timeout, answer_from=None)
        answers = [answer for ranks in each for answer in ranks]
        if not any(ran for ran, _ in answers):
            raise InvalidRequest(f"stage {stage!r}: no profile is running", stage=stage)
        return [path for _, path in answers]

    async def start_timeline(self) -> None:
        """Records the requests that are made from now on."""
        self._check_running()
        if self._timeline is not None:
            raise InvalidRequest("a timeline is being recorded already")
        self._set_timeline(Timeline(list(self._stages)))

    async def stop_timeline(self, path: PathLike) -> Path:
        """Writes it as a Chrome trace, which ui.perfetto.dev opens. If that fails, it goes on."""
        if (timeline := self._timeline) is None:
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
        self._set_timeline(None)
        return file

    def _set_timeline(self, timeline: Timeline | None) -> None:
        self._timeline = timeline
        for stage in self._stages.values():
            stage.timeline = timeline


def _writable(option: str, folder: Any) -> Path:
    try:
        path = Path(folder).expanduser().absolute()
        path.mkdir(parents=True, exist_ok=True)
    except (OSError, TypeError, ValueError) as error:
        raise InvalidRequest(f"{option}: {error}") from None
    if not os.access(path, os.W_OK):
        raise InvalidRequest(f"{option}: {path} cannot be written to")
    return path
