"""The channel on an event loop."""

import asyncio

import pytest

from omnistage.transport.channel import Channel, LoopChannel
from omnistage.transport.messages import Abort


@pytest.mark.anyio
async def test_a_flood_arrives_in_order_and_leaves_the_loop_its_turns():
    ours, theirs = (Channel("inproc://flood", bind=bind) for bind in (True, False))
    for frame in range(200):
        for number in range(100):
            theirs.send(Abort(100 * frame + number))
        theirs.flush()
    got, turns = [], []
    channel = LoopChannel(ours, got.append, pytest.fail, pytest.fail)
    try:
        async with asyncio.timeout(60):
            while len(got) < 20_000:
                before = len(got)
                channel.send(Abort(0))  # each flush is a wake-up too
                await asyncio.sleep(0)
                turns.append(len(got) - before)
    finally:
        channel.close()
        theirs.close()
    assert [message.id for message in got] == list(range(20_000))
    assert max(turns) < 2500


@pytest.mark.anyio
async def test_a_closed_channel_schedules_nothing_for_segments_that_it_cannot_give_back():
    ours = Channel("inproc://closed", bind=True)
    channel = LoopChannel(ours, pytest.fail, pytest.fail, pytest.fail)
    channel.close()
    ours.releases.append(3)  # As when the caller drops a tensor later.
    channel.drain()
    assert not channel._scheduled
