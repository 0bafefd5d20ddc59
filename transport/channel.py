"""The two-way channel between an orchestrator and one stage process.

`send` encodes a message, and `flush` writes everything that was sent as one ZMQ frame, so that a
burst of requests reaches the stage together and shares a batch. A worker uses a `Channel` directly.
The orchestrator wraps its end in a `LoopChannel`.
"""

import asyncio
from collections.abc import Callable

import zmq
from msgspec import Raw

from .codec import Codec, DecodeError
from .messages import Message
from .sockets import MonitoredSocket, has_message

_NOBLOCK = int(zmq.NOBLOCK)  # A plain int is cheaper to pass than pyzmq's enum.
_MESSAGES_PER_TURN = 1024  # Then the event loop does other work, so that no stage can hog it.


class Channel(MonitoredSocket):
    """One end of a channel to a process or thread of this machine."""

    local = True  # The peer runs on this machine, so large values go through shared memory.

    def __init__(self, address: str, *, bind: bool, heartbeat_s: float | None = None) -> None:
        self.codec = Codec(local=self.local, out_of_band=not self.local)
        self.releases = self.codec.borrower.finished  # Segments that the next flush gives back.
        self._outbox: list[Raw] = []
        super().__init__(address, bind=bind, heartbeat_s=heartbeat_s)

    def send(self, message: Message) -> None:
        """Queue a message. It is encoded now, so an EncodeError reaches only its own sender."""
        self._outbox.append(self.codec.encode(message))

    def flush(self) -> None:
        """Write the queued messages as one frame, without blocking."""
        if self._outbox or self.releases:
            frame, self._outbox = self.codec.frame(self._outbox), []
            self._write(frame)

    def send_now(self, message: Message) -> None:
        """Queue a message and flush."""
        self.send(message)
        self.flush()

    def _write(self, data: bytearray) -> None:
        try:  # noqa: SIM105
            self._socket.send(data, _NOBLOCK)
        except zmq.Again:
            pass  # The peer is gone, which the watch on its process reports.

    def receive(self, block: bool = False) -> list[Message] | None:
        """Return the next frame's messages. Without `block`, return None if no frame waits."""
        if block or has_message(self._socket):
            return self.codec.decode(self._socket.recv())
        return None

    def needs_draining(self) -> bool:
        """Return whether a frame may be waiting although `fd` is not readable."""
        return True

    def has_heard(self) -> bool:
        """Return whether the peer's first frame has arrived. Ask only before receiving it."""
        return bool(has_message(self._socket))

    def is_lost(self) -> bool:
        """Return whether the connection has ended. Call this when `monitor` is readable."""
        return bool(self._disconnections())

    def close(self) -> None:
        super().close()
        self.codec.pool.close()
        self.codec.borrower.close()


class LoopChannel:
    """Drives a `Channel` from the running event loop, and flushes it once per turn of the loop.

    `on_broken` is called for a frame that cannot be decoded, and `on_lost` when the connection
    ends. After `close`, no callback is called and sending does nothing."""

    def __init__(
        self,
        channel: Channel,
        on_message: Callable[[Message], None],
        on_broken: Callable[[DecodeError], None],
        on_lost: Callable[[], None],
    ) -> None:
        self._channel = channel
        self._on_message, self._on_broken, self._on_lost = on_message, on_broken, on_lost
        self._loop = asyncio.get_running_loop()
        self._scheduled = self._closed = False
        # A channel without a heartbeat has no monitor, and so only the first descriptor.
        for fd, callback in zip(channel.fds, (self._on_readable, self._on_monitor), strict=False):
            self._loop.add_reader(fd, callback)
            self._loop.call_soon(callback)  # The descriptor's edge may have passed already.

    def send(self, message: Message) -> None:
        """Queue a message, which leaves with all others of this turn of the loop."""
        if not self._closed:
            self._channel.send(message)
            if not self._scheduled:  # Tested here too, to save a call for each message.
                self._schedule()

    def flush(self) -> None:
        """Write the queued messages now.

        Call this only after `send`: writing can swallow the edge of an incoming frame, and the
        callback that `send` scheduled is what looks for that frame."""
        if not self._closed:
            self._channel.flush()

    def _schedule(self) -> None:
        if not (self._scheduled or self._closed):
            self._scheduled = True
            self._loop.call_soon(self._flush_and_drain)

    def _flush_and_drain(self) -> None:
        self._scheduled = False
        self.flush()
        if self._channel.needs_draining():
            self.drain()

    def _on_readable(self) -> None:
        if not self._scheduled:  # Otherwise this stage would get two shares of one turn.
            self.drain()

    def drain(self, limit: int = _MESSAGES_PER_TURN) -> None:
        """Deliver about `limit` of the waiting messages, and leave the rest for the next turn."""
        while limit > 0:
            try:
                messages = None if self._closed else self._channel.receive()
            except DecodeError as error:
                self._on_broken(error)
                return
            for message in messages or ():
                try:
                    if not self._closed:
                        self._on_message(message)
                except Exception as error:  # The rest of the frame belongs to other requests.
                    problem = f"handling a stage's {type(message).__name__} message failed"
                    self._loop.call_exception_handler({"message": problem, "exception": error})
            if messages is None or not self._channel.needs_draining():
                if self._channel.releases:
                    self._schedule()
                return
            limit -= len(messages) + 1
        self._schedule()

    def _on_monitor(self) -> None:
        if not self._closed and self._channel.is_lost():
            self._on_lost()

    def close(self) -> None:
        if not self._closed:
            self._closed = True
            for fd in self._channel.fds:
                self._loop.remove_reader(fd)
            self._channel.flush()
            self._channel.close()


def readable(*fds: int) -> list[int]:
    """Block until at least one of the descriptors is readable, and return those that are."""
    # Not `select.select`, because an inline stage's descriptors may be above 1,024.
    return [fd for fd, _ in zmq.zmq_poll([(fd, zmq.POLLIN) for fd in fds])]
