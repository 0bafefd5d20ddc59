"""What the server and the CLI need to know about an output, whatever stage type made it."""

import math
from pathlib import PurePath
from typing import Any

from msgspec import Struct
from PIL import Image

from ...transport.errors import StageError
from ...transport.messages import Shape
from ...transport.values import media
from ...transport.values.audio import is_tensor
from ..callables import find, name_of


class MediaOutput(Struct, frozen=True):
    """The output of a stage that generates images, video or audio from a description.

    A stage type declares that it is such a generator by using this class, or a subclass, as its
    `output_type`. `seeds` has one entry for each image, or else for each video or audio clip.
    """

    images: list[Any] = []
    seeds: list[int] = []
    audio: list[Any] | None = None
    video: list[Any] | None = None
    fps: float | None = None
    sample_rate: int | None = None

    def mp4(self, index: int = 0) -> bytes:
        """Encode one video as an MP4 file, with its sound if the model made any."""
        if not self.video or self.fps is None:
            raise ValueError("this output has no decoded video")
        if self.audio and self.sample_rate:
            sound = self.audio[index]
            return media.mp4(self.video[index], self.fps, audio=sound, sample_rate=self.sample_rate)
        return media.mp4(self.video[index], self.fps)

    def wav(self, index: int = 0) -> bytes:
        """Encode one audio clip as a WAV file."""
        if not self.audio or self.sample_rate is None:
            raise ValueError("this output has no decoded audio of a known sample rate")
        return media.wav(self.audio[index], self.sample_rate)


def shape_of(output: Struct) -> Shape:
    """Describe an output's classes, so that another process can rebuild it from its fields."""
    parts = {}
    for name in output.__struct_fields__:
        value = getattr(output, name)
        if isinstance(first := value[0] if type(value) is list and value else value, Struct):
            parts[name] = shape_of(first)
    return Shape(name_of(type(output)), parts)


def rebuilt(shape: Shape, fields: Any) -> Any:
    """Return the output that has these fields, or a list of outputs for a list of them."""
    if isinstance(fields, list):
        return [rebuilt(shape, each) for each in fields]
    if not issubclass(kind := find("type", shape.kind), Struct):
        raise StageError(f"{shape.kind} is not the class of an output")
    return kind(
        **fields | {name: rebuilt(part, fields[name]) for name, part in shape.parts.items()}
    )


def storable(value: Any) -> Any:
    """Convert a single value that JSON, PNG or NPY would lose or refuse. Others are unchanged."""
    if isinstance(value, float) and not math.isfinite(value):
        return {"$float": str(value)}  # A JSON encoder would write null.
    if isinstance(value, PurePath):
        return bytes(value).decode(errors="replace")
    if isinstance(value, Image.Image):
        return media.as_png_holds(value)
    if is_tensor(value):
        return (value.float() if "bfloat" in str(value.dtype) else value).numpy()
    return value
