"""Requests that share stages neither deadlock nor fill the memory."""

import asyncio

import pytest

from omnistage import DeadlineExceeded, ItemDone, Orchestrator, Result
from omnistage.orchestrator.pool import backlog
from omnistage.orchestrator.pool.change import Change
from omnistage.orchestrator.request import map as map_node
from omnistage.orchestrator.request import streams
from omnistage.transport.codec import Codec
from tests.support import lines, loads, soon
from tests.support.inline import chunks, each, step

pytestmark = pytest.mark.anyio


async def at_rest(omni, stage):
    """Wait until a stage has nothing to do."""
    await soon(lambda: loads(omni, stage) == [0])


async def crossed_readers(tmp_path, **source):
    """Run two requests such that each holds one reader's only slot and waits for the other's."""
    stages = {
        "source": step("numbers", **source),
        "singles": step("length", inputs=chunks("source"), max_batch_size=1),
        "pairs": step("length", inputs=chunks("source", size=2), max_batch_size=1),
    }
    async with Orchestrator({"stages": stages}) as omni:
        first = asyncio.create_task(omni.generate({"n": 1500, "gate": tmp_path / "go"}, timeout=60))
        await soon(lambda: loads(omni, "singles") == [1])
        second = asyncio.create_task(omni.generate({"n": 1500}, timeout=60))
        await soon(lambda: loads(omni, "pairs") == [1])
        (tmp_path / "go").touch()
        return await asyncio.gather(first, second, return_exceptions=True)


async def test_two_requests_that_each_hold_one_reader_both_finish(tmp_path):
    results = await crossed_readers(tmp_path)
    assert [(r["singles"].value, r["pairs"].value) for r in results] == [(1500, 750)] * 2


async def test_beyond_the_buffer_one_of_them_gives_way(tmp_path, monkeypatch):
    monkeypatch.setattr(streams, "MAX_BUFFERED_BYTES", 2**14)
    outcomes = await crossed_readers(tmp_path, stall_timeout=0.5)
    (error,) = (outcome for outcome in outcomes if not isinstance(outcome, Result))
    assert "stall_timeout" in str(error)


async def test_an_unread_stream_gives_up_its_slot_beside_one_that_is_read():
    async def read(events):
        async for _ in events:
            pass

    stage = step("numbers", max_batch_size=2, stall_timeout=0.3)
    async with (
        Orchestrator({"stages": {"f": stage}}) as omni,
        omni.stream({}) as unread,
        omni.stream({"gap": 0.01}) as events,
    ):
        reader = asyncio.create_task(read(events))
        assert (await omni.generate({"n": 2}, timeout=30))["f"].value == [0, 1]
        assert not reader.done()
        reader.cancel()
        with pytest.raises(DeadlineExceeded, match="stall_timeout"):
            await read(unread)


async def test_a_drain_waits_for_begun_maps_and_holds_back_others(tmp_path):
    log, gate = tmp_path / "log", tmp_path / "gate"
    stage = step("held", inputs={"value": each("request.items")}, max_batch_size=1)
    stage["defaults"] = {"log": log, "gate": gate}

    async def seen_at_the_safe_point():
        async with Change(omni._pipeline.pool("f"), "f", 30).safe_point(drain=True):
            return lines(log)

    async with Orchestrator({"stages": {"f": stage}}) as omni:
        begun = asyncio.create_task(omni.generate({"items": ["old"] * 20}))
        await soon(lambda: lines(log))
        change = asyncio.create_task(seen_at_the_safe_point())
        later = asyncio.create_task(omni.generate({"items": ["new"] * 2}))
        await omni.rpc("f", "jobs")
        gate.touch()
        assert await change == ["old"] * 20
        assert len((await begun)["f"]) == 20 and len((await later)["f"]) == 2


async def test_a_maps_common_input_is_sent_once_and_each_item_gets_its_own_copy(monkeypatch):
    codecs, decode = set(), Codec.decode
    monkeypatch.setattr(Codec, "decode", lambda *args: codecs.add(args[0]) or decode(*args))
    stage = step("spoil", inputs={"line": each("request.lines"), "lines": "request.lines"})
    async with Orchestrator({"stages": {"f": stage | {"replicas": 2}}}) as omni:
        result = await omni.generate({"lines": ["x" * 100] * 500})
        await omni.rpc("f", "jobs")
        assert not any(codec._shared for codec in codecs)
    assert [output.value for output in result["f"]] == [501] * 500
    assert sum(codec.encoded_bytes for codec in codecs) < 10 * (100 * 500)


def items_for_a_reader(log, **options):
    make = step("kibibytes", inputs={"size": each("request.sizes")}, defaults={"log": log})
    stages = {
        "make": make | {"max_batch_size": 1, **options},
        "count": step("length", inputs=chunks("make"), max_batch_size=1),
    }
    return {"stages": stages, "outputs": ["count"]}


async def test_items_wait_for_a_caller_that_does_not_read(tmp_path, monkeypatch):
    monkeypatch.setattr(map_node, "STREAM_WINDOW", 10 * 2**10)
    async with (
        Orchestrator(items_for_a_reader(tmp_path / "log")) as omni,
        omni.stream({"sizes": [1] * 100}) as events,
    ):
        await at_rest(omni, "make")
        assert len(lines(tmp_path / "log")) <= 12
        seen = [event async for event in events]
    assert sum(isinstance(event, ItemDone) for event in seen) == seen[-1]["count"].value == 100


async def test_unread_items_give_up_their_readers_slot(tmp_path, monkeypatch):
    monkeypatch.setattr(map_node, "STREAM_WINDOW", 10 * 2**10)
    async with (
        Orchestrator(items_for_a_reader(tmp_path / "log", stall_timeout=0.2)) as omni,
        omni.stream({"sizes": [1] * 100}) as events,
    ):
        await at_rest(omni, "make")
        assert (await omni.generate({"sizes": [1]}, timeout=30))["count"].value == 1
        with pytest.raises(DeadlineExceeded, match="stall_timeout"):
            async for _ in events:
                pass


async def test_outputs_do_not_pile_up_before_a_slow_stage(tmp_path, monkeypatch):
    monkeypatch.setattr(backlog, "MAX_BACKLOG_BYTES", 1000 * 2**10)
    log, gate = tmp_path / "log", tmp_path / "gate"
    stages = {
        "make": step("kibibytes", defaults={"log": log}, max_batch_size=1),
        "slow": step("held", inputs={"value": "make.value"}, defaults={"gate": gate}),
    }
    async with Orchestrator({"stages": stages}) as omni:
        calls = asyncio.gather(*(omni.generate({"size": 100}, timeout=60) for _ in range(50)))
        await soon(lambda: lines(log))
        await at_rest(omni, "make")
        assert 10 <= len(lines(log)) <= 12
        await omni.generate({"size": 1}, outputs=["make"], timeout=30)  # it adds to no backlog
        gate.touch()
        assert len(await calls) == 50


async def test_two_branches_with_full_backlogs_do_not_wait_for_each_other(monkeypatch):
    monkeypatch.setattr(backlog, "MAX_BACKLOG_BYTES", 0)
    stages = {
        "left": step("kibibytes", max_batch_size=1),
        "right": step("kibibytes", max_batch_size=7),
        "join": step("held", inputs={"value": ["left.value", "right.value"]}),
    }
    async with Orchestrator({"stages": stages}) as omni:
        calls = (
            omni.generate({"size": 64}, priority=n % 3, tenant=str(n % 5), timeout=60)
            for n in range(150)
        )
        assert {len(result["join"].value) for result in await asyncio.gather(*calls)} == {2**16}
