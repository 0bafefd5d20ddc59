"""The channel between machines: encrypted, in pieces, and after a greeting that names the version.

Both ends derive their CURVE keys from one secret. A client must know the server's public key to
say hello, and CURVE never sends that key, so the handshake proves that both know the secret."""

import functools
import hashlib
import socket
import zlib
from collections.abc import Iterator
from contextlib import suppress

import zmq
from zmq.utils import z85

from .. import messages
from ..channel import Channel, Socket, events, has_message
from ..codec import Codec, DecodeError, SharedValues
from ..errors import ConfigError
from ..messages import Message
from .addresses import Endpoint, endpoint

PIECE_BYTES = 2**20  # heartbeats pass between pieces, however large a frame and slow the link
# A ZMQ message's first byte. The greeting's form must never change.
LAST, MORE, VALUE, OF_VALUE, GREETING = b"\0", b"\1", b"\2", b"\3", b"o"


class Mismatch(DecodeError):
    """The peer runs another version."""


@functools.cache
def greeting() -> bytes:
    """The release, and a digest of the wire types, which change between releases too."""
    from importlib.metadata import version  # slow to import

    fields = [(n, getattr(kind, "__struct_fields__", ())) for n, kind in vars(messages).items()]
    digest = zlib.crc32(repr([each for each in fields if each[1]]).encode())
    return f"omnistage {version('omnistage')} (wire {digest:08x})".encode()


def open_socket(own: Socket, address: str, key: str | None, bind: bool) -> str:
    """Returns the address, with the port that a 0 was given."""
    host, port = endpoint("address", address)
    own.set(zmq.IPV6, ":" in host)
    own.set(zmq.MAXMSGSIZE, 2 * PIECE_BYTES)
    if key is not None:
        server, client = (
            z85.encode(hashlib.sha256(f"omnistage {side} {key}".encode()).digest())
            for side in ("server", "client")
        )
        own.set(zmq.CURVE_SECRETKEY, server if bind else client)
        if bind:
            own.set(zmq.CURVE_SERVER, 1)
        else:
            own.set(zmq.CURVE_PUBLICKEY, zmq.curve_public(client))
            own.set(zmq.CURVE_SERVERKEY, zmq.curve_public(server))
    try:
        if not bind:
            own.set(zmq.HANDSHAKE_IVL, 0)  # whoever connects has a deadline of its own
            own.connect(address)
            return address
        if host != "*" and ":" not in host:  # ZMQ would take a name for an interface's
            host = socket.gethostbyname(host)
        own.bind(str(Endpoint(host, port)))
    except (zmq.ZMQError, OSError) as error:
        raise ConfigError(f"cannot {'listen at' if bind else 'reach'} {address}: {error}") from None
    return own.get_string(zmq.LAST_ENDPOINT)


def pieces(frame: bytearray) -> Iterator[bytes]:
    whole = memoryview(frame)
    for start in range(0, len(frame), PIECE_BYTES):
        end = start + PIECE_BYTES
        yield (MORE if end < len(frame) else LAST) + whole[start:end]


def pieces_aside(codec: Codec) -> Iterator[bytes]:
    """The last message's large values. They go ahead of its frame, copied once on each side."""
    while codec.aside:
        value = codec.aside.pop(0)
        yield VALUE + len(value).to_bytes(8)
        for start in range(0, len(value), PIECE_BYTES):
            yield OF_VALUE + value[start : start + PIECE_BYTES]


class Peer:
    """The other end of one connection, from its greeting on."""

    def __init__(self, first: zmq.Frame) -> None:
        self.fd = first.get(zmq.SRCFD)
        self.version = first.bytes[:200]
        self._shared: SharedValues = {}  # a listener has one codec for all its peers
        self._frame = bytearray()
        self._values: list[bytearray] = []
        self._unfilled = memoryview(bytearray())

    def take(self, piece: zmq.Frame, codec: Codec) -> list[Message] | None:
        """A frame's messages, once its last piece has come."""
        kind, data = piece.buffer[:1], piece.buffer[1:]
        try:
            if kind == VALUE:
                self._values.append(bytearray(int.from_bytes(data)))
                self._unfilled = memoryview(self._values[-1])
            elif kind == OF_VALUE:
                self._unfilled[: len(data)] = data
                self._unfilled = self._unfilled[len(data) :]
            else:
                self._frame += data
        except (ValueError, MemoryError, OverflowError) as error:
            raise DecodeError(f"unreadable value: {error!r}") from None
        if kind != LAST:
            return None
        frame, values = self._frame, self._values
        self._frame, self._values, self._unfilled = bytearray(), [], memoryview(bytearray())
        return codec.decode(frame, values, self._shared)


class Connections:
    """A socket's open connections, by their descriptors. A stranger's may end at any time."""

    def __init__(self, breaks: Socket | None) -> None:
        self._breaks = breaks
        self.open: set[int] = set()

    def ended(self) -> list[int]:
        """Since the last call. A new connection may have one of these descriptors already."""
        ended = []
        for event, fd in events(self._breaks):
            if event == zmq.EVENT_DISCONNECTED:
                self.open.discard(fd)
                ended.append(fd)
            else:
                self.open.add(fd)
        return ended


class TcpChannel(Channel):
    """To one peer, for one connection: what was on its way when that broke is gone."""

    local = False

    def __init__(
        self, address: str, key: str | None, *, bind: bool, heartbeat_s: float | None = None
    ) -> None:
        self._key = key
        self._bound = bind
        self._peer: Peer | None = None
        self._lost = False
        self.minds_rebuffs = not bind  # a hang-up before the greeting counts, as on a wrong key
        super().__init__(address, bind=bind, heartbeat_s=heartbeat_s)
        self._connections = Connections(self.breaks)

    def _open(self, address: str, bind: bool) -> None:
        self.address = open_socket(self._socket, address, self._key, bind)
        if not bind:
            self._socket.send(greeting())  # it waits there for the connection

    @property
    def greeted(self) -> bool:
        return self._peer is not None

    def is_lost(self) -> bool:
        ended = self._connections.ended()
        if self._peer is not None:
            self._lost |= self._peer.fd in ended
        elif self.minds_rebuffs:
            self._lost |= bool(ended)
        return self._lost

    def send(self, message: Message) -> None:
        super().send(message)
        with suppress(zmq.Again):  # the peer is gone
            for piece in pieces_aside(self.codec):
                self._socket.send(piece, zmq.NOBLOCK, copy=False)

    def _write(self, frame: bytearray) -> None:
        for piece in pieces(frame):
            self._socket.send(piece, zmq.NOBLOCK)

    def receive(self, block: bool = False) -> list[Message] | None:
        while block or has_message(self._socket):
            piece = self._socket.recv(copy=False)
            if self._peer is None:
                self._greet(piece)
            elif (messages := self._peer.take(piece, self.codec)) is not None:
                return messages
        return None

    def _greet(self, first: zmq.Frame) -> None:
        self._connections.ended()  # earlier ones, whose descriptor this may have
        peer = self._peer = Peer(first)
        if self._bound:
            with suppress(zmq.Again):
                self._socket.send(greeting(), zmq.NOBLOCK)
        if peer.version != greeting():
            theirs, ours = peer.version.decode(errors="replace"), greeting().decode()
            raise Mismatch(f"it runs {theirs!r}, and this process {ours!r}; they must be the same")
        if self.breaks is not None and peer.fd not in self._connections.open:
            raise DecodeError("ended connection")
