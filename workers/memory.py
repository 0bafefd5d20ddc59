"""This process's peak resident memory."""

import resource
import sys
import time
from pathlib import Path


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
        _, found, rest = Path("/proc/self/status").read_bytes().partition(b"VmHWM:")
        if found:
            return int(rest.split()[0]) * 1024
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return peak if sys.platform == "darwin" else peak * 1024
