"""The channel to a process of this machine, whose small frames bypass ZMQ's threads.

A frame that goes through a ZMQ socket wakes three threads: ZMQ's own in each process, and then the
reader. Those wake-ups take longer than all else that a small request needs. So a small frame goes
through a named pipe, which wakes only the reader. The socket carries the large frames, those that
find the pipe full, and the heartbeat.

Each frame in the pipe says how many went through the socket before it, so all arrive in order.
"""

import fcntl
import os
import select
import struct
import sys
from contextlib import ExitStack

from .channel import Channel
from .messages import Message
from .sockets import has_message

_HEADER = struct.Struct("=HQ")  # The size with this header, and the socket's frames before it.
_HEADER_BYTES = _HEADER.size
# The system writes this much to a pipe whole or not at all, even if the writer is killed.
MAX_PIPED_BYTES = select.PIPE_BUF - _HEADER_BYTES


def process_channel(address: str, *, bind: bool, heartbeat_s: float | None = None) -> Channel:
    """Open one end of a channel at an `ipc://` address. The end that binds must open first."""
    kind = PipedChannel if sys.platform == "linux" else Channel
    return kind(address, bind=bind, heartbeat_s=heartbeat_s)


class PipedChannel(Channel):
    """A channel with a pipe in each direction, whose files lie beside the socket's.

    `fd` is an epoll instance, which is readable when the pipe or the socket is."""

    def __init__(self, address: str, *, bind: bool, heartbeat_s: float | None = None) -> None:
        self._descriptors = ExitStack()
        self._piped = bytearray()  # Whole frames with their headers, as a read empties the pipe.
        self._socket_sent = self._socket_received = 0
        self._must_ask_socket = True  # Its descriptor shows only edges, which any call can swallow.
        super().__init__(address, bind=bind, heartbeat_s=heartbeat_s)
        try:
            path = address.removeprefix("ipc://")
            pipes = [self._open_pipe(f"{path}-{way}", bind) for way in ("up", "down")]
            self._pipe_in, self._pipe_out = pipes if bind else reversed(pipes)
            self._pipe_bytes = fcntl.fcntl(self._pipe_in, fcntl.F_GETPIPE_SZ)
            self._poller = self._descriptors.enter_context(select.epoll())
            for fd in (self._pipe_in, self.fd):
                self._poller.register(fd, select.EPOLLIN)
        except BaseException:
            self.close()
            raise
        self.fd = self.fds[0] = self._poller.fileno()

    def _open_pipe(self, path: str, create: bool) -> int:
        if create:
            os.mkfifo(path, 0o600)
        # Open for both reading and writing, a pipe never ends or breaks when the peer dies.
        fd = os.open(path, os.O_RDWR | os.O_NONBLOCK)
        self._descriptors.callback(os.close, fd)
        return fd

    def _write(self, data: bytearray) -> None:
        # The first frame takes the socket, so that its arrival proves that ZMQ has connected.
        if len(data) <= MAX_PIPED_BYTES and self._socket_sent:
            header = _HEADER.pack(_HEADER_BYTES + len(data), self._socket_sent)
            try:
                os.write(self._pipe_out, header + data)
                return
            except BlockingIOError:
                pass
        self._socket_sent += 1
        self._must_ask_socket = True
        super()._write(data)

    def receive(self, block: bool = False) -> list[Message] | None:
        piped, at_socket = self._piped, False
        while True:
            if piped:
                end, after = _HEADER.unpack_from(piped)
                if after <= self._socket_received:
                    frame = piped[_HEADER_BYTES:end]
                    del piped[:end]
                    return self.codec.decode(frame)
            if at_socket:
                self._socket_received += 1
                return self.codec.decode(self._socket.recv())
            # The socket is asked first, so the pipe then has any frame that was sent earlier.
            if self._must_ask_socket:
                at_socket = self._must_ask_socket = bool(has_message(self._socket))
            ready = self._poller.poll(-1 if block and not at_socket else 0, 2)
            if not (ready or at_socket):
                return None
            for fd, _ in ready:
                if fd == self._pipe_in:
                    piped += os.read(fd, self._pipe_bytes)
                else:
                    self._must_ask_socket = True

    def needs_draining(self) -> bool:
        return self._must_ask_socket or bool(self._piped)

    def close(self) -> None:
        self._pipe_out = -1  # Another file may get its number.
        self._descriptors.close()
        super().close()
