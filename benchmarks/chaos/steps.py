"""Quick function stages, whose every output depends only on its request."""

import asyncio
import random
import time
import zlib
from collections.abc import Iterator
from typing import Any

import numpy as np

from omnistage import StageHandle, TextDelta


def write(prompt: str) -> Iterator[TextDelta]:
    draws = random.Random(prompt)
    yield TextDelta(prompt)
    for _ in range(draws.randrange(2, 12)):
        time.sleep(0.0003)
        yield TextDelta(f" {draws.getrandbits(16)}")


def paint(text: list[str]) -> list[Any]:
    """Return an array for each text. Half of the arrays are large enough for shared memory."""
    if any("raise" in each for each in text):
        raise ValueError("on purpose")
    time.sleep(0.005)
    sums = [zlib.crc32(each.encode()) for each in text]
    return [np.arange(40_000 if total % 2 else 100) + total for total in sums]


async def frame(text: str, picture: Any) -> list[Any]:
    await asyncio.sleep(0.01)
    return [text, zlib.crc32(picture)]


def fold(pictures: Iterator[Any]) -> list[int]:
    return [zlib.crc32(picture) for picture in pictures]


async def judge(picture: Any, fails: bool = False) -> int:
    if fails:
        raise ValueError("on purpose")
    await asyncio.sleep(0.03)
    return zlib.crc32(picture)


async def branch(
    text: str, writer: StageHandle[Any], paint: StageHandle[Any], judge: StageHandle[Any]
) -> list[list[Any]]:
    """Run two concurrent branches of three calls, and return a value for each call.

    The writer samples, so a function that runs again must give its calls the same seeds."""

    async def calls(prompt: str) -> list[Any]:
        caption = (await writer(prompt=prompt, max_tokens=3)).text
        picture = (await paint(text=caption)).value
        return [caption, len(picture), (await judge(picture=picture)).value]

    words = text.split()
    return list(await asyncio.gather(calls(words[0]), calls(words[-1])))
