"""Functions that call other stages, each in a process of its own."""

import asyncio
import os
import random
import signal

import pytest
import torch
from diffusers import DiffusionPipeline

from omnistage import (
    Aborted,
    CallDone,
    Chunk,
    ConfigError,
    DeadlineExceeded,
    InvalidRequest,
    Orchestrator,
    Request,
    StageDied,
    StageError,
    SyncOrchestrator,
    TextDelta,
)
from omnistage.orchestrator.config.schema import load_config
from omnistage.orchestrator.config.subgraph import subgraph
from tests.support import (
    PAINTER,
    ROOT,
    SMOL,
    distance,
    eventually,
    function,
    pids,
    soon,
    states,
    together,
)
from tests.support.diffusion import SMALL
from tests.support.painter import PAINTING
from tests.support.traces import events, inside

pytestmark = pytest.mark.anyio


def step(name, **options):
    return {"type": "function", "call": f"{ROOT}/tests/support/call_steps.py:{name}", **options}


def calling(name, tool, top=None, **options):
    return {"stages": {"tool": tool, "f": step(name, calls=["tool"], **options)}, **(top or {})}


@pytest.fixture
def marks(tmp_path):
    return {name: str(tmp_path / name) for name in ("started", "closed", "gate")}


def test_a_loop_calls_a_stage_that_has_no_output_but_has_stats_and_events():
    with (
        SyncOrchestrator(calling("until", step("double"))) as omni,
        omni.stream({"n": 10}) as stream,
    ):
        *before, result = stream
    assert result.outputs.keys() == {"f"} and result["f"].value == 160
    calls = [event for event in before if isinstance(event, CallDone)]
    assert [(c.stage, c.caller, c.call, c.output.value) for c in calls] == [
        ("tool", "f", index, 20 * 2**index) for index in range(4)
    ]
    assert result.stats["tool"].run_s == pytest.approx(sum(c.stats.run_s for c in calls))


async def test_calls_share_batches_across_requests_and_take_the_requests_params(marks):
    config = calling("fan_out", step("scaled", batched=True))
    async with Orchestrator(config) as omni:
        pid = pids(omni, "tool")[0]
        os.kill(pid, signal.SIGSTOP)
        both = asyncio.gather(*(omni.generate({"n": 3}) for _ in range(2)))
        await soon(lambda: omni.health()["tool"][0].in_flight == 6)
        os.kill(pid, signal.SIGCONT)
        assert [result["f"].value for result in await both] == [[[0, 6], [2, 6], [4, 6]]] * 2
        result = await omni.generate({"n": 2}, params={"tool": {"factor": 5}})
        assert result["f"].value == [[0, 2], [5, 2]]
        with pytest.raises(InvalidRequest, match="did you mean 'factor'"):
            await omni.generate({"n": 2}, params={"tool": {"factr": 5}})


def test_a_calls_own_keyword_goes_over_the_requests_params_and_the_defaults():
    tool = function("keywords", defaults={"a": 1, "b": 1, "c": 1})
    with SyncOrchestrator(calling("passes", tool)) as omni:
        result = omni.generate({"arguments": {"c": 3}}, params={"tool": {"b": 2, "c": 2}})
    assert result["f"].value == {"a": 1, "b": 2, "c": 3}


def test_a_stage_with_inputs_runs_in_the_graph_too_and_only_its_edge_is_transformed():
    edge = {"from": "request.n", "transform": step("double")["call"]}
    config = calling("fan_out", step("double", inputs={"n": edge}))
    with SyncOrchestrator(config) as omni:
        result = omni.generate({"n": 3})
        assert (result["tool"].value, result["f"].value) == (12, [0, 2, 4])
        assert omni.generate({"n": 2}, outputs=["f"]).outputs.keys() == {"f"}
    assert subgraph(load_config(config), ["f"], None).graph.only_called == ["tool"]


def test_a_handle_raises_the_callees_error_and_an_uncaught_one_keeps_its_class():
    config = calling("catches", function("act", retries=0))
    config["stages"]["g"] = step("passes", calls=["tool"])
    with SyncOrchestrator(config) as omni:

        def caught(**arguments):
            return omni.generate({"arguments": arguments}, outputs=["f"])["f"].value

        kind, stage, message, traceback = caught(prompt="raise")
        assert (kind, stage) == ("StageError", "tool") and "in act" in traceback
        assert message == "stage 'tool': ZeroDivisionError: on purpose"
        assert "did you mean 'prompt'" in caught(promt="")[2]
        assert caught()[:3] == ["InvalidRequest", "tool", "stage 'tool': missing 'prompt'"]
        for prompt, kind in (("refuse", InvalidRequest), ("kill", StageDied)):
            with pytest.raises(kind, match=r"^stage 'g': stage 'tool'"):
                omni.generate({"arguments": {"prompt": prompt}}, outputs=["g"])


