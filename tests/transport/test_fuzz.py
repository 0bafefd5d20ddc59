"""Whatever bytes arrive, decoding gives messages or a DecodeError, and imports nothing."""

import os
import random
import subprocess
import sys
import zlib
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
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
ROUNDS = 1000  # Of damage. A seeded generator makes these far quicker than Hypothesis would.


def frame_of(*messages):
    codec = Codec()
    return codec.frame([codec.encode(message) for message in messages])


def checksummed(body):
    """With a right checksum, so that the decoder behind it is reached."""
    return bytes(body) + zlib.crc32(body).to_bytes(4)


def decode(frame):
    modules = len(sys.modules)
    try:
        messages = Codec().decode(frame)
    except DecodeError:
        messages = None
    assert len(sys.modules) == modules
    assert messages is None or all(isinstance(message, Message) for message in messages)
    return messages


def with_block(code, block):
    return checksummed(msgpack.encode([["Reply", 0, msgpack.Ext(code, msgpack.encode(block))]]))


@given(plain)
def test_plain_data_crosses_exactly(value):
    assert decode(frame_of(Reply(0, value))) == [Reply(0, value)]


@given(arrays.arrays(arrays.scalar_dtypes(), arrays.array_shapes(min_dims=0, min_side=0)))
def test_any_array_crosses_exactly(array):
    ((_, got),) = [(m.id, m.value) for m in decode(frame_of(Reply(0, array)))]
    assert (got.dtype, got.shape, got.tobytes()) == (array.dtype, array.shape, array.tobytes())


def damaged(sound):
    """Yield copies of `sound` with a few bytes inserted, replaced or cut off."""
    rng = random.Random(0)
    for _ in range(ROUNDS):
        data = bytearray(sound)
        for _ in range(rng.randint(1, 4)):
            at = rng.randint(0, len(data))
            data[at : at + rng.choice([0, 1, 1, 1, 4, 10**6])] = rng.randbytes(rng.randint(0, 4))
        yield bytes(data)


def test_any_damage_to_a_frame_is_an_error():
    sound = frame_of(*SOUND)
    for frame in (sound, *damaged(sound)):
        assert (decode(frame) is None) == (frame != sound), frame


def test_damage_under_a_right_checksum_is_an_error_or_a_message():
    refused = {decode(checksummed(body)) is None for body in damaged(frame_of(*SOUND)[:-4])}
    assert refused == {True, False}


@given(st.binary() | plain.map(msgpack.encode))
def test_arbitrary_bytes_are_an_error_and_under_a_right_checksum_at_worst_a_message(body):
    assert decode(body) is None
    decode(checksummed(body))


FORMATS = ["float32", "bool", "qint8", "load", "<f4", "|O", "O", "<U0", "i4,i4", "<M8[0s]", "|V4"]
FORMATS += ["1", "L", "P", "RGB", "I;16", "os.system", "this", ""]
SIZES = [0, 1, 2, 4, 16, -1, 2**31 - 1, 2**62]


def test_a_block_that_lies_about_itself_is_an_error():
    rng, accepted = random.Random(0), 0
    for _ in range(3 * ROUNDS):
        shape = rng.choices(SIZES, k=rng.randint(0, 3))
        data = bytes(rng.choice([0, 1, 4, 16, 48]))
        palette = rng.choice(FORMATS), rng.choices(range(-1, 257), k=rng.randint(0, 7))
        block = [rng.choice(FORMATS), shape, data, rng.choice([None, palette])]
        for message in decode(with_block(rng.randint(0, 4), block)) or ():
            if isinstance(value := message.value, np.ndarray | torch.Tensor):
                assert (list(value.shape), value.nbytes) == (shape, len(data)), block
                assert value.dtype != object
                accepted += 1
    assert accepted


def test_audio_that_lies_about_itself_is_an_error():
    rng, accepted = random.Random(0), 0
    for _ in range(3 * ROUNDS):
        format = rng.choice(["<f4", "<f4", "<i4", "<f8", "|O", "float32"])
        shape = rng.choices(SIZES, k=rng.randint(0, 3))
        data = bytes(rng.choice([0, 1, 4, 16, 64]))
        rate = rng.choice([8000, 8000, 0, -1, 2**40, None])
        for message in decode(with_block(AUDIO, [format, shape, data, None, None, rate])) or ():
            samples = message.value.samples
            assert (list(samples.shape), samples.nbytes) == (shape, len(data))
            assert (format, rate) == ("<f4", 8000) and samples.ndim in (1, 2)
            accepted += 1
    assert accepted


@pytest.mark.parametrize(
    "body", [b"\x91" * 10**6, b"\xdd\xff\xff\xff\xff", b"\xdf\x10\0\0\0" * 999]
)
def test_endless_nesting_and_huge_lengths_are_errors(body):
    assert decode(checksummed(b"\x91\x93\xa5Reply\x00" + body)) is None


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
