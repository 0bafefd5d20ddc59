"""Pipelines that share the processes of stages with the same options."""

import asyncio
import os
import signal
from contextlib import asynccontextmanager

import pytest

from omnistage import Chunk, ConfigError, DeadlineExceeded, StageAsleep, StageError
from omnistage.orchestrator.sharing import orchestrators_for
from tests.support import STEPS, function, gone, lines, one, pids, soon
from tests.support.painter import PAINTING, UNBATCHED
from tests.support.traces import events

pytestmark = pytest.mark.anyio


@asynccontextmanager
async def running(*configs):
    pipelines = orchestrators_for(configs)
    try:
        await asyncio.gather(*(omni.start() for omni in pipelines))
        yield pipelines
    finally:
        await asyncio.gather(*(omni.close(0) for omni in pipelines))


def shouting(name, **options):
    return {"stages": {name: function("shout", inputs={"text": "request.prompt"}) | options}}


async def test_a_shared_stage_keeps_each_pipelines_name_wiring_and_defaults(tmp_path):
    other = shouting("g", inputs={"text": "request.words"}, defaults={"mark": "?"}, optional=True)
    async with running(shouting("f"), other) as (first, second):
        assert pids(first, "f") == pids(second, "g")
        await second.start_timeline()
        assert (await first.generate("a"))["f"].value == "A!"
        assert (await second.generate({"words": "b"}))["g"].value == "B?"
        path = await second.stop_timeline(tmp_path / "timeline.json")
        assert len(events(path, name="running")) == 1
        with pytest.raises(StageError, match=r"^stage 'f'"):
            await first.generate("raise")
        (warning,) = (await second.generate({"words": "raise"})).warnings
        assert warning.startswith("stage 'g': KeyError")


async def test_other_options_or_transforms_or_the_same_pipeline_get_processes_of_their_own():
    transformed = {"text": {"from": "request.prompt", "transform": f"{STEPS}:echo"}}
    twice = {"stages": shouting("f")["stages"] | shouting("g")["stages"]}
    configs = twice, shouting("f", max_batch_size=2), shouting("f", inputs=transformed)
    async with running(*configs) as pipelines:
        all_pids = [each[0].pid for omni in pipelines for each in omni.health().values()]
        assert len(set(all_pids)) == 4


async def test_a_shared_stage_restarts_for_both_and_ends_with_the_last_pipeline():
    async with running(shouting("f"), shouting("g")) as (first, second):
        failures = []
        for omni in (first, second):
            omni.on_failure(failures.append)
        os.kill(pids(first)[0], signal.SIGKILL)
        await soon(lambda: len(failures) == 2)
        assert [(each.stage, each.error.stage) for each in failures] == [("f", "f"), ("g", "g")]
        await first.close()
        assert (await second.generate("b"))["g"].value == "B!"
        (pid,) = pids(second, "g")
    assert gone(pid)


async def test_a_pipeline_can_start_after_another_has_loaded_their_stage():
    first, second = orchestrators_for([shouting("f"), shouting("g")])
    async with first, second:
        assert (await second.generate("b"))["g"].value == "B!"


async def test_a_shared_stage_that_cannot_load_fails_both_pipelines():
    for omni in orchestrators_for([one("absent"), one("absent")]):
        with pytest.raises(ConfigError, match="absent"):
            await omni.start()


async def test_a_control_call_reaches_both_and_waits_for_the_requests_of_both(tmp_path):
    painter = PAINTING | UNBATCHED | {"inputs": {"prompt": "request.prompt"}}
    gate = function("wait_for", inputs={}, defaults={"path": str(tmp_path / "gate")})
    gated = {"stages": {"gate": gate, "q": painter | {"unless": "gate.value"}}}
    async with running({"stages": {"p": painter}}, gated) as (first, second):
        earlier = asyncio.ensure_future(second.generate("sea"))
        await soon(lambda: second.health()["gate"][0].in_flight)
        with pytest.raises(DeadlineExceeded):
            await first.sleep("p", timeout=0.1)
        (tmp_path / "gate").touch()
        await first.sleep("p")
        assert (await earlier)["q"].images
        with pytest.raises(StageAsleep, match=r"^stage 'q' is asleep"):
            await second.generate("sea")
        assert [ack.stage for ack in await second.wake_up("q")] == ["q"]
        assert (await first.generate("sea"))["p"].images


async def test_a_shared_stage_pauses_for_a_slow_reader_under_either_name(tmp_path):
    configs = [{"stages": {name: function("firehose")}} for name in "fg"]
    inputs = {"n": 40, "size": 2**20, "log": str(log := tmp_path / "log")}
    async with running(*configs) as (_, second), second.stream(inputs) as stream:
        await soon(lambda: len(lines(log)) >= 16)  # That fills the window.
        await soon(lambda: "g" in next(iter(second._pipeline.admission.requests.values()))._timers)
        assert sum([isinstance(event, Chunk) async for event in stream]) == 40


async def test_a_shared_stage_reuses_results_as_each_pipelines_own_option_says(tmp_path):
    cache = {"result_cache": str(tmp_path)}
    async with running(shouting("f") | cache, shouting("g", reuse=True) | cache) as pipelines:
        for omni, name in zip(pipelines, "fg", strict=True):
            results = [await omni.generate("https://example.com/a.png") for _ in range(2)]
            assert [result.stats[name].reused for result in results] == [False, name == "g"]
