"""Turns a request's sound and video into what a processor takes. Bad input raises ValueError."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from transformers.video_utils import VideoMetadata

from ....transport.values.audio import Audio
from ....transport.values.media import as_rgb
from ....transport.values.recordings import Content
from ....transport.values.videos import MAX_SECONDS, VideoFile
from ..messages import content_of

SHORTEST_CLIP_S = 0.1  # A shorter clip may make no token.
MAX_FRAMES = 1024
DEFAULT_FPS = 24  # What transformers assumes for frames that come without a rate.
# For a file, if the processor does not choose frames itself.
_SAMPLED_FPS, _FEWEST_FRAMES, _MOST_FRAMES = 2, 4, 32


class Video(NamedTuple):
    """The frames that the model sees, and where in the video they are."""

    frames: NDArray[np.uint8]
    metadata: VideoMetadata


def decoded_clip(given: Any, sample_rate: int) -> NDArray[np.float32]:
    """Return the samples of an `Audio`, a file's bytes or a `data:` URL."""
    clip = content_of(given)
    if isinstance(clip, Content):
        clip = Audio.read(clip, MAX_SECONDS)
    if not isinstance(clip, Audio):
        raise _unexpected("an Audio", clip)
    if not SHORTEST_CLIP_S <= clip.seconds <= MAX_SECONDS:
        limits = f"{SHORTEST_CLIP_S} to {MAX_SECONDS} s"
        raise ValueError(f"a clip has {clip.seconds:.2f} s; expected {limits}")
    return clip.mono(sample_rate)


def decoded_video(given: Any, fps: float | None, video_processor: Any) -> Video:
    """Choose and decode the frames of a video. `fps` is the rate of one that is given as frames."""
    video = content_of(given)
    if isinstance(video, Content):
        if fps:
            raise ValueError("`video_fps` is for frames, and a file states its own rate")
        video = VideoFile(video)
        fps, width, height = video.fps, video.width, video.height
    elif (isinstance(video, list) or getattr(video, "ndim", 0) == 4) and len(video):
        fps, (height, width, _) = fps or DEFAULT_FPS, as_rgb(video[0]).shape
    else:
        raise _unexpected("a list or an array of frames", video)
    metadata = VideoMetadata(len(video), fps, width, height, len(video) / fps)
    indices = _chosen_frames(metadata, video_processor, isinstance(video, VideoFile))
    if len(indices) > MAX_FRAMES:
        raise ValueError(f"it has {len(indices)} frames to read, over the limit of {MAX_FRAMES}")
    metadata.frames_indices = indices
    if isinstance(video, VideoFile):
        return Video(video.frames(indices), metadata)
    frames = [as_rgb(video[index]) for index in indices]
    if len({frame.shape for frame in frames}) > 1:
        raise ValueError("its frames differ in size")
    return Video(np.stack(frames), metadata)


def _chosen_frames(metadata: VideoMetadata, video_processor: Any, is_file: bool) -> list[int]:
    """Let the processor choose. If it does not, thin a file out, and take given frames whole."""
    total = count = metadata.total_num_frames
    if video_processor.do_sample_frames:
        try:
            if indices := [*map(int, video_processor.sample_frames(metadata=metadata))]:
                return indices
        except ValueError:  # Some refuse a video with fewer frames than they would choose.
            pass
    if is_file:
        wanted = round(metadata.duration * _SAMPLED_FPS)
        count = min(max(wanted, _FEWEST_FRAMES), _MOST_FRAMES, total)
    return [*map(round, np.linspace(0, total - 1, count))]


def _unexpected(expected: str, value: Any) -> ValueError:
    return ValueError(
        f"expected {expected}, a file's bytes or a `data:` URL, got {type(value).__name__}; "
        "a stage opens no other URL and no path"
    )
