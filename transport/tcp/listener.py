"""The listening end of TCP channels, driven by an asyncio loop. It tells its peers apart."""

import asyncio
import logging
from collections import defaultdict
from collections.abc import Callable

import zmq
from msgspec import Raw

from ..channel import close_socket, has_message, monitor, new_socket
from ..codec import Codec, DecodeError
from ..messages import Died, Fault, Message
from .channel import GREETING, Connections, Peer, greeting, open_socket, pieces, pieces_aside

log = logging.getLogger("omnistage")
_PIECES_PER_TURN = 64


class Listener:
    """A peer is known by its connection's id. `on_greeted` is for those of our version."""

    def __init__(
        self,
        address: str,
        key: str | None,
        heartbeat_s: float,
        on_greeted: Callable[[bytes], None],
        on_message: Callable[[bytes, Message], None],
        on_lost: Callable[[bytes], None],
    ) -> None:
        self._on_greeted, self._on_message, self._on_lost = on_greeted, on_message, on_lost
        self.codec = Codec(local=False, sets_aside=True)
        self._peers: dict[bytes, Peer] = {}
        self._outboxes: defaultdict[bytes, list[Raw]] = defaultdict(list)
        self._socket = new_socket(zmq.ROUTER, heartbeat_s)
        self._socket.set(zmq.LINGER, 500)  # for the last words of a stage that is ending
        self._breaks = monitor(self._socket)
        self._connections = Connections(self._breaks)
        try:
            self.address = open_socket(self._socket, address, key, bind=True)
        except BaseException:
            close_socket(self._socket, self._breaks)
            raise
        self._loop = asyncio.get_running_loop()
        for each in (self._socket, self._breaks):
            self._loop.add_reader(each.fileno(), self._receive)
        self._loop.call_soon(self._receive)

    def send(self, id: bytes, message: Message) -> None:
        encoded = self.codec.encode(message)
        for piece in pieces_aside(self.codec):
            self._socket.send_multipart([id, piece], zmq.NOBLOCK, copy=False)
        if not self._outboxes:
            self._loop.call_soon(self._receive)
        self._outboxes[id].append(encoded)

    def _flush(self) -> None:
        while self._outboxes:
            id, outbox = self._outboxes.popitem()
            for piece in pieces(self.codec.frame(outbox)):
                self._socket.send_multipart([id, piece], zmq.NOBLOCK)  # dropped if it has gone

    def _receive(self) -> None:
        if self._socket.closed:
            return
        self._flush()  # first: a send can swallow the edge that the loop waits for
        self._check_links()
        for _ in range(_PIECES_PER_TURN):
            if not has_message(self._socket):
                return
            sender, *parts = self._socket.recv_multipart(zmq.NOBLOCK, copy=False)
            self._take(sender.bytes, parts[0])
        self._loop.call_soon(self._receive)

    def _check_links(self) -> None:
        if ended := self._connections.ended():
            for id in [id for id, peer in self._peers.items() if peer.fd in ended]:
                self._drop(id)

    def _drop(self, id: bytes) -> None:
        del self._peers[id]
        self._on_lost(id)

    def _take(self, id: bytes, piece: zmq.Frame) -> None:
        if (peer := self._peers.get(id)) is None:
            if piece.buffer[:1] == GREETING:  # anything else is left over from a broken link
                self._greet(id, Peer(piece))
            return
        try:
            messages = peer.take(piece, self.codec)
        except DecodeError as error:
            log.warning("dropped a peer after an %s", error)
            self.send(id, Died(Fault("StageDied", f"it was sent an {error}")))
            self._drop(id)
        else:
            for message in messages or ():
                self._on_message(id, message)

    def _greet(self, id: bytes, peer: Peer) -> None:
        self._socket.send_multipart([id, greeting()], zmq.NOBLOCK)
        self._check_links()
        if peer.version != greeting():
            log.warning("refused a peer that runs %r", peer.version.decode(errors="replace"))
        elif peer.fd in self._connections.open:
            self._peers[id] = peer
            self._on_greeted(id)

    def close(self) -> None:
        self._flush()
        for each in (self._socket, self._breaks):
            self._loop.remove_reader(each.fileno())
        close_socket(self._socket, self._breaks)
