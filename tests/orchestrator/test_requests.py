"""The API for requests: generate, stream, generate_many and abort."""

import asyncio
import itertools
from concurrent.futures import ThreadPoolExecutor

import anyio
import pytest
import uvloop

from omnistage import (
    Aborted,
    DeadlineExceeded,
    InvalidRequest,
    Orchestrator,
    Overloaded,
    Request,
    StageDone,
    StageError,
    SyncOrchestrator,
)
from tests.support import function, one

pytestmark = pytest.mark.anyio

DIAMOND = {
    "stages": {
        "end": function("join", inputs={"left": "left.value", "right": "right.value"}),
        "start": function("echo"),
        "left": function("shout", inputs={"text": "start.value"}),
        "right": function("act", inputs={"prompt": "start.value"}),
    },
    "outputs": ["end", "left"],
}


@pytest.fixture(scope="module")
async def diamond():
    async with Orchestrator(DIAMOND) as omni:
        yield omni


async def test_fan_out_and_fan_in_keep_requests_apart(diamond):
    calls = (diamond.generate(f"r{n}", params={"left": {"mark": str(n)}}) for n in range(500))
    results = await asyncio.gather(*calls)
    assert [result["end"].value for result in results] == [f"R{n}{n}|r{n}" for n in range(500)]
    assert len({result.request_id for result in results}) == 500
    assert list(results[0]) == ["end", "left"] and set(results[0].stats) == set(DIAMOND["stages"])


async def test_a_stream_reports_each_stage_then_the_result(diamond):
    async with diamond.stream("nap", request_id="mine", seed=7) as events:
        *done, result = [event async for event in events]
    assert all(isinstance(event, StageDone) for event in done)
    assert [event.stage for event in done] == ["start", "left", "right", "end"]
    assert (result.request_id, result.seed) == ("mine", 7)
    assert result.stats["right"].run_s >= 0.4 and result.stats["right"].peak_memory_mb > 10


async def test_an_error_comes_as_itself_with_the_finished_outputs(diamond):
    with pytest.raises(StageError) as caught:
        async with diamond.stream("raise") as events:
            async for _ in events:
                pass
    assert caught.value.stage in ("left", "right")
    assert {name: out.value for name, out in caught.value.outputs.items()} == {"start": "raise"}


@pytest.mark.parametrize(
    ("request_", "options", "told"),
    [
        ("x", {"params": {"lfet": {}}}, "did you mean 'left'"),
        ("x", {"params": {"left": {"marc": 1}}}, "stage 'left': unknown argument 'marc'"),
        ("x", {"params": {"left": {"text": 1}}}, "as a parameter and as an input"),
        ("x", {"params": {"left": 3}}, "params.left: expected a mapping"),
        ({}, {}, "stage 'start': missing 'prompt'"),
        ({"promt": "x"}, {}, "did you mean 'prompt'"),
        (["x"], {}, "not list"),
        ("x", {"seed": -1}, "seed"),
        ("x", {"seed": "7"}, "seed"),
        ("x", {"request_id": ""}, "request_id"),
        ("x", {"timeout": float("nan")}, "timeout"),
    ],
)
async def test_a_bad_request_is_refused_before_any_stage_runs(diamond, request_, options, told):
    with pytest.raises(InvalidRequest, match=told) as caught:
        await diamond.generate(request_, **options)
    assert caught.value.outputs == {}


async def test_an_id_is_refused_only_while_it_is_live(diamond):
    async with diamond.stream("a", request_id="same") as events:
        with pytest.raises(InvalidRequest, match="running already"):
            await diamond.generate("b", request_id="same")
        *_, result = [event async for event in events]
        again = asyncio.create_task(diamond.generate("nap", request_id="same"))
        await asyncio.sleep(0)
    assert (result["left"].value, (await again)["left"].value) == ("A!", "NAP!")


