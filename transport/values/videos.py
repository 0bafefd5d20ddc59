"""Decodes chosen frames of a video file with FFmpeg. Bad input raises ValueError."""

import math
from bisect import bisect
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .recordings import Content, Source, opened

MAX_SECONDS = 3600
MAX_FRAME_PIXELS = 2**25  # A little over 8K.
MAX_PIXELS = 2**27  # In the chosen frames together: 64 frames of 1080p. More are scaled down.


class VideoFile:
    """The first video track of a file. Opening one indexes its frames, and decodes none."""

    def __init__(self, content: Content) -> None:
        self._content = content
        with _track(content) as stream:
            packets = (each for each in stream.container.demux(stream) if each.size)
            found = [(p.pts, p.is_keyframe) for p in packets if not p.is_discard]
            self.fps = float(stream.average_rate or stream.guessed_rate or 0)
            self.width, self.height = stream.width, stream.height
        if not (found and self.fps and self.width) or any(time is None for time, _ in found):
            raise ValueError("it has no frames with timestamps; convert it to MP4")
        self._times = sorted(time for time, _ in found)
        self._keyframes = sorted(time for time, is_key in found if is_key)
        if len(self) > MAX_SECONDS * self.fps:
            raise ValueError(f"it is longer than the limit of {MAX_SECONDS} s")
        if self.width * self.height > MAX_FRAME_PIXELS:
            raise ValueError(f"its frames are over the limit of {MAX_FRAME_PIXELS:,} pixels")

    def __len__(self) -> int:
        return len(self._times)

    def frames(self, indices: Sequence[int]) -> NDArray[np.uint8]:
        """Return these frames, upright, as frames x height x width x RGB."""
        scale = min(1, math.sqrt(MAX_PIXELS / (len(indices) * self.width * self.height)))
        size = {"width": math.ceil(self.width * scale), "height": math.ceil(self.height * scale)}
        wanted, pictures = sorted(set(indices)), {}
        with _track(self._content) as stream:
            for index, frame in zip(wanted, self._decoded(stream, wanted), strict=True):
                pixels = frame.to_ndarray(format="rgb24", **size)
                pictures[index] = np.rot90(pixels, round(frame.rotation / 90))
        return np.stack([pictures[index] for index in indices])

    def _decoded(self, stream: Any, indices: list[int]) -> Iterator[Any]:
        """Yield the frames, and skip ahead wherever a keyframe lies between two of them."""
        container, last = stream.container, self._times[0]
        decoded = container.decode(stream)
        for index in indices:
            time = self._times[index]
            # In formats without an index, a seek may land after the frame.
            indexed = container.format.name.startswith(("mov", "matroska"))
            if indexed and bisect(self._keyframes, time) > bisect(self._keyframes, last):
                container.seek(time, stream=stream)
                decoded = container.decode(stream)
            frame = next((each for each in decoded if (each.pts or 0) >= time), None)
            if frame is None:
                raise ValueError(f"it is damaged: frame {index} cannot be decoded")
            last = time
            yield frame


def is_video(source: Source) -> bool:
    try:
        with _track(source):
            return True
    except ValueError:
        return False


@contextmanager
def _track(source: Source) -> Iterator[Any]:
    import av

    with opened(source, "video") as (container, _):
        cover = av.stream.Disposition.attached_pic
        moving = [each for each in container.streams.video if not each.disposition & cover]
        if not moving or not moving[0].codec_context:
            raise ValueError("it has no video track")
        moving[0].codec_context.options = {"max_pixels": str(2 * MAX_FRAME_PIXELS)}
        yield moving[0]
