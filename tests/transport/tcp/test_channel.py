"""The channel between machines, on loopback."""

from contextlib import closing

import numpy as np
import pytest
import zmq
from hypothesis import given, settings
from hypothesis import strategies as st

from omnistage.transport.channel import readable
from omnistage.transport.codec import Codec, DecodeError, EncodeError
from omnistage.transport.messages import Hello, Reply
from omnistage.transport.tcp import channel as tcp
from omnistage.transport.tcp.channel import CHUNK_BYTES, TcpChannel
from omnistage.transport.values.shared_memory import MIN_BYTES

KEY = "k" * 32


def receive(channel):
    while (messages := channel.receive()) is None:
        readable(channel.fd)
    return messages


@pytest.fixture(scope="module")
def ends():
    with (
        closing(TcpChannel("tcp://127.0.0.1:0", KEY, bind=True)) as near,
        closing(TcpChannel(near.address, KEY, bind=False)) as far,
    ):
        far.send(Hello())
        far.flush()
        assert receive(near) == [Hello()]
        yield near, far


EDGES = [0, 1, MIN_BYTES - 1, MIN_BYTES, CHUNK_BYTES - 1, CHUNK_BYTES, 2 * CHUNK_BYTES + 1]


@settings(max_examples=25)
@given(st.lists(st.lists(st.sampled_from(EDGES), max_size=3), min_size=1, max_size=3))
def test_values_of_any_size_arrive_as_they_were_when_sent(ends, messages):
    near, far = ends
    random, expected = np.random.default_rng(0), []
    for id, sizes in enumerate(messages):
        arrays = [random.integers(0, 256, size, np.uint8) for size in sizes]
        expected.append([array.tobytes() for array in arrays])
        with pytest.raises(EncodeError):  # what it had set aside must not reach the next
            near.send(Reply(id, [np.zeros(MIN_BYTES), object()]))
        near.send(Reply(id, [arrays, expected[-1]]))
        for array in arrays:
            array[:] = 0
    near.flush()
    for reply, sent in zip(receive(far), expected, strict=True):
        assert [array.tobytes() for array in reply.value[0]] == reply.value[1] == sent


def test_max_payload_counts_what_is_set_aside():
    codec = Codec(local=False, out_of_band=True)
    codec.max_bytes = 2 * MIN_BYTES
    with pytest.raises(EncodeError, match="max_payload"):
        codec.encode(Reply(0, [np.zeros(MIN_BYTES, np.uint8), bytes(MIN_BYTES + 1)]))


def test_a_peer_on_another_machine_cannot_name_shared_memory():
    local = Codec()
    frame = local.frame([local.encode(Reply(0, np.zeros(MIN_BYTES)))])
    with pytest.raises(DecodeError, match="names shared memory"):
        Codec(local=False).decode(frame)
    local.pool.close()


def test_a_curve_client_that_lacks_the_secret_is_never_heard():
    with (
        closing(TcpChannel("tcp://127.0.0.1:0", KEY, bind=True, heartbeat_s=10)) as near,
        zmq.Context.instance().socket(zmq.DEALER) as stranger,
    ):
        stranger.curve_publickey, stranger.curve_secretkey = zmq.curve_keypair()
        stranger.curve_serverkey, stranger.linger = zmq.curve_keypair()[0], 0
        with stranger.get_monitor_socket(zmq.EVENT_DISCONNECTED) as hang_ups:
            stranger.connect(near.address)
            stranger.send(tcp.greeting())
            assert hang_ups.poll(30_000)
            stranger.disable_monitor()
        assert near.receive() is None and not near.peer and not near.is_lost()
