"""Compares 256 chat streams from `omnistage serve` with the same requests in one process."""

import asyncio
import io
import itertools
import json
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import AsyncIterator, Iterator
from contextlib import contextmanager
from http.client import HTTPException, HTTPResponse
from pathlib import Path
from statistics import median
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
import psutil
import uvloop

from omnistage import Orchestrator, TextDelta

from .prober import probing
from .race import race

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
STREAMS = 256
TOKENS = 16
DELTAS = 1000
LIMIT_S = 300  # for loading, and for a round
ALIKE = 0.95  # batches differ with the order of arrival, and rounding can flip a near tie
IDLE_S = 3
RESPONSIVE_S = 1  # Kubernetes' default for a probe


class Round(NamedTuple):
    """What one round of all the streams produced, and how long it took."""

    texts: list[str]
    seconds: float
    health: list[float] = []
    server_cpu: float = 0  # of its own process, without the stage's


class Talker:
    """A stage that yields text as fast as it can, once all the streams of its round are open.

    The stage is async, because a plain generator takes a step of the scheduler for each delta, and
    would be the bottleneck.
    """

    def __init__(self, streams: int, deltas: int) -> None:
        self._all_open, self._deltas = asyncio.Barrier(streams), deltas

    async def __call__(self, prompt: str) -> AsyncIterator[TextDelta]:
        await self._all_open.wait()
        mark = prompt.split()[0]
        for number in range(self._deltas):
            yield TextDelta(f"{mark}/{number} ")


def run(repeats: int, device: str) -> None:
    writer = {"type": "text", "model": MODEL, "device": device, "dtype": "float32"}
    defaults = {"max_tokens": TOKENS, "ignore_eos": True, "temperature": 0}
    _compare(f"{STREAMS} streams of SmolLM2", writer | {"defaults": defaults}, TOKENS, repeats)
    sizes = {"streams": STREAMS, "deltas": DELTAS}
    talker = {"type": "function", "call": f"{__name__}:Talker", "init_kwargs": sizes}
    _compare(f"{STREAMS} streams of a function", talker, DELTAS, repeats)


def _prompts(round: int) -> list[str]:
    """Return new prompts, so that only the chat template comes from the prefix cache."""
    things = itertools.cycle(("ships", "bees", "towers", "rivers", "clocks", "foxes", "lamps"))
    return [f"{round * STREAMS + n} {next(things)}: what are they?" for n in range(STREAMS)]


def _compare(work: str, stage: dict[str, Any], tokens: int, repeats: int) -> None:
    config = {
        "stages": {"talk": stage | {"max_batch_size": STREAMS}},
        "serve": {"model": "talk", "routes": {"chat": {"stage": "talk"}}},
    }
    is_model, omni = stage["type"] == "text", Orchestrator(config)

    def same(direct: Round, served: Round) -> bool:
        return _equal(direct, served) >= STREAMS * (ALIKE if is_model else 1)

    with asyncio.Runner(loop_factory=uvloop.new_event_loop) as loop, _serving(config) as served:
        server, port = served

        def through_server(round: int) -> Round:
            # A Talker waits for all the streams by itself.
            all_open = loop.get_loop().create_task(_until_all_are_open(port)) if is_model else None
            with probing(port) as health:
                cpu_s = sum(server.cpu_times()[:2])
                answers, seconds = loop.run(_served(port, _prompts(round)))
                cpu_s = sum(server.cpu_times()[:2]) - cpu_s
            texts = _texts(work, answers, tokens, is_model)
            if all_open and (not all_open.done() or all_open.exception()):
                raise SystemExit(f"{work}: the server never reported them all open at once")
            if max(health) > RESPONSIVE_S:
                raise SystemExit(f"{work}: /health took {max(health):.2f} s")
            return Round(texts, seconds, health, cpu_s / seconds)

        loop.run(omni.start())
        try:
            with probing(port) as idle:
                time.sleep(IDLE_S)
            contenders: dict[str, Any] = {
                "in-process": lambda round: loop.run(_direct(omni, _prompts(round))),
                "omnistage serve": through_server,
            }
            rounds = race(work, contenders, same, repeats, lambda each: float(each.seconds))
        finally:
            loop.run(omni.close())

    def row(what: str, by: str, figure: str) -> None:
        print(f"| {work}, {what} | {by} | {figure} | | |", flush=True)

    for by, each in rounds.items():
        row("tokens/s", by, f"{STREAMS * tokens / median(r.seconds for r in each):,.0f}")
    by, each = "omnistage serve", rounds["omnistage serve"]
    sent, whole = repeats * STREAMS, sum(len(r.texts) for r in each)
    row("dropped", by, f"{sent - whole} of {sent}")
    row("equal texts", by, f"{sum(map(_equal, *rounds.values()))} of {sent}")
    row("the server's own share of a core", by, f"{median(r.server_cpu for r in each):.0%}")
    for by, probes in (("idle", idle), ("under load", [s for r in each for s in r.health])):
        times = np.percentile(probes, [50, 99, 100], method="inverted_cdf") * 1000
        figure = f"{', '.join(f'{ms:.1f}' for ms in times)} ms ({len(probes)} probes)"
        row("/health p50, p99, max", by, figure)


