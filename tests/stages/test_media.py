"""Each file is decoded again, and compared with what went in."""

import io
from fractions import Fraction

import av
import numpy as np
import pytest
import torch
from PIL import Image

from omnistage.stages.media import mp4, wav


def clip(height=32, width=48):
    """Red grows to the right, green downwards, and blue with time."""
    axes = (np.linspace(0, 1, size, dtype=np.float32) for size in (5, height, width))
    return np.stack(np.meshgrid(*axes, indexing="ij")[::-1], -1)


def tones(rate, *pitches):
    return 0.5 * np.sin(2 * np.pi * np.outer(pitches, np.arange(rate)) / rate)


def watch(data):
    with av.open(io.BytesIO(data)) as container:
        return np.stack([f.to_ndarray(format="rgb24") for f in container.decode(video=0)]) / 255


def listen(data):
    """Channels x samples, and their rate."""
    with av.open(io.BytesIO(data)) as container:
        planar = av.AudioResampler("fltp")
        frames = [part for frame in container.decode(audio=0) for part in planar.resample(frame)]
        return np.hstack([frame.to_ndarray() for frame in frames]), frames[0].sample_rate


FORMS = {
    "pil": lambda video: [Image.fromarray(np.uint8(frame * 255)) for frame in video],
    "array": lambda video: video,
    "tensor": lambda video: torch.from_numpy(video).permute(0, 3, 1, 2),
    "bfloat16": lambda video: torch.from_numpy(video).permute(0, 3, 1, 2).bfloat16(),
}


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize(("height", "width"), [(32, 48), (33, 47)])
def test_a_video_in_any_of_diffusers_forms_is_seen_again(form, height, width):
    video = clip(height, width)
    seen = watch(mp4(FORMS[form](video), 8))
    assert seen.shape == (5, height + height % 2, 48, 3)
    assert np.abs(seen[:, :height, :width] - video).mean() < 0.02


@pytest.mark.parametrize("fps", [Fraction(8), Fraction(25, 2), Fraction(30000, 1001)])
def test_an_mp4_is_what_browsers_play_at_its_rate(fps):
    with av.open(io.BytesIO(mp4(clip(), float(fps)))) as container:
        (stream,) = container.streams
        assert (stream.codec_context.name, stream.pix_fmt) == ("h264", "yuv420p")
        assert [f.pts * f.time_base for f in container.decode(stream)] == [
            number / fps for number in range(5)
        ]


def test_grey_frames_and_values_out_of_range_do_not_wrap_around():
    frames = np.stack([np.full((16, 16, 1), value) for value in (-0.2, 0.5, 1.2)])
    assert watch(mp4(frames, 8)).mean((1, 2, 3)) == pytest.approx([0, 0.5, 1], abs=0.02)


@pytest.mark.parametrize("pitches", [[440], [440, 880]])
def test_an_mp4_carries_its_sound(pitches):
    data = mp4(clip(), 5, audio=tones(17_000, *pitches), sample_rate=17_000)
    heard, rate = listen(data)
    assert heard.shape[1] / rate == pytest.approx(1, abs=0.05) and len(watch(data)) == 5
    assert np.abs(heard[:, :rate] - tones(rate, *pitches)).mean() < 0.02


@pytest.mark.parametrize("form", [np.asarray, torch.tensor, lambda x: torch.tensor(x).half()])
@pytest.mark.parametrize("samples", [tones(8000, 440)[0], 3 * tones(8000, 440, 880)])
def test_a_wav_is_heard_again_clipped(form, samples):
    data = wav(form(samples), 8000)
    heard, rate = listen(data)
    assert rate == 8000 and len(data) == 44 + 2 * samples.size
    np.testing.assert_allclose(heard, np.atleast_2d(samples).clip(-1, 1), atol=1e-3)


@pytest.mark.parametrize(
    ("encode", "told"),
    [
        (lambda: mp4(np.concatenate([clip(), clip() * np.nan]), 8), "NaN"),
        (lambda: mp4([], 8), "no frames"),
        (lambda: mp4(torch.zeros(2, 16, 8, 8), 8), "not a picture"),
        (lambda: mp4([clip()[0], clip(8, 8)[0]], 8), "differ in size"),
        (lambda: mp4(clip(2, 40_000), 8), "cannot be encoded"),
        (lambda: mp4(clip(), 0), "fps"),
        (lambda: mp4(clip(), 8, audio=tones(8000, 440)), "go together"),
        (lambda: wav(tones(8000, 440).T, 8000), "channels x samples"),
        (lambda: wav(np.array([np.inf]), 8000), "infinite"),
        (lambda: wav(np.arange(4), 8000), "floats"),
        (lambda: wav(np.zeros(4), 0), "sample_rate"),
    ],
)
def test_what_cannot_be_encoded_is_refused_with_the_reason(encode, told):
    with pytest.raises(ValueError, match=told):
        encode()
