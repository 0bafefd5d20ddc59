"""Compares the latency that one call adds to a request with the latency that one edge adds.

Three pipelines start with the same async function, which does no work. The second passes its value
over an edge to another no-op stage, and the third calls that stage. Each round sends the pipelines
one request at a time in turn, and subtracts the first one's median from the others'."""

import time
from contextlib import AsyncExitStack
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np
import uvloop

from omnistage import Orchestrator

REQUESTS, TURN = 2000, 50  # for each pipeline in a round, and in a row
VALUES = {"a number": 1, "a 1024 x 1024 RGB array": np.zeros((1024, 1024, 3), np.uint8)}


def _step(name: str, **options: Any) -> dict[str, Any]:
    call = f"{Path(__file__).with_name('call_steps.py')}:{name}"
    return {"type": "function", "call": call, **options}


PIPELINES = {
    "alone": {"last": _step("first")},
    "an edge": {
        "first": _step("first"),
        "last": _step("identity", inputs={"value": "first.value"}),
    },
    "a call": {"callee": _step("identity"), "last": _step("caller", calls=["callee"])},
}


def run(repeats: int, device: str) -> None:
    uvloop.run(_run(repeats))


async def _run(repeats: int) -> None:
    async with AsyncExitStack() as stack:
        pipelines = {
            name: await stack.enter_async_context(Orchestrator({"stages": s, "outputs": ["last"]}))
            for name, s in PIPELINES.items()
        }
        for title, value in VALUES.items():
            count = REQUESTS if isinstance(value, int) else REQUESTS // 10
            rounds = [await _round(pipelines, value, count) for _ in range(repeats + 1)][1:]
            for name in ("an edge", "a call"):
                ratios = [each["an edge"] / each[name] for each in rounds]
                bounds = f" ({min(ratios):.2f}-{max(ratios):.2f})" * (name == "a call")
                seconds = median(each[name] for each in rounds)
                cells = f"{seconds:.3g} | {median(ratios):.2f}x{bounds}"
                print(f"| Added latency, passing {title} | {name} | {cells} | |", flush=True)


async def _round(pipelines: dict[str, Orchestrator], value: Any, count: int) -> dict[str, float]:
    """Return the seconds by which each pipeline's median latency exceeds the first one's."""
    seconds: dict[str, list[float]] = {name: [] for name in pipelines}
    for _ in range(count // TURN):
        for name, omni in pipelines.items():
            for _ in range(TURN):
                began = time.perf_counter()
                result = await omni.generate({"value": value})
                seconds[name].append(time.perf_counter() - began)
            if not np.array_equal(result["last"].value, value):
                raise SystemExit(f"{name} changed the value")
    return {name: median(each) - median(seconds["alone"]) for name, each in seconds.items()}
