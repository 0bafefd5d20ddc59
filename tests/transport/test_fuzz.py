"""Whatever bytes arrive, decoding gives messages or a DecodeError, and imports nothing."""

import os
import subprocess
import sys
import zlib
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays
from msgspec import msgpack
from PIL import Image

from omnistage import Audio
from omnistage.transport.codec import Codec, DecodeError
from omnistage.transport.messages import Chunk, Emit, Mark, Message, Reply, Submit
from omnistage.transport.values.blocks import AUDIO

plain = st.recursive(
    st.none()
    | st.booleans()
    | st.integers(-(2**63), 2**64 - 1)
    | st.floats(allow_nan=False)
    | st.text()
    | st.binary(),
    lambda inner: st.lists(inner, max_size=4) | st.dictionaries(st.text(), inner, max_size=4),
    max_leaves=12,
)
RICH = [torch.ones(2), np.ones(2), Image.new("P", (2, 2)), Image.new("RGB", (1, 2)), Path("a")]
RICH += [Audio([[0.5], [1]], 8000)]
SOUND = [Submit(1, {"a": RICH}, {"b": 2}, True), Emit(2, Chunk(RICH), Mark(), [3])]
many = settings(max_examples=600)


def frame_of(*messages):
    codec = Codec()
    return codec.frame([codec.encode(message) for message in messages])


def sealed(body):
    """With a right checksum, so that the decoder behind it is reached."""
    return bytes(body) + zlib.crc32(body).to_bytes(4)


def decode(frame):
    modules = set(sys.modules)
    try:
        messages = Codec().decode(frame)
    except DecodeError:
        messages = None
    assert set(sys.modules) == modules
    assert messages is None or all(isinstance(message, Message) for message in messages)
    return messages


def with_block(code, block):
    return sealed(msgpack.encode([["Reply", 0, msgpack.Ext(code, msgpack.encode(block))]]))


@st.composite
def damaged(draw, sound):
    data = bytearray(sound)
    for _ in range(draw(st.integers(1, 4))):
        at = draw(st.integers(0, len(data)))
        data[at : at + draw(st.sampled_from([0, 1, 1, 1, 4, 10**6]))] = draw(st.binary(max_size=4))
    return bytes(data)


@given(plain)
def test_plain_data_crosses_exactly(value):
    assert decode(frame_of(Reply(0, value))) == [Reply(0, value)]


@given(arrays.arrays(arrays.scalar_dtypes(), arrays.array_shapes(min_dims=0, min_side=0)))
def test_any_array_crosses_exactly(array):
    ((_, got),) = [(m.id, m.value) for m in decode(frame_of(Reply(0, array)))]
    assert (got.dtype, got.shape, got.tobytes()) == (array.dtype, array.shape, array.tobytes())


@many
@given(damaged(frame_of(*SOUND)) | st.binary())
def test_any_damage_to_a_frame_is_an_error(frame):
    assert (decode(frame) is None) == (frame != frame_of(*SOUND))


@many
@given(damaged(frame_of(*SOUND)[:-4]) | st.binary() | plain.map(msgpack.encode))
def test_damage_under_a_right_checksum_is_an_error_or_a_message(body):
    decode(sealed(body))


FORMATS = ["float32", "bool", "qint8", "load", "<f4", "|O", "O", "<U0", "i4,i4", "<M8[0s]", "|V4"]
FORMATS += ["1", "L", "P", "RGB", "I;16", "os.system", "this", ""]
sizes = st.sampled_from([0, 1, 2, 4, 16, -1, 2**31 - 1, 2**62])


@many
@given(
    st.integers(0, 4),
    st.sampled_from(FORMATS),
    st.lists(sizes, max_size=3),
    st.sampled_from([0, 1, 4, 16, 48]).map(bytes),
    st.none() | st.tuples(st.sampled_from(FORMATS), st.lists(st.integers(-1, 256), max_size=7)),
)
def test_a_block_that_lies_about_itself_is_an_error(code, format, shape, data, palette):
    if messages := decode(with_block(code, [format, shape, data, palette])):
        value = messages[0].value
        if isinstance(value, np.ndarray | torch.Tensor):
            assert (list(value.shape), value.nbytes) == (shape, len(data))
            assert value.dtype != object


@many
@given(
    st.sampled_from(["<f4", "<f4", "<i4", "<f8", "|O", "float32"]),
    st.lists(sizes, max_size=3),
    st.sampled_from([0, 1, 4, 16, 64]).map(bytes),
    st.sampled_from([8000, 8000, 0, -1, 2**40, None]),
)
def test_audio_that_lies_about_itself_is_an_error(format, shape, data, rate):
    if messages := decode(with_block(AUDIO, [format, shape, data, None, None, rate])):
        samples = messages[0].value.samples
        assert (list(samples.shape), samples.nbytes) == (shape, len(data))
        assert (format, rate) == ("<f4", 8000) and samples.ndim in (1, 2)


@pytest.mark.parametrize(
    "body", [b"\x91" * 10**6, b"\xdd\xff\xff\xff\xff", b"\xdf\x10\0\0\0" * 999]
)
def test_endless_nesting_and_huge_lengths_are_errors(body):
    assert decode(sealed(b"\x91\x93\xa5Reply\x00" + body)) is None


def test_a_loan_of_something_that_is_no_segment_is_an_error(tmp_path):
    (tmp_path / "file").write_bytes(bytes(8))
    reading, writing = os.pipe()
    with open(reading) as pipe, open(writing, "w"), (tmp_path / "file").open() as file:
        for fd in (pipe.fileno(), file.fileno()):
            loan = [os.getpid(), fd, os.fstat(fd).st_ino, 8]
            assert decode(with_block(1, ["|u1", [8], loan])) is None


def test_a_corrupt_tensor_does_not_import_torch():
    frames = [with_block(0, block) for block in (["load", [1], bytes(4)], ["float32", [9], b""])]
    script = f"""
import contextlib, sys
from omnistage.transport.codec import Codec, DecodeError
for frame in {frames!r}:
    with contextlib.suppress(DecodeError):
        print(Codec().decode(frame))
print("torch" in sys.modules)
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "False\n"
