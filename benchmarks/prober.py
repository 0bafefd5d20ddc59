"""Times a server's /health from a process of its own, so that no client's work delays it."""

import select
import subprocess
import sys
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from http.client import HTTPConnection

PERIOD_S = 0.05
TIMEOUT_S = 30


@contextmanager
def probing(port: int) -> Iterator[list[float]]:
    """Yield a list, which holds each probe's seconds once the block has ended."""
    command, pipe = [sys.executable, __file__, str(port)], subprocess.PIPE
    seconds: list[float] = []
    with subprocess.Popen(command, stdin=pipe, stdout=pipe, bufsize=0) as prober:
        assert prober.stdout
        prober.stdout.readline()
        yield seconds
        seconds += map(float, prober.communicate()[0].split())
    if prober.returncode:
        raise SystemExit("/health failed")


def _probe(port: int) -> float:
    """Time one request on a new connection, as a load balancer would make it."""
    began, connection = time.perf_counter(), HTTPConnection("127.0.0.1", port, timeout=TIMEOUT_S)
    connection.request("GET", "/health", headers={"Connection": "close"})
    response = connection.getresponse()
    body = response.read()
    connection.close()
    if response.status != 200:
        raise SystemExit(f"/health answered with {response.status}: {body!r}")
    return time.perf_counter() - began


if __name__ == "__main__":
    _probe(port := int(sys.argv[1]))
    print("ready", flush=True)
    # No probe waits for the one before it, or a stall of seconds would count as one slow probe.
    with ThreadPoolExecutor(round(TIMEOUT_S / PERIOD_S)) as threads:
        probes = [threads.submit(_probe, port)]
        while not select.select([sys.stdin], [], [], PERIOD_S)[0]:
            probes.append(threads.submit(_probe, port))
    print(*(probe.result() for probe in probes))
