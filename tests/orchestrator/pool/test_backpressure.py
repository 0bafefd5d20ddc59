"""Producers wait for their readers, and queues, payloads and aborted requests stay bounded."""

import asyncio
import gc
import random
import sys

import numpy as np
import psutil
import pytest

from benchmarks.chaos.census import segments_of
from omnistage import (
    Chunk,
    DeadlineExceeded,
    InvalidRequest,
    Orchestrator,
    Overloaded,
    Request,
    StageError,
)
from omnistage.orchestrator.pool.stage_request import StageRequest
from omnistage.orchestrator.request.runner import RequestRunner
from omnistage.stages import client
from omnistage.transport.codec import MAX_DEPTH
from tests.support import function, lines, loads, one, soon
from tests.support.steps import nested

pytestmark = pytest.mark.anyio
MB = 2**20


async def settled(omni, log):
    """Return how far a producer gets unread. An RPC is answered only between two steps."""
    counts = [-1, 0]
    while counts[-1] != counts[-2] or not counts[-1]:
        await asyncio.sleep(0.1)
        await omni.rpc("f", "jobs")
        counts.append(len(lines(log)))
    return counts[-1]


@pytest.mark.parametrize("name", ["firehose", "firehose_async"])
@pytest.mark.parametrize(("count", "size", "ahead"), [(120, MB, 16), (2500, 0, 1024)])
async def test_a_fast_producer_waits_for_a_slow_reader(tmp_path, name, count, size, ahead):
    log, taken = tmp_path / "log", 0
    async with (
        Orchestrator(one(name, **{"inline": True} if size else {"step_timeout": 0.3})) as omni,
        omni.stream({"n": count, "size": size, "log": log}) as events,
    ):
        assert await settled(omni, log) == ahead
        await asyncio.sleep(0 if size else 0.4)  # a pause does not count against step_timeout
        assert (await omni.generate({"n": 1, "size": 0}))["f"].value == [bytes(4)]
        async for event in events:
            if isinstance(event, Chunk):
                assert event.value == taken.to_bytes(4) + bytes(size)
                taken += 1
                assert taken % 100 or len(lines(log)) <= taken + ahead
        assert taken == count and omni.health()["f"][0].restarts == 0
    if size:
        assert event["f"].value is None and "keep_items" in event.warnings[0]
    else:
        assert len(event["f"].value) == count


async def test_a_long_streams_items_are_kept_if_the_caller_or_a_later_stage_wants_them():
    request = {"n": 70, "size": MB}
    later = function("echo", inline=True, inputs={"prompt": "f.value.69"})
    for more, options in (({}, {"keep_items": True}), ({"g": later}, {})):
        async with (
            Orchestrator({"stages": {"f": function("firehose", inline=True), **more}}) as omni,
            omni.stream(request, **options) as events,
        ):
            *_, result = [event async for event in events]
        assert len(result["f"].value) == 70 and not result.warnings


@pytest.mark.parametrize("max_active", [None, 1])
async def test_an_unread_stream_is_ended_only_if_it_keeps_others_waiting(max_active):
    config = one("count", inline=True, max_batch_size=1, stall_timeout=0.2) | {
        "max_active": max_active
    }
    async with Orchestrator(config) as omni:
        async with omni.stream({"n": 3000}) as events:
            await asyncio.sleep(0.6)
            assert len([event async for event in events]) == 3002
        async with omni.stream({"n": 3000}) as events:
            assert (await omni.generate({"n": 2}))["f"].value == [0, 1]
            with pytest.raises(DeadlineExceeded, match=r"not read for the stall_timeout of 0.2 s"):
                async for _ in events:
                    pass


async def test_ten_thousand_events_arrive_once_and_in_order_though_reads_are_cancelled():
    draws, got = random.Random(0), []
    async with Orchestrator(one("count")) as omni, omni.stream({"n": 10_000}) as events:
        while len(got) < 10_000:
            read = asyncio.ensure_future(anext(events))
            for _ in range(draws.randrange(3)):
                await asyncio.sleep(0)
            read.cancel()
            await asyncio.wait([read])
            got += [] if read.cancelled() else [read.result().value]
    assert got == list(range(10_000))


@pytest.mark.parametrize(("source", "limit"), [("f.value", None), ("request.prompt", 3)])
async def test_a_slow_stage_holds_back_a_fast_one_before_or_beside_it(tmp_path, source, limit):
    log, gate = tmp_path / "log", tmp_path / "gate"
    stages = {
        "f": function("logged", inline=True, defaults={"log": log}, max_batch_size=2),
        "slow": function(
            "gated",
            inline=True,
            inputs={"prompt": source},
            defaults={"gate": gate},
            max_batch_size=3,
        ),
    }
    async with Orchestrator({"stages": stages, "max_active": limit}) as omni:
        running = asyncio.gather(*(omni.generate(str(n)) for n in range(200)))
        assert await settled(omni, log) == (limit or 2 * (2 + 3))
        with pytest.raises(DeadlineExceeded):
            await omni.generate("late", timeout=0.05)
        gate.touch()
        results = await running
    assert [result["f"].value for result in results] == lines(log) == list(map(str, range(200)))
    assert results[-1].stats["f"].queue_s > 0.1