def _equal(a: Round, b: Round) -> int:
    return sum(x == y for x, y in zip(a.texts, b.texts, strict=True))


async def _direct(omni: Orchestrator, prompts: list[str]) -> Round:
    async def text(prompt: str) -> str:
        async with omni.stream(prompt, timeout=LIMIT_S) as events:
            return "".join([event.text async for event in events if isinstance(event, TextDelta)])

    began = time.perf_counter()
    return Round(await asyncio.gather(*map(text, prompts)), time.perf_counter() - began)


@contextmanager
def _serving(config: dict[str, Any]) -> Iterator[tuple[psutil.Process, int]]:
    """Run `omnistage serve` on a free port, and yield its process and that port."""
    with tempfile.TemporaryDirectory() as folder:
        file, log = Path(folder, "pipeline.yaml"), Path(folder, "log")
        file.write_text(json.dumps(config))
        command = [sys.executable, "-m", "omnistage", "serve", str(file), "--port", "0"]
        with log.open("w") as out, subprocess.Popen(command, stdout=out, stderr=out) as server:
            try:
                deadline = time.monotonic() + LIMIT_S
                while not (ready := re.search(r"ready at \S+:(\d+):", log.read_text())):
                    if server.poll() is not None or time.monotonic() > deadline:
                        raise SystemExit("the server did not start")
                    time.sleep(0.1)
                yield psutil.Process(server.pid), int(ready[1])
            except BaseException:
                print(log.read_text(), file=sys.stderr)
                raise
            finally:
                server.terminate()


async def _served(port: int, prompts: list[str]) -> tuple[list[bytes | BaseException], float]:
    """Return each answer's bytes, and the seconds. Parsing them here would slow the client down."""
    options = {"model": "talk", "stream": True, "stream_options": {"include_usage": True}}
    bodies = [options | {"messages": [{"role": "user", "content": each}]} for each in prompts]
    began = time.perf_counter()
    calls = (_call(port, "POST /v1/chat/completions", json.dumps(body)) for body in bodies)
    return await asyncio.gather(*calls, return_exceptions=True), time.perf_counter() - began


async def _until_all_are_open(port: int) -> None:
    while json.loads(_body(await _call(port, "GET /v1/pipeline/load")))["requests"] < STREAMS:
        await asyncio.sleep(0.02)


async def _call(port: int, line: str, body: str = "") -> bytes:
    head = (
        f"{line} HTTP/1.1\r\nHost: 127.0.0.1:{port}\r\nConnection: close\r\n"
        f"Content-Type: application/json\r\nContent-Length: {len(body)}\r\n\r\n"
    )
    async with asyncio.timeout(LIMIT_S):
        reader, writer = await asyncio.open_connection("127.0.0.1", port)
        try:
            writer.write((head + body).encode())
            return await reader.read()
        finally:
            writer.close()


def _body(answer: bytes) -> bytes:
    received: Any = SimpleNamespace(makefile=lambda _: io.BytesIO(answer))
    response = HTTPResponse(received)
    response.begin()
    if response.status != 200:
        raise ValueError(f"status {response.status}: {response.read()!r}")
    return response.read()


def _texts(
    work: str, answers: list[bytes | BaseException], tokens: int, is_model: bool
) -> list[str]:
    """Parse the answers, and exit if any was dropped."""
    texts, drops = [], []
    for answer in answers:
        try:
            if isinstance(answer, BaseException):
                raise answer
            texts.append(_text(_body(answer), tokens, is_model))
        except (OSError, HTTPException, ValueError) as error:
            drops.append(error)
    if drops:
        raise SystemExit(f"{work}: {len(drops)} of {len(answers)} were dropped: {drops[0]!r}")
    return texts


def _text(stream: bytes, tokens: int, is_model: bool) -> str:
    """Return a chat stream's text. Raise ValueError unless the stream is whole."""
    lines = [line[6:] for line in stream.splitlines() if line.startswith(b"data: ")]
    if lines[-1:] != [b"[DONE]"]:
        raise ValueError(f"it ends without [DONE]: {stream[-300:]!r}")
    chunks = [json.loads(line) for line in lines[:-1]]
    choices = [choice for chunk in chunks for choice in chunk.get("choices", ())]
    reasons = [choice["finish_reason"] for choice in choices if choice["finish_reason"]]
    if reasons != ["length" if is_model else "stop"]:
        raise ValueError(f"its finish reasons are {reasons}: {stream[-300:]!r}")
    text = "".join(choice["delta"].get("content") or "" for choice in choices)
    count = chunks[-1]["usage"]["completion_tokens"] if is_model else len(text.split())
    if count != tokens:
        raise ValueError(f"it has {count} tokens, not {tokens}")
    return text
