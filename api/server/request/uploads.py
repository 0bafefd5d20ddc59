"""The pictures, sounds and arrays that one request brings: from where, and how large."""

import base64
import io
import os
import posixpath
from collections.abc import Callable, Iterator
from typing import Any, TypeVar
from urllib.parse import unquote, urlsplit

import anyio
import anyio.to_thread
import httpx2
import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

from ...stages.options.serving import ServeOptions
from ...transport.values.audio import Audio
from ...transport.values.media import as_seen, background_for
from ...transport.values.pictures import upright
from ..errors import Refusal, invalid

T = TypeVar("T")
FETCH_S = 30
# One request's files may decode to the larger of FREE_BYTES and MAX_EXPANSION times their size.
FREE_BYTES, MAX_EXPANSION = 256 * 2**20, 1000
_SAMPLES_A_SECOND = 2 * 48_000  # `max_audio_seconds` bounds memory as if all sound were like this
_FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "AVIF", "BMP", "TIFF")
_FROM_URL_SAFE = bytes.maketrans(b"-_", b"+/")
_TAGS = ("$image", "$audio", "$bytes", "$array")


class Intake:
    """The limits are of all its files together. A source is an upload's bytes, or a URL."""

    def __init__(self, options: ServeOptions) -> None:
        self._options = options
        self._pixels = self._samples = self._array_bytes = self._file_bytes = self._fetched = 0
        self._seconds = 0.0

    @property
    def decoded_bytes(self) -> int:
        """About what its files have decoded to so far."""
        return 4 * (self._pixels + self._samples) + self._array_bytes

    async def image(self, field: str, source: Any) -> Image.Image:
        background = background_for(field)
        return await self._decoded(field, source, lambda d: as_seen(self._open(d), background))

    async def cut_out(self, field: str, source: Any) -> tuple[Image.Image, Image.Image | None]:
        """A picture, and if it has transparent parts, a mask that is white there."""

        def decode(data: bytes) -> tuple[Image.Image, Image.Image | None]:
            image = self._open(data)
            holes = ImageOps.invert(image.convert("RGBA").getchannel("A"))
            return as_seen(image, "white"), holes.convert("RGB") if holes.getbbox() else None

        return await self._decoded(field, source, decode)

    async def audio(self, field: str, source: Any) -> Audio:
        def decode(data: bytes) -> Audio:
            seconds = self._options.max_audio_seconds
            most = max(seconds * _SAMPLES_A_SECOND, FREE_BYTES // 4)
            samples = min(self._room(data) // 4, most - self._samples)
            clip = Audio.read(data, seconds - self._seconds, samples)
            self._seconds += clip.seconds
            self._samples += clip.samples.size
            return clip

        return await self._decoded(field, source, decode)

    async def value(self, field: str, tag: str, source: Any) -> Any:
        """Decode {tag: source}."""
        if tag in ("$image", "$audio"):
            return await (self.image if tag == "$image" else self.audio)(field, source)
        value = await self._decoded(field, source, bytes if tag == "$bytes" else _array)
        self._array_bytes += getattr(value, "nbytes", 0)
        return value

    def _room(self, data: bytes) -> int:
        """Count one more file, and return the bytes that it may decode to."""
        self._file_bytes += len(data)
        allowed = max(FREE_BYTES, MAX_EXPANSION * self._file_bytes)
        return allowed - 4 * (self._pixels + self._samples)

    def _open(self, data: bytes) -> Image.Image:
        try:
            image = Image.open(io.BytesIO(data), formats=_FORMATS)
        except UnidentifiedImageError:
            raise ValueError(f"it is not a picture; supported: {', '.join(_FORMATS)}") from None
        room, pixels = self._room(data), image.width * image.height
        self._pixels += pixels
        if self._pixels > (limit := self._options.max_input_pixels):
            raise ValueError(f"{self._pixels} pixels are over max_input_pixels, {limit}")
        if 4 * pixels > room:
            raise ValueError(
                f"at {image.width}x{image.height}, the request's files would decode to over "
                f"{FREE_BYTES >> 20} MiB, and to over {MAX_EXPANSION} times their size"
            )
        return upright(image)

    async def _decoded(self, field: str, source: Any, decode: Callable[[bytes], T]) -> T:
        if not isinstance(source, str | bytes):
            raise invalid(field, "expected a file or a `data:` URL")
        try:
            if isinstance(source, str) and not source.startswith("data:"):
                source = await self._fetch(field, source)
            return await anyio.to_thread.run_sync(lambda: decode(_content(source)))
        except Refusal:
            raise
        except Exception as error:  # decoders raise many kinds
            problem = getattr(error, "strerror", None) or str(error) or type(error).__name__
            raise invalid(field, problem) from None

    async def _fetch(self, field: str, url: str) -> bytes:
        places, limit = self._options.allow_media_from, int(self._options.max_body)
        data = bytearray()
        if path := _file_in(url, places):
            async with await anyio.open_file(path, "rb") as file:
                data += await file.read(limit - self._fetched + 1)
        elif any(_is_under(url, place) for place in places):
            with anyio.fail_after(FETCH_S):
                async with httpx2.AsyncClient() as client, client.stream("GET", url) as response:
                    if response.status_code != 200:  # a redirect could lead anywhere
                        raise ValueError(f"its server answered {response.status_code}")
                    async for piece in response.aiter_bytes():
                        data += piece
                        if self._fetched + len(data) > limit:
                            break
        else:
            raise invalid(field, "expected a `data:` URL, or one under `serve.allow_media_from`")
        self._fetched += len(data)
        if self._fetched > limit:
            raise ValueError(f"what its URLs hold is over max_body, {limit} bytes")
        return bytes(data)


Tagged = tuple[Any, Any, str, str]  # a container, a key in it, the field's name, and the tag


def tagged(fields: dict[str, Any], params: dict[str, dict[str, Any]]) -> list[Tagged]:
    """Find each {"$image": URL} and its like, at any depth."""
    return [found for each in (fields, *params.values()) for found in _tagged(each, "")]


def _tagged(holder: dict[str, Any] | list[Any], field: str) -> Iterator[Tagged]:
    for key, part in holder.items() if isinstance(holder, dict) else enumerate(holder):
        if type(part) in (dict, list):
            name = key if isinstance(key, str) else field
            if type(part) is dict and not part.keys().isdisjoint(_TAGS):
                yield holder, key, name, next(tag for tag in _TAGS if tag in part)
            else:
                yield from _tagged(part, name)


def _content(source: str | bytes) -> bytes:
    if isinstance(source, bytes):
        return source
    _, marked, data = source.partition(";base64,")
    if not marked:
        raise ValueError("expected data:TYPE;base64,…")
    # Unless it validates, the decoder drops what it does not know, and shifts all that follows.
    letters = data.encode().translate(_FROM_URL_SAFE, b" \t\r\n").rstrip(b"=")
    return base64.b64decode(letters + b"=" * (-len(letters) % 4), validate=True)


def _array(data: bytes) -> Any:
    return np.lib.format.read_array(io.BytesIO(data), allow_pickle=False)


def _file_in(url: str, places: list[str]) -> str | None:
    if not url.startswith("file:///"):
        return None
    path = os.path.realpath(unquote(urlsplit(url).path))
    inside = any(os.path.isabs(p) and os.path.commonpath([p, path]) == p for p in places)
    return path if inside and os.path.isfile(path) else None


def _is_under(url: str, place: str) -> bool:
    """Parsed by the library that will fetch it."""
    if os.path.isabs(place) or not url.startswith("http"):
        return False
    asked, allowed = httpx2.URL(url), httpx2.URL(place)
    path = posixpath.normpath(asked.path.replace("\\", "/")).rstrip("/") + "/"
    same_server = (asked.scheme, asked.netloc) == (allowed.scheme, allowed.netloc)
    return same_server and path.startswith(allowed.path.rstrip("/") + "/")
