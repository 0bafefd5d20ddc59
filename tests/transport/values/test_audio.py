"""Files are written by FFmpeg's encoders or the standard library, and tones come from a formula."""

import gc
import io
import wave

import av
import numpy as np
import pytest
import torch
from PIL import Image

from omnistage import Audio
from omnistage.transport.values import audio
from tests.support.audio import FORMATS, Pipe, encoded
from tests.support.media import tones

FORMATS += [("mp3", "mp3"), ("flac", "flac"), ("ogg", "libopus"), ("webm", "libopus")]
FORMATS += [("ipod", "aac"), ("ipod", "alac"), ("aiff", "pcm_s16be")]


@pytest.mark.parametrize(("format", "codec"), FORMATS)
@pytest.mark.parametrize("pitches", [[440], [440, 880]])
def test_a_file_in_any_common_format_is_heard_again(format, codec, pitches):
    played = tones(48_000, *pitches)
    clip = Audio.read(encoded(played, 48_000, format, codec))
    assert (clip.sample_rate, clip.samples.ndim) == (48_000, len(pitches))
    assert clip.seconds == pytest.approx(1, abs=0.03)
    assert np.abs(clip.samples[..., :48_000] - played).mean() < 0.03


def test_surround_sound_and_tags_that_are_not_utf8_are_read_from_a_path(tmp_path):
    played = tones(8000, *range(100, 900, 100))
    (tmp_path / "a:b").write_bytes(encoded(played, 8000, title="cafe").replace(b"cafe", b"caf\xe9"))
    for path in (tmp_path / "a:b", str(tmp_path / "a:b")):
        np.testing.assert_allclose(Audio.read(path).samples, played, atol=1e-4)


def test_padding_and_tags_within_an_mp3_are_passed_over():
    mp3 = encoded(tones(48_000, 440), 48_000, "mp3", "mp3", title="a")
    assert np.array_equal(Audio.read(mp3 + bytes(3000)).samples[:48_000], Audio.read(mp3).samples)
    assert Audio.read(mp3 + mp3).seconds == pytest.approx(2, abs=0.1)


NOISE = np.random.default_rng(0).uniform(-0.3, 0.3, (1, 4 * 48_000))
COMPRESSED = [("mp3", "mp3"), ("adts", "aac"), ("flac", "flac"), ("ogg", "libopus")]
COMPRESSED += [("webm", "libopus"), ("ipod", "aac")]


