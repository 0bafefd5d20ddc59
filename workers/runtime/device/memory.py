"""Measures this process's memory, recognises running out of it, and frees what can be freed."""

import functools
import resource
import sys
import time
from pathlib import Path

from ....stages.heap import free_unused_memory


def peak_memory_mb() -> float:
    """Return this process's peak resident memory.

    The value is read once in 20 ms, because a reading costs more than a no-op request."""
    return _peak_bytes(time.monotonic() // 0.02) / 2**20


@functools.lru_cache(maxsize=1)
def _peak_bytes(_period: float) -> int:
    if sys.platform == "linux":  # On Linux, ru_maxrss starts from the parent's peak.
        _, found, rest = Path("/proc/self/status").read_bytes().partition(b"VmHWM:")
        if found:
            return int(rest.split()[0]) * 1024
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return peak if sys.platform == "darwin" else peak * 1024


def is_out_of_memory(error: BaseException | None) -> bool:
    if not isinstance(error, RuntimeError):
        return isinstance(error, MemoryError)
    # torch has a class for it on CUDA and XPU, and only these words on a CPU and on MPS.
    words = ("can't allocate memory", "out of memory", "std::bad_alloc")
    return type(error).__name__ == "OutOfMemoryError" or any(w in str(error) for w in words)


def free_cached_memory() -> None:
    """Free what a failed step left in reference cycles and in the device's cache."""
    free_unused_memory()
    if (torch := sys.modules.get("torch")) and torch.accelerator.is_available():
        torch.accelerator.empty_cache()
