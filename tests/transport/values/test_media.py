"""Each file is decoded again, and compared with what went in."""

import io
from fractions import Fraction

import av
import numpy as np
import pytest
import torch
from PIL import Image, ImageOps

from omnistage.transport.values.media import as_input, as_seen, mp4, wav
from tests.support.media import FORMS, clip, listen, tones, watch

NOISE = Image.fromarray(np.random.default_rng(0).integers(0, 256, (4, 6, 3), np.uint8))


def saved(image, format="PNG", **options):
    image.save(file := io.BytesIO(), format, **options)
    return Image.open(file)


@pytest.mark.parametrize("format", ["PNG", "JPEG", "TIFF", "WEBP"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_a_picture_is_turned_upright_once(format, orientation):
    exif = Image.Exif()
    exif[274] = orientation
    wanted = ImageOps.exif_transpose(saved(NOISE, format, exif=exif))
    assert wanted.size == ((4, 6) if orientation > 4 else (6, 4))
    assert np.array_equal(as_seen(as_seen(saved(NOISE, format, exif=exif))), wanted)


def test_a_picture_with_unreadable_exif_data_is_read_as_it_lies():
    assert np.array_equal(as_seen(saved(NOISE, exif=b"Exif\0\0junk and more")), NOISE)


@pytest.mark.parametrize(
    ("image", "colour"),
    [
        (Image.new("RGBA", (2, 2), (255, 0, 0, 0)), (255, 255, 255)),
        (Image.new("LA", (2, 2), (0, 51)), (204, 204, 204)),
        (saved(Image.new("P", (2, 2), (9, 9, 9)), transparency=0), (255, 255, 255)),
        (saved(Image.new("RGB", (2, 2), (9, 9, 9)), transparency=(9, 9, 9)), (255, 255, 255)),
        (Image.new("CMYK", (2, 2), (0, 255, 255, 0)), (255, 0, 0)),
        (Image.new("I;16", (2, 2), 100 * 257), (100, 100, 100)),
        (saved(Image.new("I;16", (2, 2), 300), transparency=300), (255, 255, 255)),
        (Image.new("F", (2, 2), 0.2), (51, 51, 51)),
    ],
)
def test_a_picture_of_any_mode_is_read_in_rgb_as_a_viewer_shows_it(image, colour):
    [[seen]] = as_input("image", [[image]])
    assert (seen.mode, seen.getpixel((0, 0))) == ("RGB", colour)


def test_a_mask_is_black_where_it_is_transparent_and_a_grey_one_stays_grey():
    assert as_input("mask_image", Image.new("RGBA", (2, 2), (9, 9, 9, 0))).getbbox() is None
    assert as_input("mask_image", Image.new("L", (2, 2), 77)).getpixel((0, 0)) == 77


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize(("height", "width"), [(32, 48), (33, 47)])
def test_a_video_in_any_of_diffusers_forms_is_seen_again(form, height, width):
    video = clip(height, width)
    seen = watch(mp4(FORMS[form](video), 8))
    assert seen.shape == (5, height, width, 3)
    assert np.abs(seen - video).mean() < 0.02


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
