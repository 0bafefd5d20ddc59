"""Stage types as a plugin would write them, one for each family of routes."""

from typing import ClassVar

import numpy as np
from msgspec import Struct
from PIL import Image

from omnistage.plugin import Engine, Limits, MediaOutput, Need, Ready, Signature, StageOptions

SCHEMAS = {
    "box": {"type": "object", "required": ["width"]},
    "style": {"type": ["string", "null"]},
}


class OneStep(Engine):
    """Calls the `make` of its options, and declares what those say."""

    def __init__(self, options, threads):
        self.make, self.limits = options.make, Limits(options.max_batch_size)
        signature = Signature(frozenset(options.arguments))
        self.ready = Ready(signature, mode="calls", makes=options.kind, schemas=SCHEMAS)

    def open(self, job):
        job.need = Need(key="one")

    def step(self, jobs):
        for job in jobs:
            job.output = self.make(**job.inputs, **job.params)

    def close(self, job):
        pass


class Text(Struct):
    text: str


class Pictures(MediaOutput, frozen=True):
    prompt: str = ""


class PluginOptions(StageOptions, frozen=True, kw_only=True):
    engine: ClassVar = "./plugin_types.py:OneStep"
    output_type: ClassVar = MediaOutput
    arguments: ClassVar = ("prompt",)
    kind: ClassVar = ""


class WriterOptions(PluginOptions, frozen=True, kw_only=True):
    output_type: ClassVar = Text
    opens_paths: ClassVar = False
    forwarded_arguments: ClassVar = ("upstream",)
    arguments: ClassVar = ("prompt", "style", "box", "upstream")

    def make(self, prompt, **_):
        return {"text": prompt.upper()}


class PainterOptions(PluginOptions, frozen=True, kw_only=True):
    output_type: ClassVar = Pictures
    arguments: ClassVar = ("prompt", "style", "width", "height")
    kind: ClassVar = "image"

    def make(self, prompt, width=16, height=16):
        return {
            "images": [Image.new("RGB", (width, height))],
            "seeds": [5],
            "prompt": f"a {prompt}",
        }


class FilmerOptions(PluginOptions, frozen=True, kw_only=True):
    kind: ClassVar = "video"

    def make(self, prompt):
        return {"video": [[Image.new("RGB", (16, 16))] * 3], "fps": 7}


class SingerOptions(PluginOptions, frozen=True, kw_only=True):
    kind: ClassVar = "audio"

    def make(self, prompt):
        return {"audio": [np.zeros(8000, np.float32)], "sample_rate": 8000}


class ListenerOptions(PluginOptions, frozen=True, kw_only=True):
    output_type: ClassVar = Text
    streams_text: ClassVar = None
    arguments: ClassVar = ("audio",)
    kind: ClassVar = "transcript"

    def make(self, audio):
        return {"text": f"{audio.seconds} s"}
