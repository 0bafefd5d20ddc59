"""Runs torch's profiler, or CUDA's for Nsight, around a stage's steps."""

import itertools
import os
import threading
import time
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any

from ....transport.calls import StartProfile, StopProfile
from ....transport.errors import InvalidRequest

_NOT_PROFILING = nullcontext()
_TORCH_PROFILER = threading.Lock()  # A process has one profiler, which inline stages share.


class Profiler:
    """Handles `StartProfile` and `StopProfile`. The names of trace files start with `label`."""

    def __init__(self, label: str) -> None:
        self.controls: dict[str, Callable[..., Any]] = {
            StartProfile.method: self.start,
            StopProfile.method: self.stop,
        }
        self._label = label
        # Opens a named range in the trace. None while no profiler runs.
        self._range: Callable[[str], AbstractContextManager[Any]] | None = None

    def annotate_step(self, batch_size: int) -> AbstractContextManager[Any]:
        """Return a context that shows a step in the trace, if a profiler is running."""
        if self._range is None:
            return _NOT_PROFILING
        return self._range(f"step {next(self._steps)} (batch of {batch_size})")

    def start(self, profiler: str, folder: Path, settings: dict[str, Any]) -> None:
        import torch

        if self._range is not None:
            raise InvalidRequest("a profile is running already; call stop_profile first")
        self._steps, self._folder, self._torch_profiler = itertools.count(1), folder, None
        if profiler == "cuda":
            if not torch.cuda.is_available():
                raise InvalidRequest("profiler: 'cuda' needs a GPU, and this stage sees none")
            torch.cuda.profiler.start()
            self._range = torch.cuda.nvtx.range
            return
        self._torch_profiler = torch.profiler.profile(**settings)  # The CPU and any accelerator.
        if not _TORCH_PROFILER.acquire(blocking=False):
            raise InvalidRequest("another inline stage is using this process's profiler")
        try:
            self._torch_profiler.start()
        except BaseException:
            _TORCH_PROFILER.release()
            raise
        self._range = torch.profiler.record_function

    def stop(self) -> tuple[bool, Path | None]:
        """Return whether a profiler was running, and the trace file if it wrote one."""
        if self._range is None:
            return False, None
        profiler, self._torch_profiler, self._range = self._torch_profiler, None, None
        if profiler is None:
            import torch

            torch.cuda.profiler.stop()
            return True, None
        try:
            profiler.stop()
            path = self._new_file()
            profiler.export_chrome_trace(str(path))
        finally:
            _TORCH_PROFILER.release()
        return True, path

    def _new_file(self) -> Path:
        self._folder.mkdir(parents=True, exist_ok=True)
        stem = f"{self._label}-{time.strftime('%Y%m%d-%H%M%S')}"
        paths = (self._folder / f"{stem}-{number}.trace.json" for number in itertools.count())
        return next(path for path in paths if not os.path.lexists(path))
