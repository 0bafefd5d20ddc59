import asyncio
import os
import signal

import pytest

from omnistage import Orchestrator, Result, StageDied, TextDelta
from tests.support import function, one

pytestmark = pytest.mark.anyio


async def test_requests_go_to_the_least_loaded_replica(tmp_path):
    a, b = str(tmp_path / "a"), str(tmp_path / "b")
    async with Orchestrator(one("meet", replicas=2)) as omni:
        results = await asyncio.gather(
            omni.generate({"mine": a, "theirs": b}), omni.generate({"mine": b, "theirs": a})
        )
        assert {r["f"].value for r in results} == {r.ranks[0].pid for r in omni.health()["f"]}
        assert await omni.rpc("f", "jobs") == [0, 0]


async def test_a_request_that_kills_its_stage_fails_alone():
    async with Orchestrator(one("act")) as omni:
        calls = map(omni.generate, ["a", "kill", "b", "c"])
        a, poison, b, c = await asyncio.gather(*calls, return_exceptions=True)
        assert [result["f"].value for result in (a, b, c)] == ["a", "b", "c"]
        assert isinstance(poison, StageDied) and "SIGKILL" in str(poison)
        assert omni.health()["f"][0].restarts == 3


@pytest.mark.parametrize("vary", [False, True])
async def test_a_retry_neither_repeats_nor_contradicts_the_stream(tmp_path, vary):
    marker, seen = tmp_path / "died", ""
    async with Orchestrator(one("die_once")) as omni:
        try:
            async with omni.stream({"marker": str(marker), "vary": vary}) as events:
                async for outcome in events:
                    seen += outcome.text if isinstance(outcome, TextDelta) else ""
                    if seen == "ab":
                        marker.touch()
        except StageDied as error:
            outcome = error
    assert (seen, type(outcome)) == (("ab", StageDied) if vary else ("abcd", Result))


async def test_a_stage_that_cannot_load_again_fails_requests_at_once(tmp_path):
    (code := tmp_path / "step.py").write_text("def f(): pass")
    async with Orchestrator({"stages": {"f": {"type": "function", "call": f"{code}:f"}}}) as omni:
        code.write_text("raise OSError('no more')")
        os.kill(omni.health()["f"][0].pid, signal.SIGKILL)
        for _ in range(2):
            with pytest.raises(StageDied, match=r"is down.*no more"):
                await omni.generate({})
        assert omni.health()["f"][0].state == "failed"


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