def test_an_argument_that_cannot_be_sent_is_named():
    with (
        SyncOrchestrator(calling("unsendable", step("double"))) as omni,
        pytest.raises(InvalidRequest, match=r"arguments.n \(object\) cannot be sent"),
    ):
        omni.generate({})


def test_max_calls_stops_a_function_that_catches_every_error():
    with SyncOrchestrator(calling("never_gives_up", step("double"), max_calls=5)) as omni:
        with pytest.raises(StageError, match="more than its max_calls of 5"):
            omni.generate({})
        eventually(lambda: omni.rpc("f", "jobs") == [0])
    with SyncOrchestrator(calling("fan_out", step("double"), max_calls=5)) as omni:
        assert len(omni.generate({"n": 5})["f"].value) == 5


@pytest.mark.parametrize("how", ["abort", "deadline"])
async def test_the_end_of_a_request_stops_its_calls_at_any_depth(marks, how):
    stages = {
        "tool": step("wait", defaults=marks),
        "inner": step("fan_out", calls=["tool"]),
        "f": step("nested", calls=["inner"]),
    }
    async with Orchestrator({"stages": stages}) as omni:
        timeout = 1 if how == "deadline" else None
        running = asyncio.ensure_future(omni.generate({"n": 2}, request_id="r", timeout=timeout))
        if how == "abort":
            await soon(lambda: omni.health()["tool"][0].in_flight == 6)
            await omni.abort("r")
        with pytest.raises(Aborted if how == "abort" else DeadlineExceeded):
            await running
        assert [await omni.rpc(stage, "jobs") for stage in stages] == [[0]] * 3


@pytest.mark.parametrize("name", ["gives_up", "leaves_one_behind"])
def test_a_call_stops_when_its_task_is_cancelled_or_its_function_returns(marks, name):
    with SyncOrchestrator(calling(name, step("wait"))) as omni:
        assert omni.generate({"arguments": marks})["f"].value in ("stopped", "left")
        eventually(lambda: os.path.exists(marks["closed"]))


def test_waiting_callers_leave_room_for_their_callees_at_the_smallest_limits():
    stages = {
        "tool": step("double", max_batch_size=1),
        "inner": step("fan_out", calls=["tool"], max_batch_size=1),
        "f": step("nested", calls=["inner"], max_batch_size=1),
    }
    with SyncOrchestrator({"stages": stages, "max_active": 1, "max_requests": 20}) as omni:
        results = together(omni, [Request({"n": n}, timeout=60) for n in range(20)])
    assert [r["f"].value for r in results] == [[2 * i for i in range(n)] for n in range(20)]


async def test_step_timeout_excuses_a_wait_for_a_call_but_not_a_blocked_function(marks):
    config = calling("passes", step("wait"), step_timeout=0.3, retries=0)
    config["stages"]["g"] = step("blocks_beside_a_call", calls=["tool"], inputs={})
    config["stages"]["g"] |= {"step_timeout": 0.3, "retries": 0}
    async with Orchestrator(config) as omni:
        asyncio.get_running_loop().call_later(1, lambda: open(marks["gate"], "w").close())
        result = await omni.generate({"arguments": marks | {"n": 7}}, outputs=["f"])
        assert result["f"].value == 7
        with pytest.raises(StageDied, match="step_timeout"):
            await omni.generate({}, outputs=["g"])


def test_a_calls_events_reach_the_function_and_the_requests_caller():
    config = calling("relays", function("count"))
    with SyncOrchestrator(config) as omni, omni.stream({"arguments": {"n": 2}}) as stream:
        chunks = [(e.stage, e.call, e.value) for e in stream if isinstance(e, Chunk)]
    assert [each for each in chunks if each[0] == "tool"] == [("tool", 0, 0), ("tool", 0, 1)]
    assert [each[1:] for each in chunks if each[0] == "f"] == [(None, v) for v in (0, 1, "[0, 1]")]


def test_leaving_a_stream_stops_the_call(marks):
    with SyncOrchestrator(calling("takes_three", function("forever"))) as omni:
        result = omni.generate({"arguments": {"closed": marks["closed"]}})
        assert result["f"].value == ["tick"] * 3
        eventually(lambda: os.path.exists(marks["closed"]))


