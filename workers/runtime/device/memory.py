"""This process's peak resident memory, and what to do when memory runs out."""

import ctypes
import gc
import resource
import sys
import time
from io import FileIO


class PeakMemory:
    """Read at most every 20 ms: a reading costs more than a no-op request."""

    def __init__(self) -> None:
        self._stale_at = 0.0
        self._megabytes = 0.0

    def megabytes(self) -> float:
        if (now := time.monotonic()) >= self._stale_at:
            self._stale_at = now + 0.02
            self._megabytes = _peak_bytes() / 2**20
        return self._megabytes


def _peak_bytes() -> int:
    if sys.platform == "linux":  # there, ru_maxrss starts from the parent's peak
        with FileIO("/proc/self/status") as status:
            _, found, rest = status.readall().partition(b"VmHWM:")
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


def give_back() -> None:
    """Frees what a failed step left in reference cycles and in the device's cache."""
    gc.collect()
    trim_heap()
    if (torch := sys.modules.get("torch")) and torch.accelerator.is_available():
        torch.accelerator.empty_cache()


def trim_heap() -> None:
    """glibc keeps freed blocks, and those of one picture size seldom suit the next."""
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)
