"""Writes a prompt's images, clips, arrays and bytes to files, leaving what JSON can hold."""

import hashlib
import math
import re
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path, PurePath
from typing import IO, Any

import msgspec
import numpy as np
from PIL import Image

from ...stages.types.diffusion import DiffusionOutput
from ...stages.types.openai import OpenAIOutput
from ...stages.types.task import TaskOutput
from ...stages.types.text import TextOutput
from ...transport.values.audio import Audio, floats
from ...transport.values.media import as_png_holds, mp4, wav
from .input_files import paths
from .rows import Row, title

SAVED_FILE = re.compile(r".*-[0-9a-f]{10}-[\w-]+-\d+\.(png|mp4|wav|npy|bin)")
_ALWAYS_LISTED = ("images", "seeds", "audio", "video", "fps", "sample_rate")  # in format 1
_OF_EVERY_TEXT = TextOutput.__struct_fields__[: TextOutput.__struct_fields__.index("json")]


class Saver:
    def __init__(self, folder: Path, row: Row) -> None:
        self._folder = folder
        # The hash keeps names apart; the words are only there to be recognised.
        words = row.id if row.named else title(row.inputs, paths(row.pictures))[:200]
        slug = "-".join(re.findall(r"[a-z0-9]+", words.lower()))[:40].strip("-") or "row"
        self._stem = f"{slug}-{hashlib.sha256(row.id.encode()).hexdigest()[:10]}"
        self._counts: dict[str, int] = {}
        self.files: list[str] = []
        self.warnings: list[str] = []
        self.joined: dict[str, list[int]] = {}  # for a file of several clips, their lengths

    def store(self, value: Any, stage: str) -> Any:
        """`value` as plain data, with a file's name in place of each thing that was saved."""
        torch = sys.modules.get("torch")
        if torch is not None and isinstance(value, torch.Tensor):
            value = (value.float() if value.dtype == torch.bfloat16 else value).numpy()
        if isinstance(value, Image.Image):
            value = as_png_holds(value)
        if isinstance(value, list) and _is_one_recording(value):
            name = self.store(Audio.join(value), stage)
            self.joined[name] = [clip.samples.shape[-1] for clip in value]
            return name
        if isinstance(value, Audio):
            name = self._wav(stage, value.samples, value.wav)
            return name or self.store(value.samples, stage)
        if isinstance(value, Image.Image):
            return self._write(stage, "png", lambda file: value.save(file, "PNG"))
        if isinstance(value, np.ndarray):
            return self._write(stage, "npy", lambda file: np.save(file, value))
        if isinstance(value, bytes):
            return self._write(stage, "bin", lambda file: file.write(value))
        if isinstance(value, DiffusionOutput):
            value = self._with_clips(value, stage)
        if isinstance(value, TextOutput):
            value = text_fields(value, tensors=True)
        if isinstance(value, TaskOutput):
            value = {k: v for k, v in msgspec.structs.asdict(value).items() if v is not None}
        if isinstance(value, msgspec.Struct):
            value = msgspec.structs.asdict(value)
        if isinstance(value, dict):
            if len(set(map(str, value))) == len(value):
                return {str(key): self.store(item, stage) for key, item in value.items()}
            warning = f"stage {stage!r}: a mapping's keys are equal as text; it is saved as pairs"
            self.warnings += [warning] * (warning not in self.warnings)
            value = list(value.items())
        if isinstance(value, list | tuple | set | frozenset):
            return [self.store(item, stage) for item in value]
        if isinstance(value, float) and not math.isfinite(value):
            return {"$float": str(value)}  # as the HTTP API writes it
        return bytes(value).decode(errors="replace") if isinstance(value, PurePath) else value

    def _with_clips(self, output: DiffusionOutput, stage: str) -> dict[str, Any]:
        """Its fields that are set. Videos and audio whose rate is known are saved here."""
        fields = {
            name: value
            for name, value in msgspec.structs.asdict(output).items()
            if name in _ALWAYS_LISTED or _is_set(value)
        }
        sounds: dict[int, dict[str, Any]] = {}
        if output.audio and (rate := output.sample_rate):
            fields["audio"] = []
            for index, clip in enumerate(output.audio):
                name = self._wav(stage, clip, partial(wav, clip, rate))
                fields["audio"].append(name or clip)
                if name and len(output.audio) == len(output.video or ()):
                    sounds[index] = {"audio": clip, "sample_rate": rate}
        if output.video and (fps := output.fps):
            fields["video"] = [
                self._encode(stage, "mp4", partial(mp4, clip, fps, **sounds.get(index, {}))) or clip
                for index, clip in enumerate(output.video)
            ]
        return fields

    def _wav(self, stage: str, samples: Any, encode: Callable[[], bytes]) -> str | None:
        """16 bits clip what lies beyond ±1, so such samples are saved as an array too."""
        name = self._encode(stage, "wav", encode)
        if name and np.abs(values := floats(samples, "audio")).max(initial=0) > 1:
            exact = self.store(values, stage)
            self.warnings.append(f"stage {stage!r}: {name} is clipped; {exact} has the samples")
        return name

    def _encode(self, stage: str, suffix: str, encode: Callable[[], bytes]) -> str | None:
        try:
            data = encode()
        except ValueError as refusal:
            self.warnings.append(f"stage {stage!r}: saved as it is, not as {suffix}: {refusal}")
            return None
        return self._write(stage, suffix, lambda file: file.write(data))

    def _write(self, stage: str, suffix: str, write: Callable[[IO[bytes]], object]) -> str:
        number = self._counts[stage] = self._counts.get(stage, -1) + 1
        name = f"{self._stem}-{stage}-{number}.{suffix}"
        unfinished = self._folder / f".{name}.partial"  # a kill never leaves half a picture
        try:
            with unfinished.open("wb") as file:
                write(file)
            unfinished.replace(self._folder / name)
        finally:
            unfinished.unlink(missing_ok=True)
        self.files.append(name)
        return name


def _is_one_recording(items: list[Any]) -> bool:
    """As from a stage that spoke sentence by sentence."""
    only_clips = all(isinstance(item, Audio) for item in items)
    return only_clips and len({(clip.sample_rate, clip.channels) for clip in items}) == 1


def text_fields(output: TextOutput | OpenAIOutput, *, tensors: bool) -> dict[str, Any]:
    """Without the outputs that were not asked for."""
    return {
        name: value
        for name, value in msgspec.structs.asdict(output).items()
        if name in _OF_EVERY_TEXT or (value is not None and (tensors or name == "json"))
    }


def _is_set(value: Any) -> bool:
    return bool(value) if isinstance(value, list | dict) else value is not None
