"""A program that queues many requests at once, and answers with what each one cost."""

import asyncio
import time
from typing import Any

import psutil
import uvloop

from omnistage import Orchestrator

from .programs import answer

TOTAL = 30_000  # requests that are timed, however many are queued at once


def _resident() -> int:
    this = psutil.Process()
    return sum(each.memory_full_info().uss for each in (this, *this.children()))


async def _costs(config: dict[str, Any], count: int) -> tuple[bool, float, float]:
    """Return whether all came back, and the seconds and the bytes of memory for each request."""

    async def is_right(number: int) -> Any:
        return (await omni.generate({"value": number}))["b"].value == number

    async def burst(size: int) -> list["asyncio.Task[Any]"]:
        tasks = [asyncio.create_task(is_right(number)) for number in range(size)]
        await asyncio.sleep(0)
        return tasks

    async def are_right(tasks: list["asyncio.Task[Any]"]) -> bool:
        return all([await task for task in tasks])

    async with Orchestrator(config) as omni:
        right = await are_right(await burst(64))
        before, tasks = _resident(), await burst(count)
        growth = _resident() - before
        right &= await are_right(tasks)
        began = time.perf_counter()
        for _ in range(TOTAL // count):
            right &= await are_right(await burst(count))
        return right, (time.perf_counter() - began) / TOTAL, growth / count


if __name__ == "__main__":
    answer(lambda *how: uvloop.run(_costs(*how)))
