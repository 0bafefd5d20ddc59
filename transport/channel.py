"""A two-way ZMQ channel. Messages sent together travel in one frame."""

import asyncio
import itertools
import select
import struct
from collections.abc import Callable

import zmq
from msgspec import Raw

from .codec import Codec, DecodeError
from .messages import Message, Release

# Plain ints: arithmetic on pyzmq's enums costs more than the calls that they are for.
_POLLIN, _NOBLOCK = int(zmq.POLLIN), int(zmq.NOBLOCK)
_MESSAGES_PER_TURN = 1024
_monitors = itertools.count()
Socket = zmq.Socket[bytes]


def readable(*fds: int) -> list[int]:
    """Blocks until there is one. Not `select`: an inline stage's descriptors may pass 1,024."""
    poll = select.poll()
    for fd in fds:
        poll.register(fd, select.POLLIN)
    return [fd for fd, _ in poll.poll()]


def new_socket(kind: int, heartbeat_s: float | None) -> Socket:
    socket: Socket = zmq.Context.instance().socket(kind)
    socket.set(zmq.LINGER, 0)
    for limit in (zmq.SNDHWM, zmq.RCVHWM):  # never drop a message; senders bound their work
        socket.set(limit, 0)
    if heartbeat_s is not None:
        socket.set(zmq.HEARTBEAT_IVL, int(250 * heartbeat_s))
        socket.set(zmq.HEARTBEAT_TIMEOUT, int(1000 * heartbeat_s))
    return socket


def has_message(socket: Socket) -> object:
    """Cheaper than `poll(0)`, which builds a poller, and than `get(EVENTS)`, which makes enums."""
    return zmq.zmq_poll([(socket, _POLLIN)], 0)


def monitor(socket: Socket) -> Socket:
    """Gets a message when a connection is made or lost."""
    wanted = zmq.EVENT_CONNECTED | zmq.EVENT_ACCEPTED | zmq.EVENT_DISCONNECTED
    return socket.get_monitor_socket(wanted, f"inproc://omnistage-monitor-{next(_monitors)}")


def events(breaks: Socket | None) -> list[tuple[int, int]]:
    """Those that wait on a monitor, each with its connection's descriptor."""
    found = []
    while breaks is not None and has_message(breaks):
        found.append(struct.unpack("=HI", breaks.recv_multipart()[0]))
    return found


def close_socket(socket: Socket, breaks: Socket | None) -> None:
    if breaks is not None:
        socket.disable_monitor()  # first: an event with no reader would block ZMQ
        breaks.close(linger=0)
    socket.close()


class Channel:
    """Blocks only if asked to. Once `receive` has returned None, wait for `fd` to be readable.

    `fd` is edge-triggered and a send can swallow the edge: after `flush`, receive before waiting.

    With `heartbeat_s`, a peer that is silent for so long is cut off. ZMQ's own threads send and
    answer the pings, so they wait neither for a step nor for the GIL.
    """

    local = True  # the peer is a process of this machine

    def __init__(self, address: str, *, bind: bool, heartbeat_s: float | None = None) -> None:
        self.codec = Codec(local=self.local, sets_aside=not self.local)
        self._owed = self.codec.borrower.finished  # segments that the next flush gives back
        self._outbox: list[Raw] = []
        self._socket = new_socket(zmq.DEALER, heartbeat_s)
        self.breaks = None if heartbeat_s is None else monitor(self._socket)
        try:
            self._open(address, bind)
        except BaseException:
            self.close()
            raise
        self.fd: int = self._socket.fileno()

    def _open(self, address: str, bind: bool) -> None:
        (self._socket.bind if bind else self._socket.connect)(address)

    def is_lost(self) -> bool:
        """Reads what `breaks` has to say."""
        return any(event == zmq.EVENT_DISCONNECTED for event, _ in events(self.breaks))

    def send(self, message: Message) -> None:
        """Encodes at once, so that an EncodeError reaches the sender of this message alone."""
        self._outbox.append(self.codec.encode(message))

    @property
    def owes_segments(self) -> bool:
        return bool(self._owed)

    def flush(self) -> None:
        if self._owed:
            segments = [self._owed.popleft() for _ in range(len(self._owed))]
            self._outbox.insert(0, self.codec.encode(Release(segments)))
        if self._outbox:
            frame, self._outbox = self.codec.frame(self._outbox), []
            try:  # noqa: SIM105
                self._write(frame)
            except zmq.Again:
                pass  # the peer is gone; whoever watches its process reports that

    def _write(self, frame: bytearray) -> None:
        self._socket.send(frame, _NOBLOCK)

    def receive(self, block: bool = False) -> list[Message] | None:
        """The messages of the next frame, or None if no frame waits. With `block`, it waits."""
        if not (block or has_message(self._socket)):
            return None
        messages = self.codec.decode(self._socket.recv())
        if messages and isinstance(messages[0], Release):
            self.codec.pool.take_back(messages[0].segments)
            del messages[0]
        return messages

    def close(self) -> None:
        close_socket(self._socket, self.breaks)
        self.codec.pool.close()
        self.codec.borrower.close()


