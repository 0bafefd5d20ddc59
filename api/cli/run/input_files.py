"""A request's input files: checked before any model loads, and decoded when their row runs."""

import hashlib
import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from msgspec import Struct
from PIL import Image, UnidentifiedImageError

from ...transport.errors import InvalidRequest
from ...transport.values.audio import Audio
from ...transport.values.media import as_seen, background_for
from ...transport.values.recordings import frames

T = TypeVar("T")
Paths = dict[str, str | list[str]]


class Picture(Struct, frozen=True):
    """An input file: a picture, or else a sound."""

    path: str
    digest: str  # of the file's content
    is_sound: bool = False

    def load(self, background: str) -> Image.Image | Audio:
        """A picture is as a viewer shows it: upright, in 8-bit RGB."""
        if checked(self.path) != self:
            raise InvalidRequest(f"{self.path}: it has changed since the run began")
        if self.is_sound:
            with _refusing(self.path):
                return Audio.read(self.path)
        with _refusing(self.path), Image.open(self.path) as saved:
            return as_seen(saved, background)


Pictures = dict[str, Picture | list[Picture]]


def checked(path: str) -> Picture:
    if not os.path.isfile(path):  # a pipe could be read only once
        raise InvalidRequest(f"{path}: {'not a' if os.path.exists(path) else 'no such'} file")
    with _refusing(path), open(path, "rb") as file:
        return Picture(path, hashlib.file_digest(file, "sha256").hexdigest(), _is_sound(path))


def _is_sound(path: str) -> bool:
    """By the start of its content, whatever its name. Refuses a file that is neither kind."""
    with suppress(UnidentifiedImageError), Image.open(path):
        return False
    with suppress(ValueError):
        return next(frames(path)) is not None
    raise ValueError("not an image that Pillow reads, or audio; save it as PNG or WAV")


def find(given: Paths, folder: Path, place: str) -> Pictures:
    def one(path: str) -> Picture:
        return checked(str((folder / os.path.expanduser(path)).absolute()))

    try:
        if empty := [name for name, path in given.items() if not path]:
            raise InvalidRequest(f"{empty[0]!r} has no path")
        return each(given, one)
    except InvalidRequest as error:
        raise InvalidRequest(f"{place}: {error}") from None


def from_flags(flags: list[str]) -> Pictures:
    """`--file NAME=PATH`. A name that is given again makes a list."""
    lists: dict[str, list[str]] = {}
    for flag in flags:
        name, _, path = flag.partition("=")
        if not name or not path:
            raise InvalidRequest(f"--file {flag}: expected NAME=PATH, as in image=photo.png")
        lists.setdefault(name, []).append(path)
    given: Paths = {name: some if len(some) > 1 else some[0] for name, some in lists.items()}
    return find(given, Path(), "--file")


def load(pictures: Pictures) -> dict[str, Any]:
    loaded: dict[str, Any] = {}
    for name, value in pictures.items():
        loaded |= each({name: value}, partial(Picture.load, background=background_for(name)))
    return loaded


def paths(pictures: Pictures) -> Paths:
    return each(pictures, lambda picture: picture.path)


def each(files: Mapping[str, Any], change: Callable[[Any], T]) -> dict[str, T | list[T]]:
    return {
        name: [*map(change, value)] if isinstance(value, list) else change(value)
        for name, value in files.items()
    }


@contextmanager
def _refusing(path: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # Pillow's decoders raise many kinds
        raise InvalidRequest(f"{path}: {getattr(error, 'strerror', None) or error}") from None
