"""Pooled shared memory for large values.

A segment is an anonymous file (memfd) that the peer opens through /proc, so it has no name to
leak, vanishes with the processes that map it, and is not bound by the size of /dev/shm. Where
there is no memfd, or the pool is used up, values go through the socket.
"""

import mmap
import os
import weakref
from collections import deque
from dataclasses import dataclass
from typing import Annotated

import numpy as np
from msgspec import Meta, Struct
from numpy.typing import NDArray

MIN_BYTES = 256 * 1024
MAX_SEGMENTS = 32
MAX_POOL_BYTES = 2 * 1024**3


class Loan(Struct, frozen=True, array_like=True):
    """Where a value's bytes lie. The segment is the receiver's until it sends Release."""

    pid: int
    fd: int
    inode: int
    size: Annotated[int, Meta(ge=0)]


@dataclass
class _Segment:
    fd: int
    memory: mmap.mmap


class Pool:
    """The sending side: makes segments, lends them, and takes them back."""

    def __init__(self) -> None:
        # A process that is not dumpable has its /proc entries handed to root.
        self._usable = (
            hasattr(os, "memfd_create")
            and os.path.isdir("/proc/self/fd")
            and os.stat("/proc/self/fd").st_uid == os.getuid()
        )
        self._free: list[_Segment] = []
        self._lent: dict[int, _Segment] = {}

    def lend(self, size: int) -> tuple[Loan, NDArray[np.uint8]] | None:
        """A segment for the caller to fill, or None if the bytes should take the socket."""
        if size < MIN_BYTES or not self._usable:
            return None
        self._free.sort(key=lambda segment: len(segment.memory))
        segment = next((s for s in self._free if len(s.memory) >= size), None) or self._grow(size)
        if segment is None:
            return None
        self._free.remove(segment)
        self._lent[segment.fd] = segment
        loan = Loan(os.getpid(), segment.fd, os.fstat(segment.fd).st_ino, size)
        return loan, np.frombuffer(segment.memory, np.uint8, size)

    def _grow(self, size: int) -> _Segment | None:
        """Enlarges the largest free segment, or makes a new one."""
        others = [*self._free[:-1], *self._lent.values()]
        if (
            len(others) >= MAX_SEGMENTS
            or size + sum(len(s.memory) for s in others) > MAX_POOL_BYTES
        ):
            return None
        fd = self._free[-1].fd if self._free else None
        try:
            fd = os.memfd_create("omnistage") if fd is None else fd
            os.posix_fallocate(fd, 0, size)  # a shortage is an error here, not SIGBUS later
            segment = _Segment(fd, mmap.mmap(fd, size))
        except OSError:
            if fd is not None and not self._free:
                os.close(fd)
            return None
        self._free[-1:] = [segment]
        return segment

    def take_back(self, fds: list[int]) -> None:
        self._free += [self._lent.pop(fd) for fd in fds if fd in self._lent]

    def close(self) -> None:
        for segment in (*self._free, *self._lent.values()):
            os.close(segment.fd)
        self._free, self._lent, self._usable = [], {}, False


class Borrower:
    """The receiving side: reads a segment in place, and keeps it while any view of it lives."""

    def __init__(self) -> None:
        self._mapped: dict[int, mmap.mmap] = {}
        self.finished: deque[int] = deque()  # the collector appends here, from any thread

    def view(self, loan: Loan) -> NDArray[np.uint8]:
        memory = self._mapped.get(loan.inode)
        if memory is None or len(memory) < loan.size:
            path = f"/proc/{loan.pid}/fd/{loan.fd}"
            if not os.readlink(path).startswith("/memfd:omnistage "):  # a pipe could block
                raise ValueError("its shared memory is gone")
            with open(path, "r+b", buffering=0) as file:
                if os.fstat(file.fileno()).st_ino != loan.inode:
                    raise ValueError("its shared memory is gone")
                memory = self._mapped[loan.inode] = mmap.mmap(file.fileno(), 0)
        view = np.frombuffer(memory, np.uint8, loan.size)
        weakref.finalize(view, self.finished.append, loan.fd)
        return view

    def close(self) -> None:
        self._mapped.clear()  # values that users hold keep their own mapping alive
