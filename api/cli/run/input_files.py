"""A row's input files, which are checked before any model loads and decoded when the row runs."""

import hashlib
import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from msgspec import Struct
from PIL import Image, UnidentifiedImageError

from ...transport.errors import InvalidRequest
from ...transport.values.audio import Audio
from ...transport.values.media import as_seen, background_for
from ...transport.values.recordings import frames
from ...transport.values.videos import is_video


class InputFile(Struct, frozen=True):
    """A picture, sound or video on disk, with a hash of its content when it was checked."""

    path: str
    digest: str
    is_sound: bool
    is_video: bool = False  # A video with a sound track is both.


class NotMedia(InvalidRequest):
    """A file that can be read, but is not a picture, a sound or a video."""


# Both map an input's name to one file, or to a list of files.
InputFiles = dict[str, InputFile | list[InputFile]]
Paths = dict[str, str | list[str]]


@contextmanager
def refused_at(location: object) -> Iterator[None]:
    """Turn any error in the block into an InvalidRequest whose message starts with `location`."""
    try:
        yield
    except Exception as error:  # Pillow's decoders raise many kinds
        raise InvalidRequest(f"{location}: {getattr(error, 'strerror', None) or error}") from None


def map_files(change: Callable[[str, Any], Any], files: Mapping[str, Any]) -> dict[str, Any]:
    """Replace each file by `change(input's name, file)`, keeping lists as lists."""
    return {
        name: [change(name, f) for f in value] if isinstance(value, list) else change(name, value)
        for name, value in files.items()
    }


def from_flags(flags: list[str]) -> InputFiles:
    """Check the files of `--file NAME=PATH` flags. A name that is given again makes a list."""
    lists: dict[str, list[str]] = {}
    for flag in flags:
        name, _, path = flag.partition("=")
        if not name or not path:
            raise InvalidRequest(f"--file {flag}: expected NAME=PATH, as in image=photo.png")
        lists.setdefault(name, []).append(path)
    with refused_at("--file"):
        return find({name: some if some[1:] else some[0] for name, some in lists.items()}, Path())


def find(given: Paths, folder: Path) -> InputFiles:
    """Check the files at the `given` paths, which start from `folder` or from `~`."""
    if empty := [name for name, path in given.items() if not path]:
        raise InvalidRequest(f"{empty[0]!r} has no path")
    return map_files(lambda _, path: check((folder / os.path.expanduser(path)).absolute()), given)


def check(path: Path) -> InputFile:
    """Hash the file, and find out whether it is a picture, a sound or a video."""
    with refused_at(path):
        if not os.path.isfile(path):  # a pipe could be read only once
            raise ValueError("not a file" if os.path.exists(path) else "no such file")
        with path.open("rb") as file:
            digest = hashlib.file_digest(file, "sha256").hexdigest()
        # The start of the content tells the kind, whatever the file's name.
        with suppress(UnidentifiedImageError), Image.open(path):
            return InputFile(str(path), digest, is_sound=False)
        with suppress(ValueError):
            next(frames(str(path)))
            return InputFile(str(path), digest, is_sound=True, is_video=is_video(path))
        if is_video(path):
            return InputFile(str(path), digest, is_sound=False, is_video=True)
    advice = "save it as PNG, WAV or MP4"
    raise NotMedia(f"{path}: not an image that Pillow reads, or audio or video; {advice}")


def decode(name: str, file: InputFile) -> Image.Image | Audio | bytes:
    """Decode a file for the input `name`. A picture comes upright and in 8-bit RGB.

    An input with `video` in its name gets a video file's bytes, and any other gets its sound."""
    if check(Path(file.path)) != file:
        raise InvalidRequest(f"{file.path}: the file has changed since the run began")
    with refused_at(file.path):
        if file.is_video and "video" in name:
            return Path(file.path).read_bytes()
        if file.is_sound or file.is_video:
            return Audio.read(file.path)
        with Image.open(file.path) as saved:
            return as_seen(saved, background_for(name))


def load(files: InputFiles) -> dict[str, Any]:
    return map_files(decode, files)
