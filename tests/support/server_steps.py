"""Stages for the server's tests, with no model."""

import asyncio
import gc
import os
import time
import weakref
from pathlib import Path
from typing import Literal

import numpy as np
from PIL import Image

from omnistage import Audio, InvalidRequest, Progress, TextDelta

RATE = 16_000


def _wait(gate):
    while not os.path.exists(gate):
        time.sleep(0.005)


def talk(prompt: str, gate=None, log=None, temperature: float = 0, history=None):
    """Each word is a delta. Some words do something else."""
    if log:
        with open(log, "a") as file:
            print(prompt, file=file)
    if history:
        yield TextDelta(f"after {len(history)}: ")
    for word in prompt.split():
        match word:
            case "wait":
                _wait(gate)
            case "forever":
                while True:
                    time.sleep(0.002)
                    yield TextDelta(".")
            case "raise":
                raise ZeroDivisionError("on purpose")
            case "refuse":
                raise InvalidRequest("not this one")
            case "die":
                print("a secret in the log", flush=True)
                os._exit(3)
        yield TextDelta(f"{word} ")


async def slow_talk(prompt: str, gate):
    yield TextDelta("first ")
    while not os.path.exists(gate):
        await asyncio.sleep(0.02)
    yield TextDelta(prompt)


class Loads:
    def __init__(self, gate):
        _wait(gate)

    def __call__(self, prompt):
        return prompt


def keywords(**arguments):
    return arguments


def typed(count: int = 1, out: Path | None = None, style: str = "plain", source: str = ""):
    return [count, str(out), style, source]


def tone(text: str, speed: float = 1, gate=None) -> Audio:
    """A tenth of a second a character."""
    if not 0.25 <= speed <= 4:
        raise InvalidRequest("speed: expected a number from 0.25 to 4")
    if "Wait" in text:
        _wait(gate)
    if "Raise" in text:
        raise ZeroDivisionError("on purpose")
    return Audio(0.5 * np.sin(np.arange(int(len(text) * RATE / 10 / speed)) * 0.2), RATE)


def actor(text: str, voice: Literal["al", "berta"] = "al", instructions: str = "") -> Audio:
    return tone(text + voice + instructions)


def quieter(clip: Audio) -> Audio:
    return Audio(clip.samples / 2, clip.sample_rate)


def hear(audio: Audio) -> str:
    return f"It lasted {audio.seconds:.1f} s."


def swatch(idea: str, width: int = 8, height: int = 8):
    return {"picture": Image.new("RGB", (width, height), (len(idea), 0, 0)), "said": idea.upper()}


def one(prompt: str):
    return 1


def dice(prompt: str, seed: int = 0):
    return str(seed)


def film(
    prompt: str, num_frames: int = 5, width: int = 16, height: int = 16, image=None, gate=None
):
    for step in range(2):
        yield Progress(step + 1, 2)
        if prompt == "wait":
            _wait(gate)
    if prompt == "raise":
        raise ZeroDivisionError("on purpose")
    if prompt == "noise":
        return np.random.default_rng(0).integers(0, 255, (num_frames, height, width, 3), np.uint8)
    return [image or Image.new("RGB", (width, height), "red")] * num_frames


def rewrite(idea: str) -> str:
    return f"night sky over {idea}"


def noise(prompt: str):
    return Image.fromarray(np.random.default_rng().integers(0, 256, (128, 128, 3), np.uint8))


def unusual(prompt: str):
    return {1: "number", "1": "text"} if prompt == "keys" else [np.nan, np.inf, -np.inf, None]


def look(prompt: str, image=None, temperature: float = 0):
    yield TextDelta(prompt)
    if prompt == "raise":
        time.sleep(0.05)
        raise ZeroDivisionError("on purpose")
    if image:
        yield TextDelta(f" {image.size}")


def litter(prompt):
    """Leave an old reference cycle, which creates the file `prompt` when it is freed."""

    def cycle():
        return cycle

    weakref.finalize(cycle, Path(prompt).touch)
    gc.collect()  # Only a full collection reaches what has survived one.
