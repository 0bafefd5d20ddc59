"""Quick function stages, whose every output depends only on its request."""

import asyncio
import random
import time
import zlib
from collections.abc import Iterator
from typing import Any

import numpy as np

from omnistage import TextDelta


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
