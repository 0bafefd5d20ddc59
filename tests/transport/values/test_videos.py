"""Frames from a video file. Expected frames come from decoding all of it in order."""

import io

import av
import numpy as np
import pytest

from omnistage import Audio, InvalidRequest
from omnistage.cli.run import input_files
from omnistage.transport.values import videos
from omnistage.transport.values.media import mp4
from omnistage.transport.values.videos import VideoFile

FRAMES = [np.full((32, 48, 3), 4 * index, np.uint8) for index in range(60)]


def encoded(format, codec, rotation=0):
    with av.open(file := io.BytesIO(), "w", format=format) as container:
        stream = container.add_stream(codec, 10, {"g": "7"})
        stream.height, stream.width = 32, 48
        if rotation:
            stream.set_display_rotation(rotation)
        for pixels in FRAMES:
            marked = pixels.copy()
            marked[:8, :8] = 255 - pixels[0, 0]
            container.mux(stream.encode(av.VideoFrame.from_ndarray(marked, "rgb24")))
        container.mux(stream.encode())
    return file.getvalue()


def every_frame(file):
    with av.open(io.BytesIO(file)) as container:
        return np.stack([frame.to_ndarray(format="rgb24") for frame in container.decode(video=0)])


@pytest.mark.parametrize(
    ("format", "codec"),
    [("mp4", "libx264"), ("webm", "libvpx"), ("mpegts", "libx264"), ("avi", "mpeg4")],
)
def test_the_chosen_frames_are_those_of_a_whole_decode(format, codec):
    video, indices = VideoFile(file := encoded(format, codec)), [0, 1, 1, 13, 14, 41, 59]
    assert (len(video), video.fps) == (60, 10)
    assert np.array_equal(video.frames(indices), every_frame(file)[indices])


def test_a_phones_video_is_turned_upright():
    turned = VideoFile(file := encoded("mp4", "libx264", rotation=90)).frames([3])
    assert np.array_equal(turned[0], np.rot90(every_frame(file)[3]))


def test_large_frames_are_scaled_down_and_a_long_or_huge_video_is_refused(monkeypatch):
    file = mp4(FRAMES, 10)
    monkeypatch.setattr(videos, "MAX_PIXELS", 32 * 48)
    assert VideoFile(file).frames([0, 1, 2, 3]).shape == (4, 16, 24, 3)
    with pytest.raises(ValueError, match="longer than the limit of 3600 s"):
        VideoFile(mp4(FRAMES, 0.01))
    monkeypatch.setattr(videos, "MAX_FRAME_PIXELS", 1500)
    with pytest.raises(ValueError, match="over the limit of 1,500 pixels"):
        VideoFile(file)


def test_a_run_gives_a_video_input_the_file_and_any_other_its_sound(tmp_path):
    loud, mute = tmp_path / "loud.mp4", tmp_path / "mute.mp4"
    loud.write_bytes(mp4(FRAMES, 10, audio=np.zeros(8000), sample_rate=8000))
    mute.write_bytes(mp4(FRAMES, 10))
    flags = [f"video={loud}", f"video={mute}", f"audio={loud}"]
    loaded = input_files.load(input_files.from_flags(flags))
    assert loaded["video"] == [loud.read_bytes(), mute.read_bytes()]
    assert isinstance(loaded["audio"], Audio)
    with pytest.raises(InvalidRequest, match="it has no sound"):
        input_files.load(input_files.from_flags([f"audio={mute}"]))