def test_two_streams_of_one_slot_can_be_read_in_any_order():
    with SyncOrchestrator(calling("zips", function("count", max_batch_size=1))) as omni:
        assert omni.generate({"n": 3000}, timeout=60)["f"].value == [3000, 3000]


def test_a_stream_beyond_the_window_is_paced_and_one_that_blocks_another_call_fails():
    config = calling("zips", step("heavy", max_batch_size=1, stall_timeout=0.5))
    config["stages"]["g"] = step("counts_events", calls=["tool"])
    with SyncOrchestrator(config) as omni:
        assert omni.generate({"n": 200}, outputs=["g"], timeout=60)["g"].value == 200
        with pytest.raises(DeadlineExceeded, match="stall_timeout"):
            omni.generate({"n": 200}, outputs=["f"], timeout=60)


def test_the_calls_of_an_attempt_that_died_are_stopped(marks, tmp_path):
    with SyncOrchestrator(calling("dies_in_a_call", step("wait"))) as omni:
        result = omni.generate({"arguments": marks, "marker": str(tmp_path / "died")}, timeout=60)
    assert result["f"].value == "the first attempt's call was stopped"


async def test_a_call_runs_again_if_its_callee_dies(marks):
    async with Orchestrator(calling("passes", step("wait"))) as omni:
        running = asyncio.ensure_future(omni.generate({"arguments": marks | {"n": 4}}))
        await soon(lambda: os.path.exists(marks["started"]))
        os.kill(pids(omni, "tool")[0], signal.SIGKILL)
        open(marks["gate"], "w").close()
        assert (await running)["f"].value == 4


@pytest.mark.system
async def test_no_request_hangs_or_changes_while_callers_and_callees_are_killed(tmp_path):
    hardy = {"replicas": 2, "retries": 50, "max_restarts": 100, "max_batch_size": 4}
    stages = {
        "tool": step("double", reuse=True, **hardy),
        "inner": step("fan_out", calls=["tool"], **hardy),
        "f": step("nested", calls=["inner"], **hardy),
    }
    config = {"stages": stages, "result_cache": tmp_path, "result_cache_size": "40KiB"}
    choose, kills = random.Random(0).choice, 0

    async def ask_until_enough_kills(n):
        while kills < 30:
            result = await omni.generate({"n": n}, timeout=100)
            assert result["f"].value == [2 * i for i in range(n)]

    async with Orchestrator(config) as omni:
        clients = asyncio.gather(*map(ask_until_enough_kills, range(1, 25)))
        while kills < 30 and not clients.done():
            await asyncio.sleep(0.1)
            if (replica := choose(omni.health()[choose([*stages])])).state == "ready":
                os.kill(replica.pid, signal.SIGKILL)
                kills += 1
        await clients
        await soon(
            lambda: {state for stage in stages for state in states(omni, stage)} == {"ready"}
        )
        assert [await omni.rpc(stage, "jobs") for stage in stages] == [[0, 0]] * 3


@pytest.fixture(scope="module")
def studio():
    stages = {"painter": PAINTING, "f": step("paints", calls=["painter"])}
    with SyncOrchestrator({"stages": stages}) as omni:
        yield omni


def painted(omni, prompts, seed=1, params=None, **more):
    return omni.generate({"prompts": prompts, **more}, seed=seed, params=params)["f"].value


def test_a_call_equals_the_stock_pipeline_with_its_seed(studio):
    ((seed, image),) = painted(studio, ["dawn sky over sea"])
    pipe, generator = DiffusionPipeline.from_pretrained(PAINTER), torch.Generator()
    stock = pipe("dawn sky over sea", **SMALL, generator=generator.manual_seed(seed)).images[0]
    assert distance(image, stock) <= 1


def test_a_calls_seed_follows_its_arguments_and_not_the_order_of_other_calls(studio):
    def seeds(*args, **kwargs):
        return [seed for seed, _ in painted(studio, *args, **kwargs)]

    sea, dunes, sea_again = seeds(["sea", "dunes", "sea"])
    assert len({sea, dunes, sea_again}) == 3
    assert seeds(["sea", "dunes"], backwards=True) == [sea, dunes]
    assert seeds(["sea"], seed=2) != [sea]
    assert seeds(["sea"], params={"painter": {"seed": 9}}) == [9]


def test_the_result_is_the_same_after_the_callers_death(studio, tmp_path):
    prompts, before = ["sea", "dunes", "sea"], pids(studio)
    expected = painted(studio, prompts)
    again = painted(studio, prompts, die_once=str(tmp_path / "died"))
    assert pids(studio) != before
    for (seed, image), (first_seed, first) in zip(again, expected, strict=True):
        assert seed == first_seed and distance(image, first) <= 1


