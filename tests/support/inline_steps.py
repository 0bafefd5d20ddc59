"""Functions for the tests of fair shares, isolation and memory bounds."""

import asyncio
import itertools
import os
from pathlib import Path


async def _wait_for(gate):
    while gate and not os.path.exists(gate):
        await asyncio.sleep(0.005)


async def held(value=None, gate=None, log=None):
    """Note the value in `log`, and return it once `gate` exists."""
    if log:
        with open(log, "a") as file:
            print(value, file=file)
    await _wait_for(gate)
    return value


async def numbers(n=None, start=None, gate=None, gap=0):
    """Wait for `start` before the first number, and for `gate` before the second."""
    await _wait_for(start)
    for number in itertools.islice(itertools.count(), n):
        yield number
        await _wait_for(gate if number == 0 else None)
        await asyncio.sleep(gap)


async def length(pieces):
    return len([piece async for piece in pieces])


def kibibytes(size, log=None):
    if log:
        with open(log, "a") as file:
            print(size, file=file)
    return bytes(size << 10)


def spoil(line, lines):
    lines.append(line)
    return len(lines)


async def short_of_memory(words, marker, gate=None):
    words.append("end")
    if gate:
        await _wait_for(gate)
    elif not os.path.exists(marker):
        Path(marker).touch()
        raise MemoryError
    return words
