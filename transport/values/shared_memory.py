"""Pooled shared memory for large values.

A segment is an anonymous file (memfd) that the peer opens through /proc, so it has no name to
leak, vanishes with the processes that map it, and is not bound by the size of /dev/shm. Where
there is no memfd, or the pool is used up, values go through the socket.
"""

import mmap
import os
import resource
import weakref
from collections import deque
from contextlib import suppress
from dataclasses import dataclass
from io import FileIO
from typing import Annotated

import numpy as np
from msgspec import Meta, Struct
from numpy.typing import NDArray

MIN_BYTES = 256 * 1024
# Each takes descriptors at both ends, and a pipeline has many channels.
MAX_SEGMENTS = max(32, min(256, resource.getrlimit(resource.RLIMIT_NOFILE)[0] // 64))
MAX_POOL_BYTES = 2 * 1024**3


class Loan(Struct, frozen=True, array_like=True):
    """Where a value's bytes lie. The segment is the receiver's until it sends Release."""

    pid: int
    fd: int
    inode: int
    size: Annotated[int, Meta(ge=0)]
    passed_on: bool = False  # by a process that had it on loan, and others may be reading it too
    maker: int = 0  # the pid of its first lender, once it has been passed on


@dataclass
class _Segment:
    fd: int
    memory: mmap.mmap


class Pool:
    """The sending side: makes segments, lends them, and takes them back."""

    def __init__(self) -> None:
        # A process that is not dumpable has its /proc entries handed to root.
        self.usable = (
            hasattr(os, "memfd_create")
            and os.path.isdir("/proc/self/fd")
            and os.stat("/proc/self/fd").st_uid == os.getuid()
        )
        self._free: list[_Segment] = []
        self._lent: dict[int, _Segment] = {}
        self._passed_on: dict[int, list[object]] = {}  # what holds it, once for each loan

    def lend(self, size: int) -> tuple[Loan, NDArray[np.uint8]] | None:
        """A segment for the caller to fill, or None if the bytes should take the socket."""
        if size < MIN_BYTES or not self.usable:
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

    def pass_on(self, loan: Loan, holder: object) -> None:
        """Lends another's segment, by keeping its holder until the segment comes back."""
        self._passed_on.setdefault(loan.fd, []).append(holder)

    def take_back(self, fds: list[int]) -> None:
        for fd in fds:
            if fd in self._lent:
                self._free.append(self._lent.pop(fd))
            elif holders := self._passed_on.get(fd):
                if len(holders) == 1:
                    del self._passed_on[fd]
                holders.pop()

    def close(self) -> None:
        for segment in (*self._free, *self._lent.values()):
            os.close(segment.fd)
        self._free, self._lent, self._passed_on, self.usable = [], {}, {}, False


class Borrower:
    """The receiving side: reads a segment in place, and keeps it while any view of it lives."""

    def __init__(self) -> None:
        self._mapped: dict[int, mmap.mmap] = {}
        self._private: dict[int, tuple[int, mmap.mmap]] = {}  # not in use; each with its maker
        self.finished: deque[int] = deque()  # the collector appends here, from any thread

    def view(self, loan: Loan) -> NDArray[np.uint8]:
        if loan.passed_on:
            view = self._private_view(loan)
        else:
            memory = self._mapped.get(loan.inode)
            if memory is None or len(memory) < loan.size:
                with _file(loan) as file:
                    memory = self._mapped[loan.inode] = mmap.mmap(file.fileno(), 0)
            view = np.frombuffer(memory, np.uint8, loan.size)
        weakref.finalize(view, self.finished.append, loan.fd)
        return view

    def _private_view(self, loan: Loan) -> NDArray[np.uint8]:
        """As `private_view`. Mapping a page costs more than copying it, so a mapping is kept for
        the segment's next value, which it shows as long as nothing was written through it."""
        _, memory = self._private.pop(loan.inode, (0, None))
        if memory is None or len(memory) < loan.size:
            for inode, (maker, _) in list(self._private.items()):
                if not os.path.exists(f"/proc/{maker}"):
                    del self._private[inode]
            memory = _private_mapping(loan)
        view = np.frombuffer(memory, np.uint8, loan.size)
        weakref.finalize(view, _keep, self._private, loan, memory, view.ctypes.data).atexit = False
        return view

    def hold(self, loan: Loan, holder: object) -> Loan:
        """Keeps a segment unmapped while `holder` lives. The loan that is returned is on a
        descriptor of this process, so it can be passed on even after the lender has died."""
        file = _file(loan)
        weakref.finalize(holder, _let_go, file, self.finished, loan.fd)
        return Loan(os.getpid(), file.fileno(), loan.inode, loan.size, True, loan.maker or loan.pid)

    def close(self) -> None:
        self._mapped.clear()  # values that users hold keep their own mapping alive
        self._private.clear()


def private_view(loan: Loan) -> NDArray[np.uint8]:
    """Reads in place, and copies a page only when it is written to."""
    return np.frombuffer(_private_mapping(loan), np.uint8, loan.size)


def _private_mapping(loan: Loan) -> mmap.mmap:
    with _file(loan) as file:
        return mmap.mmap(file.fileno(), loan.size, access=mmap.ACCESS_COPY)


def _keep(
    kept: dict[int, tuple[int, mmap.mmap]], loan: Loan, memory: mmap.mmap, address: int
) -> None:
    """Unless a page has become this process's own copy, or the kernel does not say."""
    pages = -(-len(memory) // mmap.PAGESIZE)
    with suppress(OSError), FileIO("/proc/self/pagemap") as file:
        entries = os.pread(file.fileno(), 8 * pages, 8 * (address // mmap.PAGESIZE))
        states = np.frombuffer(entries, np.uint64) >> 61  # present, swapped, of a file
        copied = ((states & 1) == 0) & (states != 0)
        if len(states) == pages and states.any() and not copied.any() and len(kept) < MAX_SEGMENTS:
            kept[loan.inode] = loan.maker, memory


def _file(loan: Loan) -> FileIO:
    path = f"/proc/{loan.pid}/fd/{loan.fd}"
    if os.readlink(path).startswith("/memfd:omnistage "):  # a pipe could block
        file = FileIO(path, "r+")
        if os.fstat(file.fileno()).st_ino == loan.inode:
            return file
        file.close()
    raise ValueError("its shared memory is gone")


def _let_go(file: FileIO, finished: deque[int], fd: int) -> None:
    file.close()
    finished.append(fd)
