"""Stages' outputs as JSON and as files. Encoding takes a thread, so that nothing waits for it."""

import base64
import io
import math
from collections import Counter
from collections.abc import Callable
from pathlib import PurePath
from typing import Any, TypeVar

import anyio.to_thread
import numpy as np
from msgspec import Struct, structs
from PIL import Image

from ...stages.types.diffusion import DiffusionOutput
from ...transport.errors import StageError
from ...transport.values.audio import Audio, is_tensor
from ...transport.values.media import as_image, as_png_holds, as_seen
from ...transport.values.references import opened

T = TypeVar("T")
_SCALARS = (str, int, float, type(None))
_LIGHT_VALUES = 4096
IMAGE_FORMATS = ("png", "jpeg", "webp")


async def off_loop(work: Callable[[], T]) -> T:
    try:
        return await anyio.to_thread.run_sync(work)
    except ValueError as error:
        raise StageError(f"an output cannot be encoded: {error}") from error


def b64(data: bytes) -> str:
    return base64.b64encode(data).decode()


def data_url(kind: str, data: bytes) -> str:
    return f"data:{kind};base64,{b64(data)}"


def image_file(picture: Any, format: str = "png", quality: int | None = None) -> bytes:
    image, file = as_image(opened(picture)), io.BytesIO()
    if format == "png":  # a quarter of the default level's time, for a few percent more bytes
        image.save(file, "PNG", compress_level=1)
    else:
        keeps_alpha = format == "webp" and image.has_transparency_data
        image = image.convert("RGBA") if keeps_alpha else as_seen(image)
        image.save(file, format, quality=95 if quality is None else quality)
    return file.getvalue()


async def as_json(value: Any) -> Any:
    return _plain(value) if _is_light(value) else await off_loop(lambda: _plain(opened(value)))


def _is_light(value: Any) -> bool:
    """Whether the value is a little plain data, which is not worth a thread."""
    parts = [value]
    for part in parts:
        if isinstance(part, _SCALARS):
            continue
        inner = structs.astuple(part) if isinstance(part, Struct) else part
        if not isinstance(inner, (list, tuple, dict)) or len(parts) + len(inner) > _LIGHT_VALUES:
            return False
        parts += inner.values() if isinstance(inner, dict) else inner
    return True


def _plain(value: Any) -> Any:
    if isinstance(value, _SCALARS):
        lacking = isinstance(value, float) and not math.isfinite(value)  # JSON would have null
        return {"$float": str(value)} if lacking else value
    if isinstance(value, Struct):
        fields = structs.asdict(value) | (
            _clips(value) if isinstance(value, DiffusionOutput) else {}
        )
        return {k: _plain(v) for k, v in fields.items() if v is not None or k == "value"}
    if isinstance(value, dict):
        named = {str(key): _plain(part) for key, part in value.items()}
        if len(named) < len(value):
            [(key, _)] = Counter(map(str, value)).most_common(1)
            raise StageError(f"an output cannot be encoded: two keys are both {key!r} in JSON")
        return named
    if isinstance(value, list | tuple):
        return [_plain(part) for part in value]
    if isinstance(value, Image.Image) and isinstance(value := as_png_holds(value), Image.Image):
        return {"$image": data_url("image/png", image_file(value))}
    if isinstance(value, Audio):
        return {"$audio": data_url("audio/wav", value.wav())}
    if is_tensor(value):
        value = (value.float() if "bfloat" in str(value.dtype) else value).numpy()
    if isinstance(value, np.ndarray):
        np.save(file := io.BytesIO(), value)
        return {"$array": data_url("application/x-npy", file.getvalue()), "shape": value.shape}
    if isinstance(value, bytes):
        return {"$bytes": data_url("application/octet-stream", value)}
    return bytes(value).decode(errors="replace") if isinstance(value, PurePath) else value


def _clips(output: DiffusionOutput) -> dict[str, Any]:
    clips: dict[str, Any] = {}
    if output.audio and output.sample_rate:
        clips["audio"] = [Audio(clip, output.sample_rate) for clip in output.audio]
    if output.video and output.fps:
        videos = map(output.mp4, range(len(output.video)))
        clips["video"] = [{"$video": data_url("video/mp4", video)} for video in videos]
    return clips