class LoopChannel:
    """A channel driven by an asyncio loop, with callbacks and one outgoing frame per loop turn."""

    def __init__(
        self,
        channel: Channel,
        on_message: Callable[[Message], None],
        on_broken: Callable[[DecodeError], None],
        on_lost: Callable[[], None],
    ) -> None:
        self._channel = channel
        self._on_message = on_message
        self._on_broken = on_broken
        self._loop = asyncio.get_running_loop()
        self._flush_due = self._behind = False
        self._closed = False
        self._loop.add_reader(channel.fd, self._receive)
        self._loop.call_soon(self._receive)
        if channel.breaks is not None:
            self._loop.add_reader(channel.breaks.fileno(), self._check_link, on_lost)
            self._loop.call_soon(self._check_link, on_lost)

    def _check_link(self, on_lost: Callable[[], None]) -> None:
        if not self._closed and self._channel.is_lost():
            on_lost()

    def send(self, message: Message) -> None:
        if self._closed:
            return
        self._channel.send(message)
        if not self._flush_due:
            self._flush_soon()

    def flush(self) -> None:
        """Right after `send`, whose own flush will look for what has arrived."""
        if not self._closed:
            self._channel.flush()

    def _flush_soon(self) -> None:
        self._flush_due = True
        self._loop.call_soon(self._flush)

    def _flush(self) -> None:
        self._flush_due = False
        if not self._closed:
            self._channel.flush()
            self._receive()

    def _receive(self) -> None:
        if not self._behind:  # or each wake-up would add a share of every later turn
            self.drain()

    def _catch_up(self) -> None:
        self._behind = False
        self.drain()

    def drain(self, most: int = _MESSAGES_PER_TURN) -> None:
        while most > 0:
            try:
                messages = None if self._closed else self._channel.receive()
            except DecodeError as error:
                self._on_broken(error)
                return
            if messages is None:
                if self._channel.owes_segments and not self._flush_due:
                    self._flush_soon()
                return
            most -= len(messages) + 1
            for message in messages:
                try:
                    if not self._closed:
                        self._on_message(message)
                except Exception as error:  # the rest of the frame belongs to other requests
                    problem = f"handling a stage's {type(message).__name__} message failed"
                    self._loop.call_exception_handler({"message": problem, "exception": error})
        self._behind = True
        self._loop.call_soon(self._catch_up)  # a chatty stage must not hold the loop

    def close(self) -> None:
        if not self._closed:
            self._closed = True
            self._loop.remove_reader(self._channel.fd)
            if self._channel.breaks is not None:
                self._loop.remove_reader(self._channel.breaks.fileno())
            self._channel.flush()
            self._channel.close()
