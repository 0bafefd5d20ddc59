"""Function stages that call other stages."""

import asyncio
import os
import signal
import time
from pathlib import Path

from omnistage import OmniError, StageDone, TextDelta

ORPHANS = []


def double(n):
    return 2 * n


def scaled(n, factor=2):
    return [[each * factor, len(n)] for each in n]


async def wait(n=0, started=None, closed=None, gate=None):
    try:
        if started:
            Path(started).touch()
        while not (gate and os.path.exists(gate)):
            await asyncio.sleep(0.005)
        return n
    finally:
        if closed:
            Path(closed).touch()


async def until(n, tool, limit=100):
    while n < limit:
        n = (await tool(n=n)).value
    return n


async def fan_out(n, tool):
    return [each.value for each in await asyncio.gather(*(tool(n=i) for i in range(n)))]


async def nested(n, inner):
    return (await asyncio.gather(*(inner(n=n) for _ in range(3))))[0].value


async def passes(arguments, tool):
    return (await tool(**arguments)).value


async def catches(arguments, tool):
    try:
        await tool(**arguments)
    except OmniError as error:
        return [type(error).__name__, error.stage, str(error), error.traceback]


async def never_gives_up(tool):
    while True:
        try:
            await tool(wrong=1)
        except OmniError:
            continue


async def gives_up(arguments, tool):
    call = asyncio.ensure_future(tool(**arguments))
    while not os.path.exists(arguments["started"]):
        await asyncio.sleep(0.005)
    call.cancel()
    while not os.path.exists(arguments["closed"]):
        await asyncio.sleep(0.005)
    return "stopped"


async def leaves_one_behind(arguments, tool):
    ORPHANS.append(asyncio.ensure_future(tool(**arguments)))
    while not os.path.exists(arguments["started"]):
        await asyncio.sleep(0.005)
    return "left"


async def blocks_beside_a_call(tool):
    ORPHANS.append(asyncio.ensure_future(tool()))
    await asyncio.sleep(0.05)
    time.sleep(1000)


async def unsendable(tool):
    await tool(n=object())


async def relays(arguments, tool):
    async with tool.stream(**arguments) as events:
        async for event in events:
            yield repr(event.output.value) if isinstance(event, StageDone) else event


async def takes_three(arguments, tool):
    async with tool.stream(**arguments) as events:
        return [(await anext(events)).value for _ in range(3)]


async def zips(n, tool):
    """Reads the second stream first, so the first must be buffered."""
    async with tool.stream(n=n) as first, tool.stream(n=n) as second:
        return [sum([1 async for _ in events]) - 1 for events in (second, first)]


def heavy(n):
    for _ in range(n):
        yield bytes(2**20)


async def counts_events(n, tool):
    async with tool.stream(n=n) as events:
        return sum([1 async for _ in events]) - 1


async def paints(prompts, painter, die_once=None, backwards=False):
    """Returns each picture's seed and pixels, in the order of `prompts`."""
    order = -1 if backwards else 1
    outputs = await asyncio.gather(*(painter(prompt=each) for each in prompts[::order]))
    if die_once and not os.path.exists(die_once):
        Path(die_once).touch()
        os.kill(os.getpid(), signal.SIGKILL)
    return [[each.seeds[0], each.images[0]] for each in outputs[::order]]


async def dies_in_a_call(arguments, marker, tool):
    if os.path.exists(marker):
        while not os.path.exists(arguments["closed"]):
            await asyncio.sleep(0.005)
        return "the first attempt's call was stopped"
    ORPHANS.append(asyncio.ensure_future(tool(**arguments)))
    while not os.path.exists(arguments["started"]):
        await asyncio.sleep(0.005)
    Path(marker).touch()
    os.kill(os.getpid(), signal.SIGKILL)


async def asks(prompt, writer):
    async with writer.stream(prompt=prompt, max_tokens=4, temperature=0) as events:
        async for event in events:
            if isinstance(event, TextDelta):
                yield event
    yield [type(event.output).__name__, event.output.usage.completion_tokens]


def not_async(tool):
    return tool
