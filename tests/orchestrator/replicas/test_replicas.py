"""Routing among a stage's replicas, and scaling and restarting them under load."""

import asyncio
import itertools
import os
import signal

import pytest

from omnistage import (
    Aborted,
    Chunk,
    ConfigError,
    InvalidRequest,
    Orchestrator,
    StageDied,
    StageError,
)
from tests.support import function, gone, loads, one, pids, soon, states

pytestmark = pytest.mark.anyio


async def test_requests_go_to_the_least_loaded_replica(tmp_path):
    a, b = str(tmp_path / "a"), str(tmp_path / "b")
    async with Orchestrator(one("meet", replicas=2)) as omni:
        results = await asyncio.gather(
            omni.generate({"mine": a, "theirs": b}), omni.generate({"mine": b, "theirs": a})
        )
        assert {r["f"].value for r in results} == {r.ranks[0].pid for r in omni.health()["f"]}
        assert await omni.rpc("f", "jobs") == [0, 0]


@pytest.mark.preloaded_torch
async def test_threads_go_to_the_stages_that_are_busy(tmp_path, monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "2")
    stages = {
        "a": function("Threaded", inputs={}),
        "b": function("Threaded", inputs={"gate": "a.value.none"}),
        "fixed": function("Threaded", inputs={"gate": "b.value.none"}, threads=1),
    }
    async with Orchestrator({"stages": stages}) as omni:
        lone = await omni.generate({})
        assert [lone[name].value for name in stages] == [2, 2, 1]
        first = asyncio.create_task(omni.generate({}))
        held = asyncio.create_task(omni.generate({}, params={"a": {"gate": str(tmp_path / "x")}}))
        assert (await first)["b"].value == 1  # `a` was busy with the second request
        (tmp_path / "x").touch()
        assert (await held)["b"].value == 2


async def test_a_request_prefers_the_replica_that_can_batch_it(tmp_path):
    config = one("where_all", batched=True, replicas=2, defaults={"gate": tmp_path / "gate"})
    async with Orchestrator(config) as omni:
        sizes = [1, 2, 2, 1, 1, 1, 2, 2]
        calls = [omni.generate({"item": 0}, params={"f": {"size": size}}) for size in sizes]
        running = asyncio.gather(*calls)
        await soon(lambda: sum(loads(omni)) == len(sizes))
        (tmp_path / "gate").touch()
        assert [pids(omni).index(r["f"].value) + 1 for r in await running] == sizes


async def test_each_replica_has_its_own_devices_and_environment(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "2,3")
    each = [{"devices": 1, "env": {"A": "own"}}, {"devices": [1, 0]}, {}]
    config = one("where", per_replica=each, devices=0, env={"A": "shared", "B": 1})
    async with Orchestrator(config) as omni:
        await omni.scale("f", 4)

        async def seen(name):
            results = await asyncio.gather(*(omni.generate({"name": name}) for _ in range(4)))
            return [result["f"].value for result in results]

        assert await seen("CUDA_VISIBLE_DEVICES") == ["3", "3,2", "2", "3"]
        assert await seen("A") == ["own", "shared", "shared", "own"]
        assert await seen("B") == ["1"] * 4


@pytest.mark.parametrize(
    "stage",
    [
        function("where", devices=2),
        {"type": "text", "model": "a/b", "device": 2},
        {"type": "text", "model": "a/b", "per_replica": [{"device": "cuda:2"}]},
    ],
)
async def test_a_device_outside_the_parents_is_refused(monkeypatch, stage):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "2,3")
    with pytest.raises(ConfigError, match=r"'f'.*2 was asked for.*DEVICES=2,3 has 2"):
        await Orchestrator({"stages": {"f": stage}}).start()


@pytest.mark.parametrize("replicas", [1, 2])
async def test_scaling_and_restarting_under_load_drop_nothing(replicas):
    served, numbers, calls = set(), itertools.count(), []

    async def use():
        while not done:
            served.add((await omni.generate({}))["f"].value)
            if next(numbers) % 20 == 0:
                calls.append(await omni.rpc("f", "jobs"))

    async with Orchestrator(one("gated", replicas=replicas, retries=0)) as omni:
        done, before = False, pids(omni)
        users = asyncio.gather(*(use() for _ in range(30)))
        await omni.scale("f", 3)
        assert states(omni) == ["ready"] * 3 and pids(omni)[:replicas] == before
        await soon(lambda: served == set(pids(omni)))
        before = pids(omni)
        await omni.scale("f", replicas)
        assert pids(omni) == before[:replicas] and all(map(gone, before[replicas:]))
        await omni.restart("f")
        assert states(omni) == ["ready"] * replicas and all(map(gone, before))
        await soon(lambda: served.issuperset(pids(omni)))
        done = True
        await users
    assert calls


