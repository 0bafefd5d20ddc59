"""Runs torch's profiler, or CUDA's for Nsight, around a stage's steps."""

import itertools
import os
import threading
import time
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any

from ....transport.errors import InvalidRequest

_UNMARKED = nullcontext()
_TORCH_PROFILER = threading.Lock()  # a process has one


class Profiler:
    def __init__(self, stage: str, replica: int, rank: int) -> None:
        self.controls: dict[str, Callable[..., Any]] = {
            "start_profile": self.start,
            "stop_profile": self.stop,
        }
        self._label = f"{stage}-replica{replica}-rank{rank}"
        self._range: Any = None  # marks a step, while a profiler runs
        self._torch_profiler: Any = None
        self._folder = Path()
        self._steps = 0

    def mark(self, requests: int) -> AbstractContextManager[Any]:
        if self._range is None:
            return _UNMARKED
        self._steps += 1
        marker: AbstractContextManager[Any] = self._range(
            f"step {self._steps} (batch of {requests})"
        )
        return marker

    def start(self, profiler: str, folder: Path | None, settings: dict[str, Any]) -> None:
        import torch

        if self._range is not None:
            raise InvalidRequest("a profile is running already")
        if profiler == "cuda":
            if not torch.cuda.is_available():
                raise InvalidRequest("profiler: 'cuda' needs a GPU, and this stage sees none")
            torch.cuda.profiler.start()
            self._range = torch.cuda.nvtx.range
        else:
            assert folder is not None
            own = torch.profiler.profile(**settings)  # of the CPU, and any accelerator
            if not _TORCH_PROFILER.acquire(blocking=False):
                raise InvalidRequest("another inline stage is using this process's profiler")
            try:
                own.start()
            except BaseException:
                _TORCH_PROFILER.release()
                raise
            self._torch_profiler, self._folder = own, folder
            self._range = torch.profiler.record_function
        self._steps = 0

    def stop(self) -> tuple[bool, Path | None]:
        """Whether a profiler was running, and its trace's file if it writes one."""
        if self._range is None:
            return False, None
        own, self._torch_profiler, self._range = self._torch_profiler, None, None
        if own is None:
            import torch

            torch.cuda.profiler.stop()
            return True, None
        try:
            own.stop()
            path = self._new_file()
            own.export_chrome_trace(str(path))
        finally:
            _TORCH_PROFILER.release()
        return True, path

    def _new_file(self) -> Path:
        self._folder.mkdir(parents=True, exist_ok=True)
        stem = f"{self._label}-{time.strftime('%Y%m%d-%H%M%S')}"
        paths = (self._folder / f"{stem}-{number}.trace.json" for number in itertools.count())
        return next(path for path in paths if not os.path.lexists(path))
