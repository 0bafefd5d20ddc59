"""The listening end of TCP channels, which `omnistage stage` accepts orchestrators on."""

import asyncio
import logging
from collections import defaultdict
from collections.abc import Callable

import zmq
from msgspec import Raw

from ..codec import Codec, DecodeError
from ..messages import Died, Fault, Message
from ..sockets import MonitoredSocket, has_message
from .channel import END_OF_FRAME, END_OF_VALUE, GREETING, Peer, chunks, greeting, open_socket

log = logging.getLogger("omnistage")
_CHUNKS_PER_TURN = 64  # Then the event loop does other work.


class Listener(MonitoredSocket):
    """Talks to any number of `TcpChannel`s from the running event loop.

    Each callback gets the id of a peer's connection, which `send` takes too. `on_greeted` is
    called only for peers that run our version."""

    socket_type = zmq.ROUTER

    def __init__(
        self,
        address: str,
        key: str,
        heartbeat_s: float,
        *,
        on_greeted: Callable[[bytes], None],
        on_message: Callable[[bytes, Message], None],
        on_lost: Callable[[bytes], None],
    ) -> None:
        self._key = key
        self._on_greeted, self._on_message, self._on_lost = on_greeted, on_message, on_lost
        self.codec = Codec(local=False, out_of_band=True)  # Each peer has its own for decoding.
        self._peers: dict[bytes, Peer] = {}
        self._outboxes: defaultdict[bytes, list[Raw]] = defaultdict(list)
        super().__init__(address, bind=True, heartbeat_s=heartbeat_s)
        self._loop = asyncio.get_running_loop()
        for fd in self.fds:
            self._loop.add_reader(fd, self._poll)
        self._loop.call_soon(self._poll)

    def _open(self, bind: bool) -> None:
        self._socket.linger = 500  # Milliseconds, for the last messages of a stage that is ending.
        self.address = open_socket(self._socket, self.address, self._key, bind)

    def send(self, id: bytes, message: Message) -> None:
        """Queue a message until the end of the loop's turn. ZMQ drops it if the peer has gone."""
        encoded = self.codec.encode(message)
        while self.codec.outgoing_buffers:
            self._write(id, self.codec.outgoing_buffers.pop(0), END_OF_VALUE)
        if not self._outboxes:
            self._loop.call_soon(self._poll)
        self._outboxes[id].append(encoded)

    def _flush(self) -> None:
        while self._outboxes:
            id, outbox = self._outboxes.popitem()
            self._write(id, self.codec.frame(outbox), END_OF_FRAME)

    def _write(self, id: bytes, data: bytearray | memoryview, end: bytes) -> None:
        for chunk in chunks(data, end):
            self._socket.send_multipart([id, chunk], zmq.NOBLOCK, copy=False)

    def _poll(self) -> None:
        if self._socket.closed:
            return
        self._flush()  # First, because a send can swallow the edge that the loop waits for.
        self._drop_disconnected()
        for _ in range(_CHUNKS_PER_TURN):
            if not has_message(self._socket):
                return
            sender, chunk, *_ = self._socket.recv_multipart(zmq.NOBLOCK, copy=False)
            if sender.bytes in self._peers:
                self._on_chunk(sender.bytes, chunk)
            elif chunk.buffer[:1] == GREETING:  # Anything else is left over from a broken link.
                self._on_greeting(sender.bytes, chunk)
        self._loop.call_soon(self._poll)

    def _on_greeting(self, id: bytes, first: zmq.Frame) -> None:
        self._socket.send_multipart([id, greeting()], zmq.NOBLOCK)
        self._drop_disconnected()
        codec = Codec(local=False, out_of_band=True)
        codec.keeps_references = self.codec.keeps_references
        peer = Peer(first, codec)
        if peer.version != greeting().decode():
            log.warning("refused a peer that runs %r", peer.version)
        elif peer.fd in self._connections:
            self._peers[id] = peer
            self._on_greeted(id)

    def _on_chunk(self, id: bytes, chunk: zmq.Frame) -> None:
        try:
            messages = self._peers[id].add(chunk)
        except DecodeError as error:
            log.warning("dropped a peer after an %s", error)
            self.send(id, Died(Fault("StageDied", f"it was sent an {error}")))
            self._drop(id)
            return
        for message in messages or ():
            self._on_message(id, message)

    def _drop_disconnected(self) -> None:
        ended = self._disconnections()
        for id in [id for id, peer in self._peers.items() if peer.fd in ended]:
            self._drop(id)

    def _drop(self, id: bytes) -> None:
        del self._peers[id]
        self._on_lost(id)

    def close(self) -> None:
        self._flush()
        for fd in self.fds:
            self._loop.remove_reader(fd)
        super().close()
