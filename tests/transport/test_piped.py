"""Frames that take the pipe and frames that take the socket arrive as one sequence."""

import sys
import tempfile
import threading
from contextlib import closing, contextmanager

import psutil
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from omnistage.transport.channel import readable
from omnistage.transport.messages import Reply
from omnistage.transport.piped import MAX_PIPED_BYTES, process_channel

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only Linux has the pipes")
LIMIT = range(MAX_PIPED_BYTES - 40, MAX_PIPED_BYTES + 1)  # With its envelope, a frame crosses it.


@contextmanager
def ends():
    with (
        tempfile.TemporaryDirectory(dir="/tmp") as folder,
        closing(process_channel(f"ipc://{folder}/socket", bind=True)) as near,
        closing(process_channel(near.address, bind=False)) as far,
    ):
        far.send_now(Reply(0, ""))
        assert near.receive(block=True) == [Reply(0, "")]
        yield near, far


def next_frame(channel):
    """Wait as an event loop does, which never wakes if `fd` misses a frame."""
    while (messages := channel.receive()) is None:
        readable(channel.fd)
    return messages


@settings(max_examples=60)
@given(st.lists(st.tuples(st.sampled_from([0, 3000, *LIMIT, 50_000]), st.integers(1, 40))))
def test_frames_of_any_size_keep_their_order_even_if_the_pipe_fills(bursts):
    sent = [Reply(0, "x" * size) for size, count in bursts for _ in range(count)]
    sent = [Reply(id, each.value) for id, each in enumerate(sent)]
    with ends() as (near, far):
        for message in sent:
            far.send_now(message)
        assert [message for _ in sent for message in next_frame(near)] == sent
        assert near.receive() is None


@pytest.mark.parametrize("blocks", [True, False])
def test_no_wake_up_is_lost_while_both_ends_send(blocks):
    sent = [Reply(id, "x" * (9000 if id % 7 in (2, 3) else 10)) for id in range(2000)]

    def echo():
        for _ in sent:
            far.send_now(*(far.receive(block=True) if blocks else next_frame(far)))

    with ends() as (near, far):
        (thread := threading.Thread(target=echo, daemon=True)).start()
        for pair in zip(sent[::2], sent[1::2], strict=True):
            for message in pair:
                near.send_now(message)
            assert (*next_frame(near), *next_frame(near)) == pair
        thread.join()


def test_a_small_frame_is_there_at_once_and_outlives_its_sender():
    with ends() as (near, far):
        far.send_now(Reply(1, "last words"))
        assert near.receive() == [Reply(1, "last words")]
        far.send_now(Reply(2, "and more"))
        far.close()
        near.send_now(Reply(3, "unheard"))
        assert near.receive() == [Reply(2, "and more")]


def test_a_channel_that_cannot_open_its_pipes_keeps_no_descriptor(tmp_path):
    def pipes():
        return [file for file in psutil.Process().open_files() if str(tmp_path) in file.path]

    (tmp_path / "socket-up").touch()  # The second is missing.
    with pytest.raises(FileNotFoundError):
        process_channel(f"ipc://{tmp_path}/socket", bind=False)
    assert pipes() == []
