"""Function stages for the Playground's tests."""

import asyncio
import base64
import time
from pathlib import Path
from typing import Literal

import numpy as np
from PIL import Image, ImageOps

from omnistage import Audio, InvalidRequest, Preview, Progress, TextDelta
from omnistage.transport.values.media import mp4


class Writer:
    """Streams its prompt line by line. At `wait` it goes on only once `gate` exists."""

    def __init__(self, gate):
        self.gate = Path(gate)

    async def __call__(self, prompt: str = "", times: int = 1, loud: bool = False):
        for line in prompt.splitlines(keepends=True) * times:
            if line == "fail":
                raise InvalidRequest("<b>no</b> such luck")
            yield TextDelta(line.upper() if loud else line)
            while line == "wait\n" and not self.gate.exists():
                await asyncio.sleep(0.01)


def turn(image: Image.Image, mask_image: Image.Image | None = None) -> Image.Image:
    return ImageOps.mirror(mask_image or image)


def halve(audio: Audio) -> Audio:
    return Audio(audio.samples[: len(audio.samples) // 2], audio.sample_rate)


def report(lines: list, unit: Literal["pieces", "letters"] = "pieces"):
    text = "".join(lines)
    count = len(lines if unit == "pieces" else text)
    return {"count": count, "start": text[:80], "link": {"$image": "elsewhere.png"}}


def sketch(prompt: str, num_inference_steps: int = 40, preview_every: int | None = None):
    for step in range(1, num_inference_steps):
        if preview_every and step % preview_every == 0:
            yield Preview([Image.new("L", (4, 4), step)], step=step)
    return Image.new("RGB", (8, 8), "teal")


class Film:
    """Loads once `gate` exists. Its value is what the server makes of a model's video."""

    def __init__(self, gate):
        while not Path(gate).exists():
            time.sleep(0.01)

    def __call__(self, prompt: str):
        video = mp4([Image.new("RGB", (32, 16))] * 4, fps=2)
        return {"$video": f"data:video/mp4;base64,{base64.b64encode(video).decode()}"}


def paint(prompt: str, side: int = 8) -> Image.Image:
    if side > 64:
        raise InvalidRequest(f"side: expected `int` <= 64, got {side}")
    random = np.random.default_rng([0, *prompt.encode()])
    return Image.fromarray(random.integers(0, 256, (side, side, 3), np.uint8))


def lines_of(prompt: str):
    return prompt.splitlines()


async def count(line: str):
    for step in range(1, 4):
        await asyncio.sleep(0.03)
        yield Progress(step, 3)


def hear(audio: Audio) -> str:
    """Stands for a speech recognizer, and says whether the clip has any sound."""
    return "a loud clip" if abs(audio.samples).max() > 0.01 else "a silent clip"


class Talker(Writer):
    """Says how many messages came before, and then streams the question as `Writer` does."""

    async def __call__(self, prompt: str = "", heard: str = "", history: list | None = None):
        yield TextDelta(f"After {len(history or ())}: ")
        async for delta in super().__call__(" ".join(filter(None, (prompt, heard)))):
            yield delta


def hum(text: str, seconds: float = 0.1) -> Audio:
    return Audio(np.full(round(8000 * seconds), 0.1), 8000)


def ring(prompt: str):
    for _ in prompt.split():
        yield Audio(np.full(4000, 0.1), 8000)


def refuse(prompt: str, history: list | None = None) -> str:
    if history:
        raise InvalidRequest("prompt: this stage answers only once")
    return "Only once."


def look(prompt: str, image: Image.Image | None = None, history: list | None = None) -> str:
    """Names the width of each picture in the conversation."""
    parts = [p for m in history or () if isinstance(m["content"], list) for p in m["content"]]
    images = [part["image"] for part in parts if part["type"] == "image"]
    return f"Widths: {[each.width for each in (*images, image) if each]}"


async def retry(prompt: str, painter, writer):
    for side in (4, 6):
        await writer(prompt=f"side {side}")
        image = (await painter(prompt=prompt, side=side)).value
    return image
