"""The ZMQ socket under every channel: its options, its heartbeat and its open connections."""

import struct
from uuid import uuid4

import zmq

# A plain int: arithmetic on pyzmq's enums costs more than the call that they are passed to.
_POLLIN = int(zmq.POLLIN)
_CONNECTION_EVENTS = zmq.EVENT_CONNECTED | zmq.EVENT_ACCEPTED | zmq.EVENT_DISCONNECTED


class MonitoredSocket:
    """A ZMQ socket that never drops a message, and that can tell when a connection ends.

    With `heartbeat_s`, a peer that is silent for that long is disconnected, and `monitor` becomes
    readable whenever a connection is made or lost. ZMQ's own threads send and answer the pings, so
    the heartbeat waits neither for a step nor for the GIL.

    `fd` is edge-triggered, and a send can swallow the edge. After sending, receive until no
    message is left before you wait on `fd`.
    """

    socket_type = zmq.DEALER

    def __init__(self, address: str, *, bind: bool, heartbeat_s: float | None = None) -> None:
        self.address = address
        self._socket: zmq.SyncSocket = zmq.Context.instance().socket(self.socket_type)
        self._socket.set(zmq.LINGER, 0)
        self._socket.set_hwm(0)  # The queues have no limit, because senders bound their own work.
        self._connections: set[int] = set()  # The descriptors of the open connections.
        self.monitor: zmq.Socket[bytes] | None = None
        if heartbeat_s is not None:
            self._socket.set(zmq.HEARTBEAT_IVL, int(250 * heartbeat_s))
            self._socket.set(zmq.HEARTBEAT_TIMEOUT, int(1000 * heartbeat_s))
            self.monitor = self._socket.get_monitor_socket(_CONNECTION_EVENTS, inproc_address())
        self.fd: int = self._socket.fileno()
        self.fds: list[int] = [self.fd, self.monitor.fileno()] if self.monitor else [self.fd]
        try:
            self._open(bind)
        except BaseException:
            MonitoredSocket.close(self)
            raise

    def _open(self, bind: bool) -> None:
        (self._socket.bind if bind else self._socket.connect)(self.address)

    def _disconnections(self) -> list[int]:
        """Read the monitor's events, and return the descriptors of the connections that ended.

        A new connection may have one of these descriptors already."""
        ended = []
        while self.monitor is not None and has_message(self.monitor):
            event, fd = struct.unpack("=HI", self.monitor.recv_multipart()[0])
            if event == zmq.EVENT_DISCONNECTED:
                self._connections.discard(fd)
                ended.append(fd)
            else:
                self._connections.add(fd)
        return ended

    def close(self) -> None:
        if self.monitor is not None:
            self._socket.disable_monitor()  # First, because an event with no reader blocks ZMQ.
            self.monitor.close(linger=0)
        self._socket.close()


def inproc_address() -> str:
    """Return an unused address for a socket that only this process connects to."""
    return f"inproc://omnistage-{uuid4()}"


def has_message(socket: zmq.Socket[bytes]) -> object:
    """Return a true value if a message is waiting.

    This is cheaper than `poll(0)`, which builds a poller, and than `get(EVENTS)`, which builds
    enums."""
    return zmq.zmq_poll([(socket, _POLLIN)], 0)
