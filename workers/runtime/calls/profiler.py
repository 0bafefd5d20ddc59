"""Runs torch's profiler, or CUDA's for Nsight, around a stage's steps."""

import itertools
import os
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from pathlib import Path
from typing import Any

from ....transport.calls import StartProfile, StopProfile
from ....transport.errors import InvalidRequest

Range = AbstractContextManager[Any]  # Shows the time in its block in the trace.
_TORCH_PROFILER = threading.Lock()  # A process has one profiler, which inline stages share.


class Profiler:
    """Handles `StartProfile` and `StopProfile`. The names of trace files start with `label`."""

    def __init__(self, label: str) -> None:
        self._label = label
        self._running = ExitStack()
        # Returns the range for the next step, given its batch size. None while no profiler runs.
        self.annotate: Callable[[int], Range] | None = None

    def start(self, call: StartProfile) -> None:
        if self.annotate is not None:
            raise InvalidRequest("a profile is running already; call stop_profile first")
        named_range, steps = self._running.enter_context(self._profiling(call)), itertools.count(1)
        self.annotate = lambda size: named_range(f"step {next(steps)} (batch of {size})")

    def stop(self, _: StopProfile | None = None) -> tuple[bool, Path | None]:
        """Return whether a profiler was running, and the trace file if it wrote one."""
        was_running, self.annotate = self.annotate is not None, None
        self._trace: Path | None = None
        self._running.close()
        return was_running, self._trace

    @contextmanager
    def _profiling(self, call: StartProfile) -> Iterator[Callable[[str], Range]]:
        """Run a profiler around the block, and yield its function that opens a named range.

        torch's profiler leaves the path of its file in `_trace`."""
        import torch

        if call.profiler == "cuda":
            if not torch.cuda.is_available():
                raise InvalidRequest("profiler: 'cuda' needs a GPU, and this stage sees none")
            with torch.cuda.profiler.profile():
                yield torch.cuda.nvtx.range
            return
        if not _TORCH_PROFILER.acquire(blocking=False):
            raise InvalidRequest("another inline stage is using this process's profiler")
        try:
            with torch.profiler.profile(**call.settings) as profile:  # The CPU and any accelerator.
                yield torch.profiler.record_function
            assert call.folder is not None
            self._trace = self._new_file(call.folder)
            profile.export_chrome_trace(str(self._trace))
        finally:
            _TORCH_PROFILER.release()

    def _new_file(self, folder: Path) -> Path:
        folder.mkdir(parents=True, exist_ok=True)
        stem = f"{self._label}-{time.strftime('%Y%m%d-%H%M%S')}"
        paths = (folder / f"{stem}-{number}.trace.json" for number in itertools.count())
        return next(path for path in paths if not os.path.lexists(path))
