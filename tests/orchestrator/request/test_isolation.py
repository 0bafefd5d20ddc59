"""A result depends only on the request as it was submitted, and a fault ends only its request."""

import asyncio
import dataclasses
import io

import numpy as np
import pytest
import torch
from PIL import Image

from omnistage import Audio, InvalidRequest, Orchestrator, Result, StageDone, StageError
from omnistage.orchestrator.pool.pool import StagePool
from omnistage.orchestrator.request.state import RequestState
from omnistage.stages.types.function import FunctionOptions
from omnistage.transport.values.copying import snapshot
from omnistage.workers.function.engine import FunctionEngine
from tests.support import soon
from tests.support.inline import each, step

pytestmark = pytest.mark.anyio


@dataclasses.dataclass(frozen=True)
class Box:
    items: list


def test_a_snapshot_shares_nothing_mutable():
    array, tensor, raw, box = np.zeros(2), torch.zeros(2), bytearray(2), Box([0])
    image, audio, inner = Image.new("L", (1, 1)), Audio(np.zeros(2, np.float32), 8000), [0]
    copy = snapshot({"all": (array, tensor, raw, [inner], image, audio, box)})["all"]
    array[0] = tensor[0] = raw[0] = inner[0] = audio.samples[0] = box.items[0] = 1
    image.putpixel((0, 0), 1)
    firsts = [copy[0][0], copy[1][0], copy[2][0], copy[3][0][0], copy[4].getpixel((0, 0))]
    assert [*firsts, copy[5].samples[0], copy[6].items[0]] == [0] * 7


async def test_stages_get_inputs_params_and_defaults_as_they_were_given(tmp_path):
    gate, given, param, default = tmp_path / "gate", [1], [2], [3]
    after = {"gate": "first.value"}
    stages = {
        "first": step("held", inputs={"value": "request.gate", "gate": "request.gate"}),
        "input": step("held", inputs={"value": "request.value", **after}),
        "param": step("held", inputs=after),
        "default": step("held", inputs=after, defaults={"value": default}),
    }
    async with Orchestrator({"stages": stages}) as omni:
        request, params = {"value": given, "gate": gate}, {"param": {"value": param}}
        async with omni.stream(request, params=params) as events:
            given[0] = param[0] = default[0] = 0
            gate.touch()
            *_, result = [event async for event in events]
        assert [result[name].value for name in ("input", "param", "default")] == [[1], [2], [3]]
        result.params["default"]["value"].clear()
        assert (await omni.generate(request))["default"].value == [3]


async def test_a_later_stage_does_not_see_what_the_caller_does_to_an_event(tmp_path):
    stages = {
        "a": step("held", inputs={"value": "request.value"}),
        "wait": step("held", inputs={"gate": "request.gate"}),
        "b": step("held", inputs={"value": "a.value", "gate": "wait.value"}),
    }
    request = {"value": [1, 2], "gate": tmp_path / "gate"}
    async with Orchestrator({"stages": stages}) as omni, omni.stream(request) as events:
        async for event in events:
            if isinstance(event, StageDone) and event.stage == "a":
                event.output.value.clear()
                request["gate"].touch()
    assert event["b"].value == [1, 2]


async def test_a_picture_that_cannot_be_loaded_is_refused():
    Image.effect_noise((64, 64), 64).save(file := io.BytesIO(), "PNG")
    cut = Image.open(io.BytesIO(file.getvalue()[:200]))
    async with Orchestrator({"stages": {"f": step("held")}}) as omni:
        with pytest.raises(InvalidRequest, match=r"inputs cannot be read: .*truncated"):
            await omni.generate({"value": cut})


