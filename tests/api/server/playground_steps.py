"""Function stages for the Playground's tests."""

import asyncio
import base64
import time
from pathlib import Path
from typing import Literal

from PIL import Image, ImageOps

from omnistage import Audio, InvalidRequest, Preview, TextDelta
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
