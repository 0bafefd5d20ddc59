"""Converts pictures for models and files, and encodes MP4 and WAV. Bad input raises ValueError."""

import base64
import io
from fractions import Fraction
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from .audio import Audio, finite, floats, is_tensor
from .pictures import upright

if TYPE_CHECKING:
    from av import AudioFrame

_PNG_MODES = ("1", "L", "LA", "P", "RGB", "RGBA", "I;16")
# The colour space of FFmpeg's conversion from RGB. A player would guess it from the size.
_BT601 = 6
_AAC_RATE = 48_000  # AAC supports only a few sample rates.


def as_seen(image: Image.Image, background: str = "white") -> Image.Image:
    """Return the picture as a viewer shows it: upright, in 8-bit RGB, on `background`."""
    image = upright(image)
    if image.mode.startswith(("I", "F")):
        image = _in_8_bits(image)
    if not image.has_transparency_data:
        return image if image.mode == "RGB" else image.convert("RGB")
    canvas, layer = Image.new("RGB", image.size, background), image.convert("RGBA")
    canvas.paste(layer, mask=layer)
    return canvas


def as_input(name: str, value: Any) -> Any:
    """Read the pictures in a model's argument `name` as uploads of them are read.

    `value` is a picture, or lists of them at any depth; anything else is returned as it is."""
    if type(value) in (list, tuple):
        return type(value)(as_input(name, part) for part in value)
    if not isinstance(value, Image.Image):
        return value
    seen = as_seen(value, background_for(name))
    return seen.convert("L") if "mask" in name and value.mode in ("1", "L") else seen


def background_for(name: str) -> str:
    """Return the colour for transparent parts. In a mask, black repaints only the strokes."""
    return "black" if "mask" in name else "white"


def _in_8_bits(image: Image.Image) -> Image.Image:
    """Scale 16-bit or float grey, which `convert` would clip at 255."""
    values, white = np.asarray(image), 1 if image.mode == "F" else 65535
    if values.size and not 0 <= values.min() <= values.max() <= white:
        raise ValueError(f"expected a picture of mode {image.mode} with values from 0 to {white}")
    grey = Image.fromarray((values.astype(np.float32) * (255 / white)).round().astype(np.uint8))
    if (clear := image.info.get("transparency")) is not None:
        grey.putalpha(Image.fromarray(values != clear))
    return grey


def as_png_holds(image: Image.Image) -> Image.Image | NDArray[Any]:
    """Return the picture in a mode that PNG stores, or as an array if PNG would lose its values."""
    if image.mode in _PNG_MODES:
        return image
    return np.asarray(image) if image.mode in ("I", "F") else image.convert("RGB")


def as_image(picture: Any) -> Image.Image:
    """Convert an image, or a frame as `mp4` takes them, to an image that PNG can store."""
    if isinstance(picture, Image.Image) and picture.mode in _PNG_MODES:
        return picture
    return Image.fromarray(as_rgb(picture))


def mp4(frames: Any, fps: float, *, audio: Any = None, sample_rate: int | None = None) -> bytes:
    """Encode H.264 in yuv420p, which all browsers play, or in yuv444p if a side is odd.

    `frames` is a list of PIL images, an array of frames x H x W x C, or a tensor of
    frames x C x H x W. Floats run from 0 to 1. `audio` is as `wav` takes it."""
    import av

    if not 0.01 <= fps <= 1000:
        raise ValueError(f"fps: expected a number from 0.01 to 1000, got {fps!r}")
    if (audio is None) != (sample_rate is None):
        raise ValueError("audio and sample_rate go together")
    if not len(frames):
        raise ValueError("the video has no frames")
    file, shape = io.BytesIO(), as_rgb(frames[0]).shape
    try:
        with av.open(file, "w", format="mp4") as container:
            rate = Fraction(float(fps)).limit_denominator(1001)
            video = container.add_stream("libx264", rate, {"crf": "18"})
            video.height, video.width = shape[:2]
            video.pix_fmt = "yuv444p" if video.height % 2 or video.width % 2 else "yuv420p"
            video.codec_context.colorspace = _BT601
            if sample_rate is not None:
                clip = audio_frame(_clip(audio, sample_rate))
                sound = container.add_stream("aac", _AAC_RATE, layout=clip.layout.name)
                container.mux(sound.encode(clip) + sound.encode())
            for pixels in map(as_rgb, frames):
                if pixels.shape != shape:
                    raise ValueError("the video's frames differ in size")
                frame = av.VideoFrame.from_ndarray(np.ascontiguousarray(pixels), "rgb24")
                container.mux(video.encode(frame))
            container.mux(video.encode())
    except av.FFmpegError as error:
        raise ValueError(f"the video cannot be encoded: {error}") from error
    return file.getvalue()


def wav(samples: Any, sample_rate: int) -> bytes:
    """Encode 16-bit PCM from an array or tensor, 1-D or channels x samples, clipped to ±1."""
    return _clip(samples, sample_rate).wav()


def audio_frame(clip: Audio) -> "AudioFrame":
    """Return a whole clip as one frame for FFmpeg's encoders."""
    import av

    pcm = clip.pcm()
    frame = av.AudioFrame.from_ndarray(pcm.reshape(1, -1), "s16", f"{pcm.shape[1]}c")
    frame.sample_rate, frame.pts = clip.sample_rate, 0
    return frame


def _clip(samples: Any, sample_rate: int) -> Audio:
    clip = Audio(samples, sample_rate)
    if not clip.seconds:
        raise ValueError("the audio has no samples")
    return clip


def as_rgb(frame: Any) -> NDArray[np.uint8]:
    """Return a frame as height x width x 3 bytes."""
    if isinstance(frame, Image.Image):
        frame = np.asarray(as_seen(frame))
    shape = tuple(np.shape(frame))
    channels = 0 if is_tensor(frame) else 2
    if len(shape) != 3 or shape[channels] not in (1, 3, 4) or 0 in shape:
        raise ValueError(f"a frame of shape {shape} is not a picture")
    if getattr(frame, "dtype", None) != np.uint8:
        frame = (finite(floats(frame, "video"), "video").clip(0, 1) * 255).round().astype(np.uint8)
    pixels = np.moveaxis(frame, channels, 2)[..., :3]
    return np.broadcast_to(pixels, (*pixels.shape[:2], 3))


def data_url(kind: str, data: bytes) -> str:
    return f"data:{kind};base64,{base64.b64encode(data).decode()}"