async def test_a_draining_replica_finishes_its_work_while_the_other_serves(tmp_path):
    gate = {"gate": tmp_path / "gate"}
    async with Orchestrator(one("gated", replicas=2, retries=0)) as omni:
        held, before = asyncio.create_task(omni.generate(gate)), pids(omni)
        await soon(lambda: loads(omni) == [1, 0])
        restarting = asyncio.create_task(omni.restart("f"))
        await soon(lambda: states(omni) == ["draining", "ready"])
        assert (await omni.generate({}))["f"].value == before[1]
        restarting.cancel()  # the restart goes on
        gate["gate"].touch()
        assert (await held)["f"].value == before[0]
        await omni.scale("f", 2)  # it waits its turn
        assert states(omni) == ["ready", "ready"] and not set(before) & set(pids(omni))


async def test_a_stream_that_outlasts_the_drain_moves_to_the_new_process():
    async with Orchestrator(one("count")) as omni, omni.stream({"n": 5000}) as events:
        first = await anext(events)
        await omni.restart("f", drain=0.1)
        *rest, _, _ = [event async for event in events]
    assert [first, *rest] == [Chunk(n, "f") for n in range(5000)]


async def test_new_code_that_cannot_load_stops_a_change_and_the_rest_serve(tmp_path):
    broken = tmp_path / "broken"
    config = one("Fragile", init_kwargs={"broken": broken}, replicas=2, max_restarts=0)
    async with Orchestrator(config) as omni:
        broken.touch()
        before = pids(omni)
        with pytest.raises(StageError, match="no more"):
            await omni.scale("f", 4)
        assert pids(omni) == before
        for _ in range(2):
            with pytest.raises(StageError, match="no more"):
                await omni.restart("f")
            assert states(omni) == ["failed", "ready"]
        await omni.scale("f", 1)
        assert [(r.index, r.pid) for r in omni.health()["f"]] == [(1, before[1])]
        assert (await omni.generate("x"))["f"].value == "x"
        for arguments in (("f", 0), ("f", 1.5), ("g", 1)):
            with pytest.raises(InvalidRequest):
                await omni.scale(*arguments)


async def test_closing_ends_a_change_that_is_under_way(tmp_path):
    async with Orchestrator(one("gated") | {"drain_timeout": 0}) as omni:
        held = asyncio.create_task(omni.generate({"gate": tmp_path / "never"}))
        await soon(lambda: loads(omni) == [1])
        changes = asyncio.gather(omni.restart("f"), omni.scale("f", 3), return_exceptions=True)
        await soon(lambda: states(omni) == ["draining"])
    errors = [*await changes, *await asyncio.gather(held, return_exceptions=True)]
    assert [type(error) for error in errors] == [Aborted] * 3
    assert states(omni) == ["stopped"] and all(map(gone, pids(omni)))


async def test_an_rpc_that_fails_on_some_replicas_says_which(tmp_path):
    each = [{"env": {"FLAVOUR": flavour}} for flavour in ("fine", "raise", "kill")]
    config = one("Fragile", init_kwargs={"broken": tmp_path / "no"}, per_replica=each)
    async with Orchestrator(config) as omni:
        told = r"(?s)2 of 3 replicas\nreplica 1: .*on purpose\nreplica 2: .*SIGKILL"
        with pytest.raises(StageError, match=told) as caught:
            await omni.rpc("f", "flavour")
    fine, raised, died = (caught.value.answers[index] for index in range(3))
    assert (fine, type(raised), type(died)) == ("fine", StageError, StageDied)


async def test_a_replica_that_dies_while_it_drains_loses_nothing(tmp_path):
    async with Orchestrator(one("gated", replicas=2)) as omni:
        held = asyncio.gather(*(omni.generate({"gate": tmp_path / "gate"}) for _ in range(2)))
        await soon(lambda: loads(omni) == [1, 1])
        scaling = asyncio.create_task(omni.scale("f", 1))
        await soon(lambda: states(omni) == ["ready", "draining"])
        os.kill(pids(omni)[1], signal.SIGKILL)
        await scaling
        (tmp_path / "gate").touch()
        assert [result["f"].value for result in await held] == pids(omni) * 2
