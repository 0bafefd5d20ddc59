"""Measures the cost of passing a request along, with two stages that do nothing."""

from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import ExitStack, asynccontextmanager, closing, contextmanager, nullcontext
from functools import partial
from typing import Any

import uvloop

from omnistage import Orchestrator

from . import bare, no_ops
from .client import Route, connected
from .no_ops import Ask, exchange
from .programs import Program, free_port, module, omnistage_server, ray_program
from .scores import Score, Timed, best, contest, score

AT_ONCE = 64


def two_stages(batched: bool) -> dict[str, Any]:
    stage = {"type": "function", "call": f"{no_ops.__name__}:echo", "batched": batched}
    return {"stages": {"a": stage, "b": stage | {"inputs": {"value": "a.value"}}}, "outputs": ["b"]}


@contextmanager
def _in_process(batched: bool) -> Iterator[Callable[[int, int], Timed]]:
    async def ask(number: int) -> Any:
        return (await omni.generate({"value": number}))["b"].value

    with closing(uvloop.new_event_loop()) as loop:
        omni = Orchestrator(two_stages(batched))
        loop.run_until_complete(omni.start())
        try:
            yield lambda *how: loop.run_until_complete(exchange(lambda: nullcontext(ask), *how))
        finally:
            loop.run_until_complete(omni.close())


def _both_right(theirs: bool, ours: bool) -> bool:
    return theirs and ours


def run_hops(repeats: int, device: str) -> list[Score]:
    """Time the Python API against bare pyzmq and Ray Serve's handles."""
    with (
        ray_program("hops") as ray,
        bare.two_hops() as zmq,
        _in_process(batched=False) as plain,
        _in_process(batched=True) as batched,
    ):

        def timed(work: str, count: int, at_once: int) -> dict[str, list[float]]:
            contenders: dict[str, Callable[[int], Timed]] = {
                "bare pyzmq": lambda _: zmq(count, at_once),
                "Ray Serve": lambda _: ray.ask(count // 16, at_once),
                "omnistage": lambda _: plain(count, at_once),
                "omnistage, batched": lambda _: batched(count, at_once),
            }
            return contest(f"Two no-op stages, {work}", contenders, 2 * repeats, _both_right)

        ray.ask(1, 1)
        lone, many = timed("one at a time", 4000, 1), timed("64 at a time", 24_000, AT_ONCE)
    return [
        score("One no-op request: bare pyzmq", lone["bare pyzmq"], lone["omnistage"], 1 / 2),
        score("One no-op request: Ray Serve", lone["Ray Serve"], lone["omnistage"], 10),
        score("64 at a time: bare pyzmq", many["bare pyzmq"], many["omnistage, batched"], 1 / 3),
    ]


def _over_http(route: Route, count: int) -> Timed:
    @asynccontextmanager
    async def client() -> AsyncIterator[Ask]:
        async with connected(route) as connection:
            yield connection.ask

    return uvloop.run(exchange(client, count, AT_ONCE))


@contextmanager
def _mosec(batch: int, wait_ms: int) -> Iterator[tuple[Program, Route]]:
    route = Route(free_port(), "/inference", lambda n: {"value": n}, lambda got: got["value"])
    flags = ["--address", "127.0.0.1", "--port", route.port, "--wait", wait_ms]
    command = [*module("on_mosec"), *flags, "--log-level", "warning"]
    with Program(*command, env={"BATCH": str(batch)}) as server:
        server.until(partial(route.attempt, 0))
        yield server, route


def run_http(repeats: int, device: str) -> list[Score]:
    """Time `omnistage serve` against the best of Mosec's settings, and uvicorn alone."""
    work, count = "Two no-op stages over HTTP, 64 at a time", 8000
    settings = {
        f"Mosec, batches of {n}, {ms} ms": (n, ms) for n in (8, 16, 32, 64) for ms in (1, 10)
    }
    trials = {}
    for name, setting in settings.items():
        with _mosec(*setting) as (_, route):
            trials[name] = min(_over_http(route, count // 4)[1] for _ in range(3))
    peer = best(work, trials)
    ours = Route(
        free_port(),
        "/v1/generate",
        lambda number: {"inputs": {"value": number}},
        lambda got: got["outputs"]["b"]["value"],
    )
    with ExitStack() as stack:
        _, theirs = stack.enter_context(_mosec(*settings[peer]))
        server = stack.enter_context(omnistage_server(two_stages(batched=True), ours.port))
        server.until(partial(ours.attempt, 0))
        floor = Route(free_port(), "/")
        stack.enter_context(Program(*module("on_uvicorn"), floor.port)).until(
            partial(floor.attempt, 0)
        )
        contenders: dict[str, Callable[[int], Timed]] = {
            peer: lambda _: _over_http(theirs, count),
            "uvicorn alone, with no stages": lambda _: _over_http(floor, count),
            "omnistage serve": lambda _: _over_http(ours, count),
        }
        took = contest(work, contenders, 2 * repeats, _both_right)
    return [score("64 at a time over HTTP: Mosec", took[peer], took["omnistage serve"], 0.35)]
