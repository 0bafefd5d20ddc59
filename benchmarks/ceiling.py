"""Measures one orchestrator's limit with no-op stages, against an echo in bare pyzmq."""

import asyncio
import json
import os
import re
import secrets
import subprocess
import sys
import tempfile
import time
from collections.abc import Awaitable, Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np
import uvloop

from omnistage import Orchestrator, Result, TextDelta

from .peers.bare import echoing
from .race import race

REQUESTS, IN_FLIGHT, STREAMS, DELTAS, ARRAYS = 20_000, 256, 64, 1000, 16
_ARRAY = np.arange(2**21, dtype=np.int64)  # 16 MiB
Work = Callable[[Orchestrator], Awaitable[int]]


def echo(value: Any) -> Any:
    return value


def chatter(deltas: int) -> Iterator[TextDelta]:
    for _ in range(deltas):
        yield TextDelta("word")


async def _requests(omni: Orchestrator) -> int:
    """Send no-op requests, and return how many came back right."""
    requests = ({"value": number} for number in range(REQUESTS))
    async with omni.generate_many(requests, concurrency=IN_FLIGHT) as outcomes:
        return sum([isinstance(r, Result) and r["f"].value == i async for i, r in outcomes])


async def _deltas(omni: Orchestrator) -> int:
    """Read many streams at once, and return the number of text deltas."""

    async def read() -> int:
        async with omni.stream({"deltas": DELTAS}) as events:
            return sum([isinstance(event, TextDelta) async for event in events])

    return sum(await asyncio.gather(*(read() for _ in range(STREAMS))))


async def _arrays(omni: Orchestrator) -> int:
    """Send large arrays to the stage and back, and return how many came back right."""
    async with omni.generate_many([{"value": _ARRAY}] * ARRAYS, concurrency=4) as outcomes:
        return sum(
            [isinstance(r, Result) and r["f"].value[-1] == _ARRAY[-1] async for _, r in outcomes]
        )


@contextmanager
def _bare() -> Iterator[Callable[[Any, int, int], int]]:
    """Yield a function that echoes a payload through pyzmq, and counts the answers."""
    with echoing(copy=False) as socket:

        def exchange(payload: Any, count: int, in_flight: int) -> int:
            size, back = memoryview(payload).nbytes, 0
            for sent in range(count + in_flight):
                if sent >= in_flight:
                    back += len(socket.recv(copy=size < 2**16)) == size
                if sent < count:
                    socket.send(payload, copy=size < 2**16)
            return back

        yield exchange


@contextmanager
def _hosted(stage: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """Run the stage under `omnistage stage`, and yield the options that attach to it."""
    with tempfile.TemporaryDirectory() as folder:
        (config := Path(folder, "p.yaml")).write_text(json.dumps({"stages": {"f": stage}}))
        (key := Path(folder, "key")).write_text(secrets.token_hex(32))
        flags = ["--listen", "tcp://127.0.0.1:0", "--key-file", str(key)]
        command = [sys.executable, "-m", "omnistage", "stage", str(config), "f", *flags]
        with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as host:
            try:
                assert host.stderr is not None
                (address,) = re.findall(r"tcp://\S+", host.stderr.readline())
                yield stage | {"address": address, "key_file": str(key)}
            finally:
                host.terminate()


def _measure(
    title: str, call: str, work: Work, count: int, peer: Callable[[], int], repeats: int
) -> None:
    """Time `work` on a local and on an attached stage, and print the orchestrator's CPU time."""
    stage = {"type": "function", "call": f"{__name__}:{call}", "max_batch_size": IN_FLIGHT}
    stage["env"] = {"PYTHONPATH": os.pathsep.join(sys.path)}
    cpu_s: dict[str, list[float]] = {}
    with closing(uvloop.new_event_loop()) as loop, ExitStack() as stack:

        def contender(name: str, stages: dict[str, Any]) -> Callable[[int], int]:
            omni = Orchestrator({"stages": stages, "outputs": ["f"]})
            loop.run_until_complete(omni.start())
            stack.callback(lambda: loop.run_until_complete(omni.close()))

            def run(_: int) -> int:
                began = time.process_time()  # with ZMQ's thread, which encrypts
                done = loop.run_until_complete(work(omni))
                cpu_s.setdefault(name, []).append(time.process_time() - began)
                return done

            return run

        graphs = {
            "a local stage": {"f": stage},
            "attached, encrypted": {"f": stack.enter_context(_hosted(stage))},
        }
        if work is _requests:
            after = [stage | {"inputs": {"value": f"{name}.value"}} for name in "de"]
            graphs["three local stages in a row"] = {"d": stage, "e": after[0], "f": after[1]}
        contenders = {name: contender(name, stages) for name, stages in graphs.items()}
        race(
            title,
            {"bare pyzmq": lambda _: peer()} | contenders,
            lambda a, b: a == b == count,
            repeats,
        )
    for name, each in cpu_s.items():
        print(f"| | {name}: the orchestrator's CPU for each | {median(each[1:]) / count:.3g} | | |")


def run(repeats: int, device: str) -> None:
    with _bare() as exchange:
        for title, call, work, count, payload, in_flight in (
            ("requests that do nothing", "echo", _requests, REQUESTS, bytes(32), IN_FLIGHT),
            ("text deltas", "chatter", _deltas, STREAMS * DELTAS, bytes(32), IN_FLIGHT),
            ("arrays of 16 MiB, there and back", "echo", _arrays, ARRAYS, _ARRAY, 4),
        ):
            peer = partial(exchange, payload, count, in_flight)
            _measure(f"{count:,} {title}", call, work, count, peer, repeats)
