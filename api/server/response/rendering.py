"""Encodes stage outputs as JSON and as image files."""

import io
from collections import Counter
from collections.abc import Callable
from typing import Any, TypeVar

import anyio.to_thread
import numpy as np
from msgspec import Struct, structs
from PIL import Image

from ...stages.options.outputs import MediaOutput, storable
from ...transport.errors import StageError
from ...transport.values.audio import Audio
from ...transport.values.media import as_image, as_seen, data_url
from ...transport.values.references import dereference

T = TypeVar("T")
_SCALARS = (str, int, float, type(None))
_LIGHT_VALUES = 4096


async def encode_in_thread(encode: Callable[..., T], *arguments: Any) -> T:
    """Encode without holding up other calls. A value that cannot be encoded is a StageError."""
    try:
        return await anyio.to_thread.run_sync(encode, *arguments)
    except ValueError as error:
        raise StageError(f"an output cannot be encoded: {error}") from error


def image_file(picture: Any, format: str = "png", quality: int | None = None) -> bytes:
    image, file = as_image(dereference(picture)), io.BytesIO()
    if format == "png":  # Level 1 takes a quarter of the time, for a few percent more bytes.
        image.save(file, "PNG", compress_level=1)
    else:
        keeps_alpha = format == "webp" and image.has_transparency_data
        image = image.convert("RGBA") if keeps_alpha else as_seen(image)
        image.save(file, format, quality=95 if quality is None else quality)
    return file.getvalue()


async def as_json(value: Any) -> Any:
    """Convert a value to plain data, with {"$image": URL} and the like for what JSON lacks."""
    if _is_light(value):
        return _plain(value)
    return await encode_in_thread(lambda: _plain(dereference(value)))


def _is_light(value: Any) -> bool:
    """Whether the value is a little plain data, which is not worth a thread."""
    items = [value]
    for item in items:
        if isinstance(item, _SCALARS):
            continue
        inner = structs.astuple(item) if isinstance(item, Struct) else item
        if not isinstance(inner, (list, tuple, dict)) or len(items) + len(inner) > _LIGHT_VALUES:
            return False
        items += inner.values() if isinstance(inner, dict) else inner
    return True


def _plain(value: Any) -> Any:
    if isinstance(value, _SCALARS):
        return storable(value) if isinstance(value, float) else value
    if isinstance(value, Struct):
        fields = structs.asdict(value)
        if isinstance(value, MediaOutput) and value.audio and value.sample_rate:
            fields["audio"] = [Audio(clip, value.sample_rate) for clip in value.audio]
        if isinstance(value, MediaOutput) and value.video and value.fps:
            videos = map(value.mp4, range(len(value.video)))
            fields["video"] = [{"$video": data_url("video/mp4", video)} for video in videos]
        return {k: _plain(v) for k, v in fields.items() if v is not None or k == "value"}
    if isinstance(value, dict):
        named = {str(key): _plain(item) for key, item in value.items()}
        if len(named) < len(value):
            [(key, _)] = Counter(map(str, value)).most_common(1)
            raise StageError(f"an output cannot be encoded: two keys are both {key!r} in JSON")
        return named
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    match value := storable(value):
        case Image.Image():
            return {"$image": data_url("image/png", image_file(value))}
        case Audio():
            return {"$audio": data_url("audio/wav", value.wav())}
        case np.ndarray():
            np.save(file := io.BytesIO(), value)
            return {"$array": data_url("application/x-npy", file.getvalue()), "shape": value.shape}
        case bytes():
            return {"$bytes": data_url("application/octet-stream", value)}
    return value