async def test_missing_empty_and_equal_ids_at_once_mix_nothing_up(diamond):
    ids = [None, "", "same", "same", None]
    calls = (diamond.generate(word, request_id=id) for word, id in zip("abcde", ids, strict=True))
    a, empty, c, twin, e = await asyncio.gather(*calls, return_exceptions=True)
    assert [result["left"].value for result in (a, c, e)] == ["A!", "C!", "E!"]
    assert len({result.request_id for result in (a, c, e)}) == 3
    assert isinstance(empty, InvalidRequest) and isinstance(twin, InvalidRequest)


async def test_aborts_at_every_hand_off_leave_nothing_behind(diamond):
    for cycle in range(400):
        async with diamond.stream("x", request_id="r") as events:
            for _ in range(cycle % 5):
                await anext(events)
            await diamond.abort("r")
            assert not await diamond.abort("r")
    assert [await diamond.rpc(stage, "jobs") for stage in DIAMOND["stages"]] == [[0]] * 4
    assert all(replicas[0].in_flight == 0 for replicas in diamond.health().values())
    assert (await diamond.generate("y"))["end"].value == "Y!|y"


async def test_abort_cancel_deadline_and_close_all_end_a_request():
    async with Orchestrator(one("forever") | {"max_requests": 3, "drain_timeout": 0.1}) as omni:
        with pytest.raises(DeadlineExceeded):
            await omni.generate({}, timeout=0.05)
        with anyio.move_on_after(0.05):
            await omni.generate({})
        aborted, cancelled, closed = (
            asyncio.create_task(omni.generate({}, request_id=id)) for id in "abc"
        )
        await asyncio.sleep(0)
        with pytest.raises(Overloaded, match="3 requests"):
            await omni.generate({})
        assert await omni.abort("a")
        cancelled.cancel()
        with pytest.raises(Aborted, match="'a' was aborted"):
            await aborted
        await asyncio.wait([cancelled])
        assert await omni.rpc("f", "jobs") == [1]
    for late in (closed, omni.generate({})):
        with pytest.raises(Aborted, match="closed"):
            await late


async def test_an_optional_stage_that_fails_or_is_empty_gives_way_to_the_fallback():
    stages = {
        "a": function("act", optional=True, inputs={"prompt": "request.first"}),
        "b": function("echo", inputs={"prompt": ["a.value.0", "a.value", "request.second"]}),
    }
    async with Orchestrator({"stages": stages}) as omni:
        for first, expected in (("raise", "spare"), (" ", "spare"), (0, 0), (["deep"], "deep")):
            result = await omni.generate({"first": first, "second": "spare"})
            assert result["b"].value == expected
            assert ("a" in result, bool(result.warnings)) == (first != "raise", first == "raise")
        with pytest.raises(InvalidRequest, match=r"missing 'prompt'.*ZeroDivisionError"):
            await omni.generate({"first": "raise"})
        with pytest.raises(InvalidRequest, match="unknown input 'third'"):
            await omni.generate({"first": 1, "third": 3})


async def test_stages_load_side_by_side_and_overlap_across_requests(tmp_path):
    x, y, a, b = (str(tmp_path / name) for name in "xyab")
    stages = {
        "x": function("Counter", init_kwargs={"meeting": [x, y]}, inputs={}),
        "y": function("Counter", init_kwargs={"meeting": [y, x]}, inputs={}),
        "first": function("meet", inputs={}),
        "second": function("keywords", inputs={"after": "first.value"}),
    }
    async with Orchestrator({"stages": stages}) as omni:
        passing = omni.generate({}, params={"first": {"mine": a, "theirs": a}})
        held = {"first": {"mine": a, "theirs": b}}
        passing, held = map(asyncio.create_task, (passing, omni.generate({}, params=held)))
        await passing  # through `second`, while `first` holds the other
        assert not held.done()
        (tmp_path / "b").touch()
        assert (await held)["y"].value == 2


