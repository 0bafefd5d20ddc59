"""The channel between machines.

A connection starts with a greeting in each direction, which names the version. After that, each
frame is preceded by its large values, and both are cut into chunks, so that heartbeats pass between
the chunks however large a frame is and however slow the link.

Both ends derive their CURVE keys from one secret. A client must know the server's public key to
connect, and CURVE never sends that key, so the handshake proves that both ends know the secret.
"""

import functools
import hashlib
import socket
import time
import zlib
from collections.abc import Iterator
from contextlib import suppress

import zmq
from msgspec import structs
from zmq.utils import z85

from .. import calls, messages
from ..calls import Call
from ..channel import Channel
from ..codec import Codec, DecodeError
from ..errors import ConfigError
from ..messages import Hello, Message, Stepped
from ..sockets import has_message
from .addresses import Endpoint, endpoint

CHUNK_BYTES = 2**20
# The first byte of a ZMQ message. The greeting's form must never change.
END_OF_FRAME, MORE, END_OF_VALUE, GREETING = b"\0", b"\1", b"\2", b"o"


class VersionMismatch(DecodeError):
    """The peer runs another version of omnistage."""


@functools.cache
def greeting() -> bytes:
    """Return the release, and a digest of the wire types, which change between releases too."""
    from importlib.metadata import version  # Slow to import.

    names = vars(messages) | vars(calls)
    fields = [(name, getattr(kind, "__struct_fields__", ())) for name, kind in names.items()]
    digest = zlib.crc32(repr([each for each in fields if each[1]]).encode())
    return f"omnistage {version('omnistage')} (wire {digest:08x})".encode()


def open_socket(own: zmq.Socket[bytes], address: str, key: str, bind: bool) -> str:
    """Bind or connect, encrypted by `key`. Return the address, with a port of 0 filled in."""
    host, port = endpoint("address", address)
    own.ipv6, own.maxmsgsize = ":" in host, 2 * CHUNK_BYTES
    server, client = (
        z85.encode(hashlib.sha256(f"omnistage {side} {key}".encode()).digest())
        for side in ("server", "client")
    )
    try:
        if not bind:
            own.curve_secretkey, own.curve_publickey = client, zmq.curve_public(client)
            own.curve_serverkey = zmq.curve_public(server)
            own.handshake_ivl = 0  # The caller has a deadline of its own.
            own.connect(address)
            return address
        own.curve_secretkey, own.curve_server = server, True
        if host != "*" and ":" not in host:  # ZMQ would take a host name for an interface's.
            host = socket.gethostbyname(host)
        own.bind(str(Endpoint(host, port)))
    except (zmq.ZMQError, OSError) as error:
        raise ConfigError(f"cannot {'listen at' if bind else 'reach'} {address}: {error}") from None
    return own.get_string(zmq.LAST_ENDPOINT)


def chunks(buffer: bytearray | memoryview, end: bytes) -> Iterator[bytes]:
    """Cut a frame or a value into ZMQ messages, and mark the last of them with `end`."""
    whole = memoryview(buffer)
    for start in range(0, len(whole), CHUNK_BYTES):
        stop = start + CHUNK_BYTES
        yield (MORE if stop < len(whole) else end) + whole[start:stop]


class Peer:
    """The other end of one connection. Puts the chunks that it sends back together."""

    def __init__(self, greeting: zmq.Frame, codec: Codec) -> None:
        self.fd = greeting.get(zmq.SRCFD)
        self.version = greeting.bytes[:200].decode(errors="replace")
        self._codec = codec
        self._buffer = bytearray()

    def add(self, chunk: zmq.Frame) -> list[Message] | None:
        """Take a chunk. Return the frame's messages if it completes a frame."""
        try:
            self._buffer += chunk.buffer[1:]
        except MemoryError as error:
            raise DecodeError(f"unreadable value: {error!r}") from None
        if (marker := chunk.buffer[:1]) == MORE:
            return None
        complete, self._buffer = self._buffer, bytearray()
        if marker == END_OF_FRAME:
            return self._codec.decode(complete)
        self._codec.incoming_buffers.append(complete)
        return None


class TcpChannel(Channel):
    """A channel to one peer, for one connection. Messages in transit are lost when that breaks.

    A stage's Hello carries its machine's clocks. The end that receives it translates the times in
    later messages, so nobody else needs to know that the clocks differ."""

    local = False

    def __init__(
        self, address: str, key: str, *, bind: bool, heartbeat_s: float | None = None
    ) -> None:
        self._key, self._bound = key, bind
        self.peer: Peer | None = None  # Set when its greeting arrives.
        # Whether a hang-up before the greeting, as after a wrong key, counts as a lost link.
        self.fails_on_hang_up = not bind
        self._time_ahead = self._clock_ahead = 0.0  # Its `time` and `perf_counter`, minus ours.
        super().__init__(address, bind=bind, heartbeat_s=heartbeat_s)

    def _open(self, bind: bool) -> None:
        self.address = open_socket(self._socket, self.address, self._key, bind)
        if not bind:
            self._socket.send(greeting())  # ZMQ holds it until the connection is made.

    def is_lost(self) -> bool:
        """Return whether the peer's connection has ended. A stranger's may end at any time."""
        ended = self._disconnections()
        return self.peer.fd in ended if self.peer else self.fails_on_hang_up and bool(ended)

    def send(self, message: Message) -> None:
        """Queue a message, and write its large values now, before the caller can change them."""
        if isinstance(message, Call):
            message = structs.replace(message, deadline=message.deadline + self._time_ahead)
        super().send(message)
        while self.codec.outgoing_buffers:
            self._write(self.codec.outgoing_buffers.pop(0), END_OF_VALUE)

    def _write(self, data: bytearray | memoryview, end: bytes = END_OF_FRAME) -> None:
        with suppress(zmq.Again):  # The peer is gone.
            for chunk in chunks(data, end):
                self._socket.send(chunk, zmq.NOBLOCK, copy=False)

    def receive(self, block: bool = False) -> list[Message] | None:
        while block or has_message(self._socket):
            chunk = self._socket.recv(copy=False)
            if self.peer is None:
                self._on_greeting(chunk)
            elif (messages := self.peer.add(chunk)) is not None:
                return [self._in_our_time(message) for message in messages]
        return None

    def _in_our_time(self, message: Message) -> Message:
        if isinstance(message, Hello):
            self._time_ahead = message.time - time.time()
            self._clock_ahead = message.clock - time.perf_counter()
        elif isinstance(message, Stepped):
            ahead = self._clock_ahead
            return Stepped(message.ids, message.began - ahead, message.ended - ahead)
        return message

    def _on_greeting(self, first: zmq.Frame) -> None:
        self._disconnections()  # Forget earlier connections, whose descriptor this one may reuse.
        self.peer = Peer(first, self.codec)
        if self._bound:
            with suppress(zmq.Again):
                self._socket.send(greeting(), zmq.NOBLOCK)
        if (theirs := self.peer.version) != (ours := greeting().decode()):
            raise VersionMismatch(
                f"it runs {theirs!r}, and this process {ours!r}; they must be the same"
            )
        if self.monitor is not None and self.peer.fd not in self._connections:
            raise DecodeError("ended connection")
