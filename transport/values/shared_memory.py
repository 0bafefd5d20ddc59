"""Pooled shared memory for large values.

A segment is an anonymous file (memfd) that the peer opens through /proc. So it has no name to
leak, vanishes with the processes that map it, and is not bound by the size of /dev/shm. The sender
lends a segment from its `Pool`, and the receiver's `Borrower` gives it back when the value is gone.
Where there is no memfd, or the pool is used up, values go through the socket.
"""

import mmap
import os
import resource
import weakref
from collections import deque
from contextlib import suppress
from io import FileIO
from typing import Annotated

import numpy as np
from msgspec import Meta, Struct
from numpy.typing import NDArray

MIN_BYTES = 256 * 1024
# Each segment takes descriptors at both ends, and a pipeline has many channels.
MAX_SEGMENTS = max(32, min(256, resource.getrlimit(resource.RLIMIT_NOFILE)[0] // 64))
MAX_POOL_BYTES = 2 * 1024**3


class Loan(Struct, frozen=True, array_like=True):
    """The segment that holds a value's bytes. It is the receiver's until that sends Release."""

    pid: int
    fd: int
    inode: int
    size: Annotated[int, Meta(ge=0)]
    passed_on: bool = False  # The sender had borrowed it, so others may be reading it too.
    maker: int = 0  # The pid of the first lender, once the segment has been passed on.


class Pool:
    """The sending side, which makes segments, lends them and takes them back."""

    def __init__(self) -> None:
        # A process that is not dumpable has its /proc entries handed to root.
        self.usable = (
            hasattr(os, "memfd_create")
            and os.path.isdir("/proc/self/fd")
            and os.stat("/proc/self/fd").st_uid == os.getuid()
        )
        self._segments: dict[int, mmap.mmap] = {}  # By descriptor.
        # For each descriptor that is on loan, what keeps it open: one entry for each loan.
        self._lent: dict[int, list[object]] = {}

    def lend(self, size: int) -> tuple[Loan, NDArray[np.uint8]] | None:
        """Return a segment for the caller to fill, or None if the bytes should take the socket."""
        if size < MIN_BYTES or not self.usable:
            return None
        free = sorted((len(self._segments[fd]), fd) for fd in self._segments.keys() - self._lent)
        fd = next((fd for length, fd in free if length >= size), None)
        if fd is None and (fd := self._grow(free[-1][1] if free else None, size)) is None:
            return None
        self._lent[fd] = [self._segments[fd]]
        loan = Loan(os.getpid(), fd, os.fstat(fd).st_ino, size)
        return loan, np.frombuffer(self._segments[fd], np.uint8, size)

    def _grow(self, fd: int | None, size: int) -> int | None:
        """Enlarge the segment `fd`, or make a new one. Return None if there is no room."""
        others = [len(memory) for other, memory in self._segments.items() if other != fd]
        if len(others) >= MAX_SEGMENTS or size + sum(others) > MAX_POOL_BYTES:
            return None
        try:
            fd = os.memfd_create("omnistage") if fd is None else fd
            os.posix_fallocate(fd, 0, size)  # A shortage is an error here, not SIGBUS later.
            self._segments[fd] = mmap.mmap(fd, size)
        except OSError:
            if fd is not None and fd not in self._segments:
                os.close(fd)
            return None
        return fd

    def pass_on(self, loan: Loan, holder: object) -> None:
        """Lend a borrowed segment, by keeping its `holder` alive until the segment comes back."""
        self._lent.setdefault(loan.fd, []).append(holder)

    def take_back(self, fds: list[int]) -> None:
        """End one loan of each of these segments."""
        for fd in fds:
            # The entry goes first, because dropping a holder closes `fd` for anyone to reuse.
            if len(holders := self._lent.pop(fd, [])) > 1:
                self._lent[fd] = holders[1:]

    def close(self) -> None:
        for fd in self._segments:
            os.close(fd)
        self._segments, self._lent, self.usable = {}, {}, False


class Borrower:
    """The receiving side, which reads a segment in place and keeps it while any view of it lives.

    `finished` has the lender's descriptors of the segments to give back. The garbage collector
    appends to it, from any thread."""

    def __init__(self) -> None:
        self.finished: deque[int] = deque()
        self._mapped: dict[int, mmap.mmap] = {}  # By inode.
        self._idle: dict[int, tuple[int, mmap.mmap]] = {}  # Private mappings, with their makers.

    def view(self, loan: Loan) -> NDArray[np.uint8]:
        """Return a loan's bytes. Writing to them affects no other reader."""
        view = self._private_view(loan) if loan.passed_on else self._shared_view(loan)
        weakref.finalize(view, self.finished.append, loan.fd)
        return view

    def _shared_view(self, loan: Loan) -> NDArray[np.uint8]:
        if loan.inode not in self._mapped or len(self._mapped[loan.inode]) < loan.size:
            with _open_segment(loan) as file:
                self._mapped[loan.inode] = mmap.mmap(file.fileno(), 0)
        return np.frombuffer(self._mapped[loan.inode], np.uint8, loan.size)

    def _private_view(self, loan: Loan) -> NDArray[np.uint8]:
        """Like `private_view`, but reuse the mapping that showed the segment's previous value.

        Mapping a page costs more than copying it. A private mapping goes on showing the segment's
        current content as long as nothing was written through it."""
        _, memory = self._idle.pop(loan.inode, (0, None))
        if memory is None or len(memory) < loan.size:
            for inode, (maker, _) in list(self._idle.items()):
                if not os.path.exists(f"/proc/{maker}"):
                    del self._idle[inode]
            memory = _private_mapping(loan)
        view = np.frombuffer(memory, np.uint8, loan.size)
        weakref.finalize(view, self._keep_unwritten, loan, memory, view.ctypes.data).atexit = False
        return view

    def _keep_unwritten(self, loan: Loan, memory: mmap.mmap, address: int) -> None:
        """Keep a private mapping for reuse, if the kernel says that no page of it was copied."""
        pages = -(-len(memory) // mmap.PAGESIZE)
        with suppress(OSError), FileIO("/proc/self/pagemap") as file:
            entries = os.pread(file.fileno(), 8 * pages, 8 * (address // mmap.PAGESIZE))
            states = np.frombuffer(entries, np.uint64) >> 61  # Bits: present, swapped, file-backed.
            known = len(states) == pages and states.any()
            copied = ((states & 1) == 0) & (states != 0)
            if known and not copied.any() and len(self._idle) < MAX_SEGMENTS:
                self._idle[loan.inode] = loan.maker, memory

    def hold(self, loan: Loan, holder: object) -> Loan:
        """Keep a segment, without mapping it, for as long as `holder` lives.

        The returned loan names a descriptor of this process, so it can be passed on even after
        the lender has died."""
        file = _open_segment(loan)
        weakref.finalize(holder, file.close)
        weakref.finalize(holder, self.finished.append, loan.fd)
        maker = loan.maker or loan.pid
        return Loan(os.getpid(), file.fileno(), loan.inode, loan.size, passed_on=True, maker=maker)

    def close(self) -> None:
        """Drop the cached mappings. A value that is still in use keeps its own mapping alive."""
        self._mapped.clear()
        self._idle.clear()


def private_view(loan: Loan) -> NDArray[np.uint8]:
    """Return a loan's bytes, mapped copy-on-write."""
    return np.frombuffer(_private_mapping(loan), np.uint8, loan.size)


def _private_mapping(loan: Loan) -> mmap.mmap:
    with _open_segment(loan) as file:
        return mmap.mmap(file.fileno(), loan.size, access=mmap.ACCESS_COPY)


def _open_segment(loan: Loan) -> FileIO:
    path = f"/proc/{loan.pid}/fd/{loan.fd}"
    if os.readlink(path).startswith("/memfd:omnistage "):  # Opening a pipe instead could block.
        file = FileIO(path, "r+")
        if os.fstat(file.fileno()).st_ino == loan.inode:
            return file
        file.close()
    raise ValueError("its shared memory is gone")