async def test_generate_many_reads_lazily_and_yields_errors_as_outcomes(diamond):
    read = itertools.count()

    def requests():
        yield from ("a", "raise", 5, Request("b", seed=3, params={"left": {"mark": "?"}}))
        while True:
            yield str(next(read))

    outcomes = {}
    async with diamond.generate_many(requests(), concurrency=5) as stream:
        async for index, outcome in stream:
            outcomes[index] = outcome
            if len(outcomes) >= 50 and outcomes.keys() >= {0, 1, 2, 3}:
                break
    assert next(read) <= len(outcomes) + 5 - 4
    assert isinstance(outcomes[1], StageError) and isinstance(outcomes[2], InvalidRequest)
    assert (outcomes[0]["left"].value, outcomes[3]["left"].value, outcomes[3].seed) == (
        "A!",
        "B?",
        3,
    )
    assert all(replicas[0].in_flight == 0 for replicas in diamond.health().values())


async def test_generate_many_delivers_while_its_source_waits_and_passes_on_its_error(diamond):
    delivered = asyncio.Event()

    async def requests():
        yield "a"
        await delivered.wait()
        yield "b"
        raise OSError("the source broke")

    seen = []
    with pytest.raises(OSError, match="the source broke"):
        async with diamond.generate_many(requests()) as stream:
            async for _, result in stream:
                seen.append(result["left"].value)
                delivered.set()
    assert seen == ["A!", "B!"]


async def test_generate_many_waits_when_the_pipeline_is_full():
    async with (
        Orchestrator(one("echo") | {"max_requests": 2}) as omni,
        omni.generate_many(map(str, range(30)), concurrency=10) as stream,
    ):
        got = {index: result["f"].value async for index, result in stream}
    assert got == {n: str(n) for n in range(30)}


async def test_the_sync_api_works_inside_a_running_loop():
    with SyncOrchestrator(one("act")) as omni:
        assert omni.generate("a")["f"].value == "a"
        with pytest.raises(StageError), omni.stream("raise") as events:
            list(events)
        with omni.generate_many(word for word in "abc") as outcomes:
            assert {i: result["f"].value for i, result in outcomes} == dict(enumerate("abc"))
        assert omni.rpc("f", "jobs") == [0] and not omni.abort("nothing")
    assert omni.health()["f"][0].state == "stopped"


@pytest.mark.parametrize("run", [asyncio.run, uvloop.run])
def test_any_asyncio_loop_works(run):
    async def main():
        async with Orchestrator(one("echo")) as omni:
            return (await omni.generate("hi"))["f"].value

    with ThreadPoolExecutor() as pool:
        assert pool.submit(run, main()).result() == "hi"


async def test_every_request_is_checked_and_gets_its_own_copy_of_the_defaults():
    async with Orchestrator(one("join", defaults={"right": "r"})) as omni:
        for _ in range(2):
            result = await omni.generate({"left": "l"})
            assert result.params["f"] == {"right": "r"}
            result.params["f"]["right"] = "spoilt"
            assert (await omni.generate({"left": "l", "right": "x"})).params["f"] == {}
            for inputs, params, told in (
                ({}, None, "missing 'left'"),
                ({"left": "l", "lft": 2}, None, "unknown argument 'lft'"),
                ({"left": "l"}, [], "params: expected a mapping"),
            ):
                with pytest.raises(InvalidRequest, match=told):
                    await omni.generate(inputs, params=params)
            with pytest.raises(InvalidRequest, match="given as a parameter and as an input"):
                await omni.generate({"left": "l"}, params={"f": {"left": "x"}})


async def test_a_missing_argument_names_the_input_that_it_comes_from():
    stage = function("shout", inputs={"text": "request.review"}, inline=True)
    async with Orchestrator({"stages": {"f": stage}}) as omni:
        with pytest.raises(
            InvalidRequest, match="missing 'text', which comes from the input 'review'"
        ):
            await omni.generate({})
