"""Gives memory that a process no longer uses back to the system."""

import ctypes
import gc

_malloc_trim = getattr(ctypes.CDLL(None), "malloc_trim", None)  # Only glibc has it.


def trim_heap() -> None:
    """Return glibc's free blocks, which it otherwise keeps while any later block is in use."""
    if _malloc_trim:
        _malloc_trim(0)


def free_unused_memory() -> None:
    """Free what only reference cycles hold, and return it with the other free blocks."""
    gc.collect()
    trim_heap()
