"""The lower bound: two hops in blocking pyzmq, with no framing, supervision or event loop."""

import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager

import zmq

_ECHO = """
import sys, zmq
socket = zmq.Context().socket(zmq.DEALER)
socket.connect(sys.argv[1])
while True:
    socket.send(socket.recv(copy={copy}), copy={copy})
"""


@contextmanager
def echoing(copy: bool = True) -> Iterator[zmq.Socket[bytes]]:
    """Yield a socket to a process that echoes each message. `copy` is faster for small ones."""
    with zmq.Context() as context, context.socket(zmq.DEALER) as socket:
        socket.set(zmq.LINGER, 0)
        socket.bind("ipc://*")
        address = socket.get_string(zmq.LAST_ENDPOINT)
        with subprocess.Popen([sys.executable, "-c", _ECHO.format(copy=copy), address]) as peer:
            try:
                yield socket
            finally:
                peer.kill()


@contextmanager
def two_hops() -> Iterator[Callable[[int, int], tuple[bool, float]]]:
    with ExitStack() as stack:
        first, second = (stack.enter_context(echoing()) for _ in range(2))

        def exchange(count: int, at_once: int) -> tuple[bool, float]:
            """Keep half of the messages at each hop. Answers come in order, so none is polled."""
            ahead, behind, right = (at_once - 1) // 2, at_once - 1, 0
            began = time.perf_counter()
            for number in range(count + behind):
                if number < count:
                    first.send(b"%d" % number)
                if ahead <= number < count + ahead:
                    second.send(first.recv())
                if behind <= number:
                    right += int(second.recv()) == number - behind
            return right == count, (time.perf_counter() - began) / count

        yield exchange