@pytest.mark.parametrize("batch", [1, 4, 64])
async def test_a_higher_priority_passes_every_queue(tmp_path, batch):
    log, gate = tmp_path / "log", tmp_path / "gate"
    config = one("logged", inline=True, defaults={"log": log, "gate": gate}, max_batch_size=batch)
    async with Orchestrator(config) as omni:
        calls = [asyncio.create_task(omni.generate("normal")) for _ in range(200)]
        await soon(lambda: lines(log))
        calls += [asyncio.create_task(omni.generate("idle", priority=-1))]
        calls += [asyncio.create_task(omni.generate("urgent", priority=5))]
        await soon(lambda: loads(omni) == [2 * batch + 1])
        await asyncio.sleep(0.2)  # for it to reach the stage
        gate.touch()
        await asyncio.gather(*calls)
        with pytest.raises(InvalidRequest, match="priority: expected an integer from -100 to 100"):
            await omni.generate("x", priority="high")
    assert lines(log).index("urgent") <= 2 and lines(log).index("idle") > 150


async def test_generate_many_passes_on_priorities(tmp_path):
    config = one("logged", inline=True, defaults={"log": tmp_path / "log"}) | {"max_active": 1}
    requests = ["first", Request("last", priority=0), "middle", Request("next", priority=2)]
    async with (
        Orchestrator(config) as omni,
        omni.generate_many(requests, priority=1) as outcomes,
    ):
        assert [index async for index, _ in outcomes] == [0, 3, 2, 1]


async def test_a_stuck_replica_takes_only_so_many_aborted_requests_and_calls(tmp_path, monkeypatch):
    monkeypatch.setattr(client, "MAX_CALLS", 5)
    log, gate = tmp_path / "log", tmp_path / "gate"
    config = one("logged", inline=True, defaults={"log": log, "gate": gate}, max_batch_size=2)
    async with Orchestrator(config) as omni:
        held = asyncio.create_task(omni.generate("held"))
        await soon(lambda: lines(log))
        sent = 0
        for _ in range(50):
            async with omni.stream("dropped"):
                sent += loads(omni)[0] - 1
        assert sent == 3
        for expected in [DeadlineExceeded] * 5 + [Overloaded]:
            with pytest.raises(expected):
                await omni.rpc("f", "jobs", timeout=0.01)
        gate.touch()
        await held
        await omni.generate("after")
        assert await omni.rpc("f", "jobs") == [0]


async def test_a_payload_over_the_limit_fails_alone_in_either_direction():
    async with Orchestrator(one("zeros", max_payload="1MiB")) as omni:
        huge = np.broadcast_to(0, 10**15)  # refused before it is copied
        for size in (bytes(2 * MB), huge, [np.zeros(40_000)] * 4):
            with pytest.raises(InvalidRequest, match="max_payload is 1048576"):
                await omni.generate({"size": size})
        with pytest.raises(StageError, match="max_payload is 1048576"):
            await omni.generate({"size": 2 * MB})
        with pytest.raises(StageError, match="xxxx"):  # its message and traceback are over it
            await omni.generate({"size": "x" * (MB - 1000)})
        assert len((await omni.generate({"size": MB - 1000}))["f"].value) == MB - 1000
        assert omni.health()["f"][0].restarts == 0


async def test_nesting_up_to_the_limit_crosses_and_more_fails_alone():
    stages = {"f": function("nested"), "g": function("echo", inputs={"prompt": "f.value"})}
    async with Orchestrator({"stages": stages}) as omni:
        assert (await omni.generate({"depth": MAX_DEPTH}))["g"].value == nested(MAX_DEPTH)
        for depth in (MAX_DEPTH + 1, 980, 100_000):
            with pytest.raises(StageError, match="nested over 256 levels"):
                await omni.generate({"depth": depth})
            with pytest.raises(InvalidRequest, match="nested over 256 levels"):
                await omni.generate({"depth": nested(depth)})
        assert omni.health()["f"][0].restarts == 0


@pytest.mark.skipif(sys.platform != "linux", reason="counts shared-memory segments")
async def test_thousands_of_aborts_and_dropped_streams_leave_nothing():
    def held():
        gc.collect()
        objects = sum(type(each) in (RequestRunner, StageRequest) for each in gc.get_objects())
        return objects, len(segments_of(psutil.Process().pid))

    before = held()
    stages = {
        "f": function("echo", inputs={"prompt": "request.prompt"}),
        "g": function("count", inputs={"n": "request.n"}),
    }
    async with Orchestrator({"stages": stages}) as omni:
        request = {"prompt": np.zeros(40_000), "n": 10**9}
        for cycle in range(5200):
            async with omni.stream(request) as events:
                if cycle % 26 == 0:
                    await anext(events), await anext(events)
            if cycle % 10 == 0:
                await asyncio.sleep(0)
        del events
        await omni.generate({"prompt": 0, "n": 0})
        assert [await omni.rpc(name, "jobs") for name in stages] == [[0], [0]]
        assert loads(omni) == loads(omni, "g") == [0]
        assert held()[0] <= before[0]
    assert held()[1] <= before[1]
