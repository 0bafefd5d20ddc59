"""Writes a request's images, clips, arrays and bytes to files, leaving only what JSON can hold.

An output struct can say how it is saved, with two class variables:

- `omits_unset`: leave out the optional fields that are None.
- `summary_fields`: the fields to save if the stage is not one of the pipeline's outputs.
"""

import hashlib
import re
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import IO, Any

import numpy as np
from msgspec import Struct, structs
from PIL import Image

from ..stages.options.outputs import MediaOutput, storable
from ..transport.values.audio import Audio, floats
from ..transport.values.media import mp4, wav

SAVED_FILE = re.compile(r".*-[0-9a-f]{10}-[\w-]+-\d+\.(png|mp4|wav|npy|bin)")


def file_stem(words: str, id: str) -> str:
    """Return the start of the names of one request's files.

    The hash of `id` keeps the requests' files apart. The words only help a person to know them."""
    slug = "-".join(re.findall(r"[a-z0-9]+", words.lower()))[:40].strip("-") or "row"
    return f"{slug}-{hashlib.sha256(id.encode()).hexdigest()[:10]}"


@contextmanager
def written_atomically(path: Path) -> Iterator[IO[bytes]]:
    """Open a file that appears at `path` only once it is whole, so that a kill leaves no half."""
    unfinished = path.with_name(f".{path.name}.partial")
    try:
        with unfinished.open("wb") as file:
            yield file
        unfinished.replace(path)
    finally:
        unfinished.unlink(missing_ok=True)


class Saver:
    """Saves the outputs of one request, and collects the files' names and any warnings."""

    def __init__(self, folder: Path, stem: str) -> None:
        self._folder = folder
        self._stem = stem
        self._file_counts = Counter[str]()  # by stage
        self.files: list[str] = []
        self.warnings: list[str] = []
        self.joined: dict[str, list[int]] = {}  # the clips' lengths in each file that joins several

    def store(self, value: Any, stage: str) -> Any:
        """Return `value` as plain data, with a file's name in place of each item that was saved."""
        match value := storable(value):
            case Image.Image():
                return self._write(stage, "png", lambda file: value.save(file, "PNG"))
            case np.ndarray():
                return self._write(stage, "npy", lambda file: np.save(file, value))
            case bytes():
                return self._write(stage, "bin", lambda file: file.write(value))
            case Audio():
                name = self._wav(stage, value.samples, value.wav)
                return name or self.store(value.samples, stage)
            case list() if _is_one_recording(value):
                joined = self.store(Audio.join(value), stage)
                self.joined[joined] = [clip.samples.shape[-1] for clip in value]
                return joined
            case list() | tuple() | set() | frozenset():
                return [self.store(item, stage) for item in value]
            case MediaOutput():
                return self.store(self._save_clips(value, stage), stage)
            case Struct():
                to_dict = _set_fields if getattr(value, "omits_unset", False) else structs.asdict
                return self.store(to_dict(value), stage)
            case dict() if len(set(map(str, value))) == len(value):
                return {str(key): self.store(item, stage) for key, item in value.items()}
            case dict():
                warning = f"stage {stage!r}: a mapping's keys are equal as text; saved as pairs"
                self.warnings += [warning] * (warning not in self.warnings)
                return self.store(list(value.items()), stage)
        return value

    def _save_clips(self, output: MediaOutput, stage: str) -> dict[str, Any]:
        """Save the audio and video whose rate is known, and return the output's fields.

        A clip that is not saved here stays in the fields, to be saved as an array or as frames.
        """
        fields = {
            name: value
            for name, value in structs.asdict(output).items()
            if name in MediaOutput.__struct_fields__ or not _is_empty(value)
        }
        sounds: dict[int, dict[str, Any]] = {}  # the sound track of each video that has one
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
        """Save a WAV file. 16 bits clip samples beyond ±1, so those are saved as an array too."""
        name = self._encode(stage, "wav", encode)
        if name and np.abs(values := floats(samples, "audio")).max(initial=0) > 1:
            exact = self.store(values, stage)
            self.warnings.append(f"stage {stage!r}: {name} is clipped; {exact} has the samples")
        return name

    def _encode(self, stage: str, suffix: str, encode: Callable[[], bytes]) -> str | None:
        """Save what `encode` returns. After a refusal by the encoder, warn and return None."""
        try:
            data = encode()
        except ValueError as refusal:
            self.warnings.append(f"stage {stage!r}: saved as it is, not as {suffix}: {refusal}")
            return None
        return self._write(stage, suffix, lambda file: file.write(data))

    def _write(self, stage: str, suffix: str, write: Callable[[IO[bytes]], object]) -> str:
        name = f"{self._stem}-{stage}-{self._file_counts[stage]}.{suffix}"
        self._file_counts[stage] += 1
        with written_atomically(self._folder / name) as file:
            write(file)
        self.files.append(name)
        return name


def summary_of(output: Any) -> dict[str, Any]:
    """Return the text of an output, which is saved even for a stage that is not an output stage."""
    summary = {"value": output.value} if isinstance(getattr(output, "value", None), str) else {}
    if names := getattr(output, "summary_fields", ()):
        summary |= {name: value for name, value in _set_fields(output).items() if name in names}
    return summary


def _set_fields(output: Struct) -> dict[str, Any]:
    """Return the struct's fields, without the optional ones that are None."""
    required = {field.name for field in structs.fields(output) if field.required}
    return {k: v for k, v in structs.asdict(output).items() if v is not None or k in required}


def _is_empty(value: Any) -> bool:
    return not value if isinstance(value, list | dict) else value is None


def _is_one_recording(items: list[Any]) -> bool:
    """Whether these are clips of one format, as from a stage that spoke sentence by sentence."""
    only_clips = all(isinstance(item, Audio) for item in items)
    return only_clips and len({(clip.sample_rate, clip.channels) for clip in items}) == 1