@pytest.mark.parametrize(("format", "codec"), COMPRESSED)
def test_a_recording_with_a_hole_is_refused_and_one_with_padding_is_whole(format, codec):
    data = encoded(NOISE, 48_000, format, codec)
    third = len(data) // 3
    with pytest.raises(ValueError, match="it is damaged"):
        Audio.read(data[:third] + bytes(third // 2) + data[third + third // 2 :])
    for tail in (bytes(5000), b"TAG" + bytes(125)):
        assert Audio.read(data + tail).seconds == pytest.approx(4, abs=0.05)


@pytest.mark.parametrize(
    ("format", "codec"),
    [("wav", "pcm_s16le"), ("mp3", "mp3"), ("flac", "flac"), ("webm", "libopus")],
)
def test_a_recording_may_state_no_length_but_not_more_than_it_has(format, codec):
    live = Audio.read(encoded(NOISE, 48_000, format, codec, live=True))
    assert live.seconds == pytest.approx(4, abs=0.05)
    data = encoded(NOISE, 48_000, format, codec)
    with pytest.raises(ValueError, match=r"of the 4\.0 s that its header states"):
        Audio.read(data[: len(data) // 2])


def test_a_live_recording_may_pause():
    with av.open(file := Pipe(), "w", format="webm") as container:
        stream = container.add_stream("libopus", 48_000, layout="mono")
        frame = av.AudioFrame.from_ndarray(np.float32(NOISE), "flt", "mono")
        frame.sample_rate, frame.pts = 48_000, 0
        for index, packet in enumerate(stream.encode(frame) + stream.encode()):
            packet.pts = packet.dts = packet.pts + 48_000 * (index > 100)
            container.mux(packet)
    assert Audio.read(file.getvalue()).seconds == pytest.approx(4, abs=0.05)


def test_joined_recordings_of_different_rates_are_refused():
    parts = [encoded(tones(rate, 440), rate, "mp3", "mp3") for rate in (48_000, 32_000)]
    with pytest.raises(ValueError, match="differ in sample rate"):
        Audio.read(b"".join(parts))


def test_a_playlist_opens_no_other_file(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "other.wav").write_bytes(encoded(tones(8000, 440), 8000))
    playlist = b"ffconcat version 1.0\nfile other.wav\n"
    with av.open(io.BytesIO(playlist)) as unguarded:
        assert list(unguarded.decode(audio=0))
    with pytest.raises(ValueError, match="cannot be read as audio"):
        Audio.read(playlist)


def test_a_clip_over_the_limit_is_refused(monkeypatch):
    monkeypatch.setattr(audio, "MAX_SAMPLES", 10_000)
    clip = Audio.read(encoded(tones(8000, 440), 8000))
    with pytest.raises(ValueError, match="limit of 10,000 samples"):
        Audio.read(encoded(tones(8000, 440, 880), 8000))
    with pytest.raises(ValueError, match="limit of 10,000 samples"):
        clip.mono(16_000)


@pytest.mark.parametrize("rate", [8000, 16_000, 22_050, 44_100, 192_000])
def test_mono_is_the_mean_of_the_channels_at_the_new_rate(rate, monkeypatch):
    monkeypatch.setattr(audio, "_RESAMPLED_AT_ONCE", 3000)
    heard = Audio(tones(rate, 440, 880), rate).mono(16_000)
    assert heard.shape == (16_000,) and heard.dtype == np.float32
    np.testing.assert_allclose(heard[50:-50], tones(16_000, 440, 880).mean(0)[50:-50], atol=1e-3)


def test_resampling_drops_what_the_new_rate_cannot_hold_and_keeps_a_short_clips_length():
    assert np.abs(Audio(tones(48_000, 12_000), 48_000).mono(16_000)[50:-50]).max() < 1e-3
    assert [len(Audio(np.ones(n), 48_000).mono(16_000)) for n in (0, 3, 30)] == [0, 1, 10]


@pytest.mark.parametrize("form", [list, np.array, lambda x: torch.tensor(x).bfloat16()])
def test_clips_are_equal_by_samples_and_rate(form):
    clip = Audio(form([0.5, -1.0]), np.int64(4))
    assert clip == Audio([0.5, -1], 4) and clip.samples.dtype == np.float32
    assert clip not in (Audio([0.5, -1], 8), Audio([0.5, 1], 4), [0.5, -1])
    assert repr(clip) == "Audio(0.50 s, 4 Hz, mono)"


def test_joined_clips_follow_one_another_in_a_wav():
    clips = [Audio(part, 8000) for part in ([[0.0], [1]], np.zeros((2, 0)), [[-1.0], [0]])]
    with wave.open(io.BytesIO(Audio.join(iter(clips)).wav())) as file:
        assert (file.getnchannels(), file.getframerate()) == (2, 8000)
        assert np.frombuffer(file.readframes(9), "<i2").tolist() == [0, 32767, -32767, 0]
    assert Audio.join([Audio([0.5], 8), Audio([[1.0]], 8)]) == Audio([0.5, 1], 8)


def picture():
    Image.new("RGB", (4, 4)).save(file := io.BytesIO(), "png")
    return file.getvalue()


@pytest.mark.parametrize(
    ("make", "told"),
    [
        (lambda: Audio(np.zeros(4, np.int16), 8000), "as floats, got int16"),
        (lambda: Audio(torch.zeros(4, dtype=torch.uint8), 8000), "as floats, got uint8"),
        (lambda: Audio(np.zeros((100, 2)), 8000), "channels x samples"),
        (lambda: Audio(0.5, 8000), "channels x samples"),
        (lambda: Audio([0.5], 8000.5), "sample_rate"),
        (lambda: Audio([0.5], "8000"), "sample_rate"),
        (lambda: Audio([0.5], 8000).mono(0), "sample_rate"),
        (lambda: Audio([np.nan], 8000).mono(8000), "NaN"),
        (lambda: Audio.join([]), "got none"),
        (lambda: Audio.join([Audio([0.5], 8), Audio([0.5], 9)]), "1 x 8 Hz, 1 x 9 Hz"),
        (lambda: Audio.read(b""), "cannot be read as audio"),
        (lambda: Audio.read(b"some text"), "cannot be read as audio"),
        (lambda: Audio.read(picture()), "no sound"),
    ],
)
def test_what_is_no_sound_is_refused_with_the_reason(make, told):
    with pytest.raises(ValueError, match=told):
        make()


def test_resampling_and_decoding_leave_no_filter_graph_to_the_garbage_collector():
    def graphs():
        return sum(type(each) is av.filter.Graph for each in gc.get_objects())

    clip = Audio(np.zeros(16_000), 16_000)
    gc.collect()
    gc.disable()
    try:
        before = graphs()
        assert len(Audio.read(clip.wav()).mono(24_000)) == 24_000
        assert graphs() == before
    finally:
        gc.enable()
