"""Fetches and decodes the pictures, sounds, arrays and bytes that one call brings."""

import base64
import io
import os
import posixpath
from collections.abc import Callable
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
from ..errors import invalid

T = TypeVar("T")
FETCH_S = 30
# One request's files may decode to the larger of FREE_BYTES and MAX_EXPANSION times their size.
FREE_BYTES, MAX_EXPANSION = 256 * 2**20, 1000
# `max_audio_seconds` bounds memory as if all sound were 48 kHz stereo.
_SAMPLES_A_SECOND = 2 * 48_000
_FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "AVIF", "BMP", "TIFF")
_FROM_URL_SAFE = bytes.maketrans(b"-_", b"+/")
_TAGS = ("$image", "$audio", "$bytes", "$array")


class Uploads:
    """Decodes one call's files, and holds all of them together to the limits.

    A `source` is an uploaded file's bytes, or a URL. `field` names it in error messages.
    """

    def __init__(self, options: ServeOptions) -> None:
        self._options = options
        self._pixels = self._samples = self._array_bytes = self._file_bytes = self._fetched = 0
        self._seconds = 0.0

    @property
    def decoded_bytes(self) -> int:
        """Roughly the memory that the files decoded so far take."""
        return 4 * (self._pixels + self._samples) + self._array_bytes

    async def image(self, field: str, source: Any) -> Image.Image:
        background = background_for(field)
        return await self._decoded(field, source, lambda d: as_seen(self._open(d), background))

    async def with_mask(self, field: str, source: Any) -> tuple[Image.Image, Image.Image | None]:
        """Decode a picture. If it has transparent areas, also make a mask that is white there."""

        def decode(data: bytes) -> tuple[Image.Image, Image.Image | None]:
            image = self._open(data)
            holes = ImageOps.invert(image.convert("RGBA").getchannel("A"))
            return as_seen(image, "white"), holes.convert("RGB") if holes.getbbox() else None

        return await self._decoded(field, source, decode)

    async def audio(self, field: str, source: Any) -> Audio:
        def decode(data: bytes) -> Audio:
            seconds = self._options.max_audio_seconds
            most = max(seconds * _SAMPLES_A_SECOND, FREE_BYTES // 4)
            samples = min(self._allowance(data) // 4, most - self._samples)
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

    def _allowance(self, data: bytes) -> int:
        """Count one more file, and return the bytes that it may decode to."""
        self._file_bytes += len(data)
        allowed = max(FREE_BYTES, MAX_EXPANSION * self._file_bytes)
        return allowed - 4 * (self._pixels + self._samples)

    def _open(self, data: bytes) -> Image.Image:
        try:
            image = Image.open(io.BytesIO(data), formats=_FORMATS)
        except UnidentifiedImageError:
            raise ValueError(f"it is not a picture; supported: {', '.join(_FORMATS)}") from None
        allowance, pixels = self._allowance(data), image.width * image.height
        self._pixels += pixels
        if self._pixels > (limit := self._options.max_input_pixels):
            raise ValueError(f"{self._pixels} pixels are over max_input_pixels, {limit}")
        if 4 * pixels > allowance:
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
                source = await self._fetch(source)
            return await anyio.to_thread.run_sync(lambda: decode(_content(source)))
        except Exception as error:  # Decoders raise many kinds of error.
            problem = getattr(error, "strerror", None) or str(error) or type(error).__name__
            raise invalid(field, problem) from None

    async def _fetch(self, url: str) -> bytes:
        """Read a URL under `serve.allow_media_from`. All URLs together may hold `max_body`."""
        allowed, limit = self._options.allow_media_from, int(self._options.max_body)
        data = bytearray()
        if path := _file_in(url, allowed):
            async with await anyio.open_file(path, "rb") as file:
                data += await file.read(limit - self._fetched + 1)
        elif any(_is_under(url, prefix) for prefix in allowed):
            with anyio.fail_after(FETCH_S):
                async with httpx2.AsyncClient() as client, client.stream("GET", url) as response:
                    if response.status_code != 200:  # A redirect could lead anywhere.
                        raise ValueError(f"its server answered {response.status_code}")
                    async for chunk in response.aiter_bytes():
                        data += chunk
                        if self._fetched + len(data) > limit:
                            break
        else:
            raise ValueError("expected a `data:` URL, or one under `serve.allow_media_from`")
        self._fetched += len(data)
        if self._fetched > limit:
            raise ValueError(f"what its URLs hold is over max_body, {limit} bytes")
        return bytes(data)


def find_tagged(*containers: Any, field: str = "") -> list[tuple[Any, Any, str, str]]:
    """Find each {"$image": URL} and the like, at any depth.

    Each result has the container, the key in it, the name of the field, and the tag.
    """
    found = []
    for container in containers:
        for key, item in container.items() if isinstance(container, dict) else enumerate(container):
            name = key if isinstance(key, str) else field
            if type(item) is dict and not item.keys().isdisjoint(_TAGS):
                found.append((container, key, name, next(tag for tag in _TAGS if tag in item)))
            elif type(item) in (dict, list):
                found += find_tagged(item, field=name)
    return found


def _content(source: str | bytes) -> bytes:
    """Return an upload's bytes, or those of a `data:` URL in either base64 alphabet."""
    if isinstance(source, bytes):
        return source
    _, marked, data = source.partition(";base64,")
    if not marked:
        raise ValueError("expected data:TYPE;base64,…")
    # Without `validate`, the decoder drops unknown characters and shifts all that follows.
    letters = data.encode().translate(_FROM_URL_SAFE, b" \t\r\n").rstrip(b"=")
    return base64.b64decode(letters + b"=" * (-len(letters) % 4), validate=True)


def _array(data: bytes) -> Any:
    return np.lib.format.read_array(io.BytesIO(data), allow_pickle=False)


def _file_in(url: str, allowed: list[str]) -> str | None:
    """Return the file that a URL names, if it is inside an allowed folder once links resolve."""
    if not url.startswith("file:///"):
        return None
    path = os.path.realpath(unquote(urlsplit(url).path))
    inside = any(os.path.isabs(p) and os.path.commonpath([p, path]) == p for p in allowed)
    return path if inside and os.path.isfile(path) else None


def _is_under(url: str, prefix: str) -> bool:
    """Whether a URL lies under a prefix, as parsed by the library that will fetch it."""
    if os.path.isabs(prefix) or not url.startswith("http"):
        return False
    asked, allowed = httpx2.URL(url), httpx2.URL(prefix)
    path = posixpath.normpath(asked.path.replace("\\", "/")).rstrip("/") + "/"
    same_server = (asked.scheme, asked.netloc) == (allowed.scheme, allowed.netloc)
    return same_server and path.startswith(allowed.path.rstrip("/") + "/")
