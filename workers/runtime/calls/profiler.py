"""Runs torch's profiler, or CUDA's for Nsight, around a stage's steps."""

import itertools
import os
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from pathlib import Path
from typing import Any

from ....transport.calls import StartProfile, StopProfile
from ....transport.errors import InvalidRequest

Annotator = Callable[[str], AbstractContextManager[Any]]  # Opens a named range in the trace.
_NOT_PROFILING = nullcontext()
_TORCH_PROFILER = threading.Lock()  # A process has one profiler, which inline stages share.


class Profiler:
    """Handles `StartProfile` and `StopProfile`. The names of trace files start with `label`."""

    def __init__(self, label: str) -> None:
        self._label = label
        self._running = ExitStack()
        self._annotate: Annotator | None = None  # None while no profiler runs.

    def annotate_step(self, batch_size: int) -> AbstractContextManager[Any]:
        """Return a context that shows a step in the trace, if a profiler is running."""
        if self._annotate is None:
            return _NOT_PROFILING
        return self._annotate(f"step {next(self._steps)} (batch of {batch_size})")

    def start(self, call: StartProfile) -> None:
        if self._annotate is not None:
            raise InvalidRequest("a profile is running already; call stop_profile first")
        self._steps = itertools.count(1)
        self._annotate = self._running.enter_context(self._profiling(call))

    def stop(self, _: StopProfile | None = None) -> tuple[bool, Path | None]:
        """Return whether a profiler was running, and the trace file if it wrote one."""
        was_running, self._annotate = self._annotate is not None, None
        self._trace: Path | None = None
        self._running.close()
        return was_running, self._trace

    @contextmanager
    def _profiling(self, call: StartProfile) -> Iterator[Annotator]:
        """Run a profiler around the block. torch's leaves the path of its file in `_trace`."""
        import torch

        if call.profiler == "cuda" or call.folder is None:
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
            self._trace = self._new_file(call.folder)
            profile.export_chrome_trace(str(self._trace))
        finally:
            _TORCH_PROFILER.release()

    def _new_file(self, folder: Path) -> Path:
        folder.mkdir(parents=True, exist_ok=True)
        stem = f"{self._label}-{time.strftime('%Y%m%d-%H%M%S')}"
        paths = (folder / f"{stem}-{number}.trace.json" for number in itertools.count())
        return next(path for path in paths if not os.path.lexists(path))
