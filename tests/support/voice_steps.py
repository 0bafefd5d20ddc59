"""Stages that listen, write and speak without a model, for the tests of sessions."""

import asyncio
import json
import os
from pathlib import Path

import numpy as np

from omnistage import Audio, InvalidRequest, TextDelta

RATE = 16_000
CLAUSES = ["The first clause,", "then the second one, which is longer,", "and the end."]
STORY = " ".join(CLAUSES)


def note(log, **fields):
    if log:
        with open(log, "a") as file:
            print(json.dumps(fields, default=repr), file=file)


async def _opened(gate):
    while gate and not os.path.exists(gate):
        await asyncio.sleep(0.005)


async def hear(audio: Audio, log=None, gate=None, says=None, language=None) -> str:
    """A clip of under two seconds is `short`, and any other `long`."""
    note(log, stage="listener", seconds=audio.seconds, language=language)
    await _opened(gate)
    if says == "raise":
        raise ZeroDivisionError("on purpose")
    return ("short" if audio.seconds < 2.2 else "long") if says is None else says


def shout(text: str, log=None) -> str:
    note(log, stage="shout", text=text)
    return text.upper()


async def write(prompt=None, history=None, messages=None, log=None, gate=None, says=STORY):
    """Each word is a delta. With a `gate`, the words after the first five wait for it."""
    messages = messages or [*(history or ()), {"role": "user", "content": prompt}]
    note(log, stage="writer", messages=messages, pid=os.getpid())
    if messages[-1]["content"] == "refuse":
        raise InvalidRequest("not this one")
    for at, word in enumerate(says.split()):
        await _opened(gate if at >= 5 else None)
        yield TextDelta(" " * bool(at) + word)


async def speak(text: str, log=None, gate=None, speed: float = 1) -> Audio:
    """Each character lasts a tenth of a second, at a level that is its code."""
    note(log, stage="voice", text=text)
    await _opened(gate if text != CLAUSES[0] else None)
    codes = np.frombuffer(text.encode(), np.uint8) / 256
    return Audio(np.repeat(codes, round(RATE / 10 / speed)), RATE)


def read_back(clip):
    """Return the text from which `speak` made a clip."""
    return bytes((clip.samples[:: RATE // 10] * 256).round().astype(np.uint8)).decode()


def agent(log=None, *, inline=True, top=None, **changes):
    """Three stages on plain edges. Each other keyword has more options for that stage."""
    inputs = {
        "listener": ("hear", {"audio": "request.audio"}),
        "writer": ("write", {"prompt": "listener.value"}),
        "voice": ("speak", {"text": "writer.value"}),
    }
    if "shout" in changes:
        inputs["shout"] = ("shout", {"text": "listener.value"})
        inputs["writer"] = ("write", {"prompt": "shout.value"})
    stages = {}
    for name, (call, edges) in inputs.items():
        own = changes.get(name, {})
        stage = {"type": "function", "call": f"{Path(__file__)}:{call}", "inputs": edges}
        defaults = {"log": log and str(log), **own.get("defaults", {})}
        stages[name] = stage | {"inline": inline} | own | {"defaults": defaults}
    routes = {"chat": {"stage": "writer"}, "transcriptions": {"stage": "listener"}}
    return {"stages": stages, "serve": {"routes": routes}, **(top or {})}


def noted(log, stage):
    lines = log.read_text().splitlines() if log.exists() else []
    return [fields for fields in map(json.loads, lines) if fields["stage"] == stage]


def said(history):
    return [message["content"] for message in history]


def joined(words):
    return "".join(words)