async def test_sleep_waits_for_the_calls_of_a_request_that_was_made_before(marks):
    stages = {
        "gate": step("wait", inputs={}, defaults=marks),
        "painter": PAINTING,
        "f": step("paints", calls=["painter"], inputs={"prompts": "request.prompts"}),
    }
    stages["f"]["unless"] = "gate.value"
    async with Orchestrator({"stages": stages}) as omni:
        running = asyncio.ensure_future(omni.generate({"prompts": ["sea"]}))
        await soon(lambda: os.path.exists(marks["started"]))
        with pytest.raises(DeadlineExceeded, match="the requests that were made before"):
            await omni.sleep("painter", timeout=0.1)
        open(marks["gate"], "w").close()
        await omni.sleep("painter")
        assert len((await running)["f"].value) == 1


def test_the_timeline_has_each_call_inside_its_caller(studio, tmp_path):
    studio.start_timeline()
    painted(studio, ["sea", "dunes"])
    path = studio.stop_timeline(tmp_path / "timeline.json")
    names = {each["args"]["name"]: each["pid"] for each in events(path, name="process_name")}
    (caller,) = events(path, cat="stage", pid=names["stage f"])
    calls = events(path, cat="stage", pid=names["stage painter"])
    assert len(calls) == 2 and all(inside(call, caller) for call in calls)
    assert events(path, cat="step", pid=names["stage painter"], name="batch of 2")


@pytest.mark.system
def test_a_language_models_tokens_and_its_own_output_classes_reach_the_function():
    writer = {"type": "text", "model": SMOL, "inputs": {"prompt": "request.prompt"}}
    writer["defaults"] = {"max_tokens": 4, "temperature": 0}
    config = {"stages": {"writer": writer, "f": step("asks", calls=["writer"])}}
    with SyncOrchestrator(config) as omni, omni.stream("Name a colour.") as stream:
        *before, result = stream
    deltas = [e for e in before if isinstance(e, TextDelta)]
    for source in (("writer", None), ("writer", 0), ("f", None)):
        assert (
            "".join(e.text for e in deltas if (e.stage, e.call) == source) == result["writer"].text
        )
    assert result["f"].value[-1] == ["TextOutput", 4]


def changed(stage, **options):
    config = calling("until", step("double"))
    config["stages"][stage] = config["stages"].get(stage, step("double")) | options
    return config


STREAMED = {"n": {"from": "f.value", "stream": "chunk"}}


@pytest.mark.parametrize(
    ("config", "problem"),
    [
        (changed("f", calls=["tol"]), "stages.f.calls: unknown stage 'tol'; did you mean 'tool'"),
        (changed("tool", calls=["f"]), "their `calls` form a cycle"),
        (changed("f", calls=["f"]), "cycle: f -> f"),
        (changed("f", calls=["my-tool"]), "'my-tool' cannot name an argument"),
        (changed("f", inputs={"tool": "request.n"}), "'tool' is one of its inputs"),
        (changed("f", batched=True), "needs `batched: false`"),
        (changed("tool", max_calls=3), "max_calls: has no effect without `calls`"),
        (changed("tool", optional=True), "stages.tool.optional: has no effect"),
        (changed("g", inputs={"n": "tool.value"}), "stages.g: it cannot read 'tool'"),
        (changed("f") | {"outputs": ["tool"]}, "outputs: 'tool' is in a function's `calls`"),
        (changed("tool", inputs=STREAMED), "may in turn wait for it in a stream"),
    ],
)
def test_a_config_is_refused_before_anything_starts(config, problem):
    with pytest.raises(ConfigError, match=problem):
        load_config(config)


def test_a_callee_may_map_over_its_callers_stream():
    edge = STREAMED["n"] | {"each": True}
    assert load_config(changed("tool", inputs={"n": edge})).graph.callees["f"] == {"tool"}


@pytest.mark.parametrize(
    ("name", "problem"), [("not_async", "must be `async def`"), ("wait", "no argument 'tool'")]
)
def test_a_function_that_cannot_use_its_handles_does_not_load(name, problem):
    with pytest.raises(ConfigError, match=problem), SyncOrchestrator(calling(name, step("double"))):
        pass


def test_a_request_cannot_name_a_handle_or_want_a_stage_that_is_only_called():
    with SyncOrchestrator(calling("until", step("double"))) as omni:
        with pytest.raises(InvalidRequest, match="unknown argument 'tool'"):
            omni.generate({"n": 1, "tool": 2})
        with pytest.raises(InvalidRequest, match="runs only when called"):
            omni.generate({"n": 1}, outputs=["tool"])