async def test_a_request_that_ran_out_of_memory_starts_over_on_its_original_inputs(tmp_path):
    marker, gate = tmp_path / "marker", tmp_path / "gate"
    stage = step("short_of_memory", defaults={"marker": marker})
    async with Orchestrator({"stages": {"f": stage}}) as omni:
        requests = ({"words": ["other"], "gate": gate}, {"words": ["own"]})
        calls = asyncio.gather(*map(omni.generate, requests))
        await soon(marker.exists)
        await omni.rpc("f", "jobs")
        gate.touch()
        assert [result["f"].value for result in await calls] == [["other", "end"], ["own", "end"]]


async def test_a_misspelt_key_is_refused_and_an_absent_one_is_not():
    stages = {
        "a": step("held"),
        "input": step("held", inputs={"value": "a.value.titel"}),
        "condition": step("held", inputs={}, when="a.value.aproved"),
        "both": step("held", inputs={"value": ["a.value.images", "a.value.image"]}),
    }
    async with Orchestrator({"stages": stages}) as omni:
        with pytest.raises(StageError, match=r"'input': a.value.titel: .* did you mean 'title'"):
            await omni.generate({"value": {"title": 1}})
        with pytest.raises(StageError, match=r"'condition': .* did you mean 'approved'"):
            await omni.generate({"value": {"approved": True}})
        result = await omni.generate({"value": {"image": 5, "other": 6}})
    assert (result["input"].value, result["both"].value) == (None, 5)
    assert result.skipped == ["condition"]


@pytest.mark.parametrize("mapped", [False, True])
@pytest.mark.parametrize(
    ("owner", "method"),
    [
        (FunctionOptions, "output"),
        (FunctionOptions, "batch_hint"),
        (StagePool, "submit"),
        (RequestState, "complete"),
    ],
)
async def test_an_exception_in_the_orchestrator_fails_only_its_request(
    monkeypatch, owner, method, mapped
):
    stock = getattr(owner, method)

    def faulty(self, *args):
        if "poison" in repr(args):
            raise TypeError("planted")
        return stock(self, *args)

    value = each("request.value") if mapped else "request.value"
    stage = step("held", inputs={"value": value}, replicas=2 if method == "batch_hint" else 1)
    async with Orchestrator({"stages": {"f": stage}, "max_active": 2}) as omni:
        monkeypatch.setattr(owner, method, faulty)
        calls = (omni.generate({"value": v}, timeout=30) for v in ["a", "b", "poison", "c", "d"])
        outcomes = await asyncio.gather(*calls, return_exceptions=True)
    assert [type(each) for each in outcomes] == [Result, Result, StageError, Result, Result]
    assert "TypeError: planted" in str(outcomes[2])


async def test_an_unreadable_output_does_not_hide_the_error_of_a_failed_request(monkeypatch):
    def unreadable(value):
        raise OSError("too many open files")

    stages = {"a": step("held"), "b": step("held", inputs={"value": "a.value.titel"})}
    async with Orchestrator({"stages": stages}) as omni:
        monkeypatch.setattr("omnistage.orchestrator.request.runner.dereference", unreadable)
        with pytest.raises(StageError, match="did you mean 'title'") as raised:
            await omni.generate({"value": {"title": 1}})
        assert raised.value.outputs == {}
        with pytest.raises(StageError, match=r"an output cannot be read: .*too many open files"):
            await omni.generate({"value": {"titel": 1}})


async def test_an_engine_that_cannot_resume_a_paused_stream_fails_only_that_request(monkeypatch):
    def broken(self, job):
        raise TypeError("planted")

    monkeypatch.setattr(FunctionEngine, "unpause", broken)
    async with Orchestrator({"stages": {"f": step("numbers")}}) as omni:
        async with omni.stream({"n": 5000}, timeout=30) as events:
            [replica] = omni._pipeline.pools["f"].replicas
            await soon(lambda: any(each.window_is_full for each in replica.requests.values()))
            with pytest.raises(StageError, match="planted"):
                [event async for event in events]
        assert (await omni.generate({"n": 2}))["f"].value == [0, 1]
        assert omni.health()["f"][0].restarts == 0
