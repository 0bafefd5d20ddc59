"""Values cross a codec exactly, or are refused by name, and shared memory is never leaked."""

import errno
import gc
import os
import sys
from pathlib import Path

import numpy as np
import psutil
import pytest
import torch
from PIL import Image

from omnistage import Audio
from omnistage.transport.codec import Codec, EncodeError
from omnistage.transport.messages import Reply
from omnistage.transport.values import shared_memory as segments

linux = pytest.mark.skipif(sys.platform != "linux", reason="shared memory needs memfd")


@pytest.fixture
def ends():
    sender, receiver = Codec(), Codec()
    yield sender, receiver
    sender.pool.close()


def cross(ends, value):
    """Returns the value as it arrives, and the bytes that took the socket."""
    sender, receiver = ends
    frame = sender.frame([sender.encode(Reply(0, value))])
    return receiver.decode(frame)[0].value, len(frame)


def give_back(ends):
    gc.collect(1)  # a full collection would walk every model library that the tests have imported
    finished = ends[1].borrower.finished
    ends[0].pool.take_back([finished.popleft() for _ in range(len(finished))])


@pytest.mark.parametrize(
    "tensor",
    [
        torch.arange(6).to(torch.bfloat16),
        torch.tensor(2.5),
        torch.empty(0, 3),
        torch.arange(24).view(4, 6)[::2, 1::2].T,
        torch.arange(6.0)[::6],
        torch.ones(1).expand(5),
        torch.tensor([True, False]),
        torch.tensor([1 + 2j]).conj(),
        torch.ones(2, requires_grad=True),
        torch.arange(300_000.0).view(500, 600).T,
    ],
)
def test_tensors_cross_exactly(ends, tensor):
    got, _ = cross(ends, tensor)
    assert got.dtype == tensor.dtype and torch.equal(got, tensor)


@pytest.mark.parametrize(
    "array",
    [
        np.array(3),
        np.zeros((2, 0)),
        np.arange(12, dtype=">i2").reshape(3, 4).T,
        np.array(["né", "e"]),
        np.array(["2020-01-02"], "datetime64[D]"),
        np.arange(400_000.0)[::2],
    ],
)
def test_arrays_cross_exactly_and_writable(ends, array):
    got, _ = cross(ends, array)
    np.testing.assert_array_equal(got, array, strict=True)
    assert got.flags.writeable


@pytest.mark.parametrize("mode", ["1", "L", "P", "RGB", "RGBA", "I;16", "F"])
@pytest.mark.parametrize("side", [5, 600])
def test_images_cross_exactly(ends, mode, side):
    pixels = np.random.default_rng(0).integers(0, 256, (side, side + 1, 4), np.uint8)
    image = Image.fromarray(pixels[..., :3]).convert(mode) if mode != "I;16" else None
    image = image or Image.fromarray(pixels.view(np.uint16)[..., 0].copy())
    got, _ = cross(ends, image)
    assert (got.mode, got.size, got.tobytes()) == (mode, image.size, image.tobytes())
    assert got.getpalette() == image.getpalette()


@pytest.mark.parametrize("shape", [(0,), (5,), (1, 5), (2, 0), (2, 100_000)])
def test_audio_crosses_exactly(ends, shape):
    samples = np.random.default_rng(0).random(shape[::-1], np.float32).T
    got, _ = cross(ends, Audio(samples, 22_050))
    np.testing.assert_array_equal(got.samples, samples, strict=True)
    assert got.sample_rate == 22_050 and got.samples.flags.writeable


def test_audio_that_was_spoilt_after_it_was_made_is_refused_by_its_sender(ends):
    clip = Audio([0.5], 8000)
    clip.sample_rate = 0
    with pytest.raises(EncodeError, match=r"value \(Audio\).*sample_rate"):
        cross(ends, clip)


def test_numpy_scalars_paths_and_tuples_arrive_as_documented(ends):
    got, _ = cross(ends, [np.float64(1.5), np.int8(2), np.True_, Path("a/b"), (1, 2)])
    assert got == [1.5, 2, True, Path("a/b"), [1, 2]]


@pytest.mark.parametrize(
    ("value", "named"),
    [
        ({"a": [0, object()]}, r"value\.a\[1\] \(object\)"),
        (np.array([{}]), r"value \(ndarray\)"),
        ([2**70], r"value\[0\] \(int\)"),
        ("\ud800", r"value \(str\)"),
    ],
)
def test_a_value_that_cannot_cross_is_named(ends, value, named):
    with pytest.raises(EncodeError, match=named):
        cross(ends, value)


def test_a_value_that_holds_itself_is_an_error(ends):
    value = []
    value.append(value)
    with pytest.raises(EncodeError):
        cross(ends, value)


@linux
def test_a_held_value_never_changes_and_a_dropped_one_frees_its_segment(ends):
    held, socket_bytes = cross(ends, torch.zeros(100_000))
    held = held[10:20]  # a view keeps the segment as well
    assert socket_bytes < 100
    for fill in range(1, 3 * segments.MAX_SEGMENTS):
        give_back(ends)
        got, socket_bytes = cross(ends, np.full(100_000 + fill, fill, np.float32))
        assert socket_bytes < 100 and (got == fill).all()
        del got
    assert not held.any()


@linux
def test_a_used_up_pool_falls_back_to_the_socket(ends):
    crossed = [cross(ends, np.full(40_000, n)) for n in range(segments.MAX_SEGMENTS + 1)]
    assert [size > 1000 for _, size in crossed] == [False] * segments.MAX_SEGMENTS + [True]
    assert [value[-1] for value, _ in crossed] == list(range(len(crossed)))


@linux
def test_a_failed_message_keeps_no_segment(ends):
    for _ in range(segments.MAX_SEGMENTS):
        with pytest.raises(EncodeError):
            cross(ends, [np.zeros(40_000), object()])
    assert cross(ends, np.zeros(40_000))[1] < 100


@linux
def test_memory_that_runs_short_falls_back_to_the_socket(ends, monkeypatch):
    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(os, "posix_fallocate", full)
    before = psutil.Process().num_fds()
    got, socket_bytes = cross(ends, np.arange(100_000))
    assert socket_bytes > 800_000 and got[-1] == 99_999
    assert psutil.Process().num_fds() <= before
