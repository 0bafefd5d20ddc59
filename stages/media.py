"""Pictures as files hold them, video as mp4 and audio as wav. What cannot be is a ValueError."""

import io
from fractions import Fraction
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from ..transport.audio import Audio, finite, floats, is_tensor

if TYPE_CHECKING:
    from av import AudioFrame

_PNG_MODES = ("1", "L", "LA", "P", "RGB", "RGBA", "I;16")
_BT601 = 6  # what the conversion from RGB uses; untold, a player guesses from the size
_AAC_RATE = 48_000  # AAC has only a few rates


def as_seen(image: Image.Image, background: str) -> Image.Image:
    """As a viewer shows it, in 8-bit RGB."""
    if image.mode.startswith(("I", "F")):  # `convert` would clip these at 255
        white = 1 if image.mode == "F" else 65535
        grey = np.asarray(image) / white
        if not 0 <= grey.min() <= grey.max() <= 1:
            raise ValueError(f"expected values from 0 to {white}")
        image = Image.fromarray((grey * 255).round().astype(np.uint8))
    canvas = Image.new("RGBA", image.size, background)
    return Image.alpha_composite(canvas, image.convert("RGBA")).convert("RGB")


def as_png_holds(image: Image.Image) -> Image.Image | NDArray[Any]:
    """An array, where PNG would lose its values."""
    if image.mode in _PNG_MODES:
        return image
    return np.asarray(image) if image.mode in ("I", "F") else image.convert("RGB")


def as_image(picture: Any) -> Image.Image:
    """From an image, or a frame as `mp4` takes them."""
    if isinstance(picture, Image.Image) and picture.mode in _PNG_MODES:
        return picture
    return Image.fromarray(_rgb(picture))


def mp4(frames: Any, fps: float, *, audio: Any = None, sample_rate: int | None = None) -> bytes:
    """H.264 in yuv420p, which browsers play. It needs even sides, so an odd one repeats its edge.

    `frames` is a list of PIL images, an array of frames x H x W x C, or a tensor of
    frames x C x H x W. Floats run from 0 to 1. `audio` is as `wav` takes it."""
    import av

    if not 0.01 <= fps <= 1000:
        raise ValueError(f"fps: expected a number from 0.01 to 1000, got {fps!r}")
    if (audio is None) != (sample_rate is None):
        raise ValueError("audio and sample_rate go together")
    if not len(frames):
        raise ValueError("the video has no frames")
    file, shape = io.BytesIO(), _rgb(frames[0]).shape
    try:
        with av.open(file, "w", format="mp4") as container:
            rate = Fraction(float(fps)).limit_denominator(1001)
            video = container.add_stream("libx264", rate, {"crf": "18"})
            video.height, video.width = (side + side % 2 for side in shape[:2])
            video.pix_fmt = "yuv420p"
            video.codec_context.colorspace = _BT601
            if sample_rate is not None:
                clip = audio_frame(_clip(audio, sample_rate))
                sound = container.add_stream("aac", _AAC_RATE, layout=clip.layout.name)
                container.mux(sound.encode(clip) + sound.encode())
            for pixels in map(_rgb, frames):
                if pixels.shape != shape:
                    raise ValueError("the video's frames differ in size")
                even = np.pad(pixels, [(0, shape[0] % 2), (0, shape[1] % 2), (0, 0)], "edge")
                container.mux(video.encode(av.VideoFrame.from_ndarray(even, "rgb24")))
            container.mux(video.encode())
    except av.FFmpegError as error:
        raise ValueError(f"the video cannot be encoded: {error}") from error
    return file.getvalue()


def wav(samples: Any, sample_rate: int) -> bytes:
    """16-bit PCM. `samples` is an array or tensor, 1-D or channels x samples, clipped to ±1."""
    return _clip(samples, sample_rate).wav()


def audio_frame(clip: Audio) -> "AudioFrame":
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


def _rgb(frame: Any) -> NDArray[np.uint8]:
    if isinstance(frame, Image.Image):
        frame = np.asarray(frame.convert("RGB"))
    shape = tuple(np.shape(frame))
    channels = 0 if is_tensor(frame) else 2
    if len(shape) != 3 or shape[channels] not in (1, 3, 4) or 0 in shape:
        raise ValueError(f"a frame of shape {shape} is not a picture")
    if getattr(frame, "dtype", None) != np.uint8:
        frame = (finite(floats(frame, "video"), "video").clip(0, 1) * 255).round().astype(np.uint8)
    pixels = np.moveaxis(frame, channels, 2)[..., :3]
    return np.broadcast_to(pixels, (*pixels.shape[:2], 3))
