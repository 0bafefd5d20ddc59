"""Transforms, conditions, maps and wanted outputs."""

import json
import os

import numpy as np
import pytest

from omnistage import (
    Chunk,
    ConfigError,
    DeadlineExceeded,
    InvalidRequest,
    Request,
    StageDied,
    StageError,
    SyncOrchestrator,
)
from tests.support import EDGE_STEPS, eventually, lines, together
from tests.support import edge_step as step


def hook(name):
    return f"{EDGE_STEPS}:{name}"


def pipeline(**stages):
    return SyncOrchestrator({"stages": {k: v | {"inline": True} for k, v in stages.items()}})


def each(source, **more):
    return {"from": source, "each": True, **more}


def values(outputs):
    return [output.value for output in outputs]


def test_a_transform_runs_in_the_receiving_stage_and_fails_only_its_request():
    inputs = {
        "a": {"from": ["request.text", "request.other"], "transform": hook("upper")},
        "b": {"from": "request.text", "transform": hook("pid_of")},
    }
    with SyncOrchestrator({"stages": {"f": step("both", inputs=inputs)}}) as omni:
        requests = [{"text": "a"}, {"text": 7}, {"text": "refuse"}, {"other": "b"}]
        first, broken, refused, last = together(omni, requests)
        assert first["f"].value == ["A", omni.health()["f"][0].pid]
    assert last["f"].value == ["B", None]
    assert isinstance(broken, StageError) and "inputs.a.transform raised Attr" in str(broken)
    assert isinstance(refused, InvalidRequest) and "not that word" in str(refused)


def test_a_transform_that_hangs_has_only_the_step_timeout(tmp_path):
    inputs = {"value": {"from": "request.gate", "transform": hook("wait_for")}}
    stage = step("echo", inputs=inputs, step_timeout=0.2, retries=0)
    with SyncOrchestrator({"stages": {"f": stage}}) as omni, pytest.raises(StageDied) as raised:
        omni.generate({"gate": str(tmp_path / "never")}, timeout=60)
    assert "step_timeout of 0.2 s" in str(raised.value)


def test_a_condition_skips_a_whole_branch_and_a_join_takes_the_other():
    optional = {"a": {"from": "louder.value", "optional": True}, "b": "quiet.value"}
    omni = pipeline(
        route=step("echo", inputs={"value": "request.way"}),
        loud=step(
            "upper", inputs={"text": "request.text"}, when={"from": "route.value", "equals": "up"}
        ),
        louder=step("words", inputs={"text": "loud.value"}),
        piped=step("collect", inputs={"pieces": {"from": "louder.value", "stream": "chunk"}}),
        quiet=step("echo", inputs={"value": "request.way"}, unless="loud.value"),
        join=step("echo", inputs={"value": ["louder.value", "quiet.value"]}),
        pair=step("both", inputs=optional),
    )
    with omni:
        up = omni.generate({"way": " up\n", "text": "a b"})
        down = omni.generate({"way": "down"})  # it needs no `text`
        with pytest.raises(InvalidRequest, match="missing 'text'"):
            omni.generate({"way": "up"})
    assert up["join"].value == up["piped"].value == ["A", "B"] and up.skipped == ["quiet", "pair"]
    assert down["join"].value == "down" and down["pair"].value == [None, "down"]
    assert down.skipped == ["loud", "louder", "piped"] and not down.warnings
    with pytest.raises(KeyError, match="was skipped"):
        down["louder"]


def test_what_counts_as_true_is_the_same_from_a_request_and_from_a_stage():
    cases = [(True, 1), (False, 0), (0, 0), (None, 0), (" ", 0), ("no", 1), ([], 0), ([0], 1)]
    cases += [(np.zeros(3), 1), (np.array([False]), 0), (np.array(2.0), 1), (np.zeros(0), 0)]
    omni = pipeline(
        a=step("echo"),
        near=step("echo", inputs={}, when="request.value"),
        far=step("echo", inputs={}, when="a.value"),
    )
    with omni:
        for value, runs in cases:
            assert omni.generate({"value": value}).skipped == ["near", "far"] * (not runs), value


def test_a_condition_that_raises_exits_or_hangs_fails_only_its_request(tmp_path):
    when = {"from": "request.value", "call": hook("is_long")}
    with SyncOrchestrator({"stages": {"f": step("echo", when=when, step_timeout=2)}}) as omni:
        requests = [str(tmp_path / "gate"), "long", 7, "exit", "no"]
        with omni.generate_many([{"value": value} for value in requests]) as outcomes:
            ended = dict(outcomes)
    (tmp_path / "gate").touch()
    assert [*ended][-1] == 0 and isinstance(ended[0], DeadlineExceeded)
    assert ended[1]["f"].value == "long" and ended[4].skipped == ["f"]
    assert "when.call raised AttributeError" in str(ended[2]) and "is_long" in ended[2].traceback
    assert "raised SystemExit" in str(ended[3])


def test_items_share_a_batch_and_are_gathered_in_order():
    omni = pipeline(
        split=step("words", inputs={"text": "request.prompt"}),
        twice=step("doubled", batched=True, inputs={"value": each("split.value")}),
        pair=step("both", inputs={"a": each("twice.value"), "b": each("split.value")}),
        gather=step("echo", inputs={"value": "pair.value.0"}),
    )
    with omni:
        result = omni.generate("a b c d")
        assert values(result["pair"]) == [[2 * word, word] for word in "abcd"]
        assert result["gather"].value == ["aa", "bb", "cc", "dd"]
        assert result.stats["twice"].largest_batch == 4
        empty = omni.generate("")
        assert empty["twice"] == empty["gather"].value == []
        many = [str(number) for number in range(3000)]
        assert omni.generate(" ".join(many))["gather"].value == [2 * word for word in many]


def test_one_request_may_hold_several_prompts_or_one():
    with pipeline(f=step("both", inputs={"a": each("request.a"), "b": each("request.b")})) as omni:
        assert values(omni.generate({"a": "xy", "b": [1]})["f"]) == [["xy", 1]]
        with pytest.raises(InvalidRequest, match="differ in length: a has 2, b has 1"):
            omni.generate({"a": [1, 2], "b": [1]})
        with pytest.raises(InvalidRequest, match=r"there is no request\.b"):
            omni.generate({"a": [1]})


def test_a_function_may_make_the_list_and_a_transform_sees_each_item():
    edge = {"from": "a.value", "each": hook("words"), "transform": hook("upper")}
    omni = pipeline(
        a=step("echo"),
        b=step("echo", inputs={"value": edge}),
        c=step("echo", inputs={"value": each("a.value")}, optional=True),
    )
    with omni:
        result = omni.generate({"value": "a b"})
    assert values(result["b"]) == ["A", "B"]
    assert result.warnings == ["stage 'c': inputs.value.each: a.value is a str, not a list"]


def test_chunks_of_items_that_end_out_of_order_arrive_in_order(tmp_path):
    with pipeline(f=step("backwards", inputs={"value": each("request.value")})) as omni:
        params = {"f": {"gate": str(tmp_path / "gate")}}
        with omni.stream({"value": [0, 1]}, params=params) as events:
            chunks = [(each.item, each.value) for each in events if isinstance(each, Chunk)]
    assert chunks == [(0, "0a"), (0, "0b"), (1, "1a"), (1, "1b")]


def test_a_failed_item_is_named_and_stops_the_others(tmp_path):
    log = tmp_path / "log"
    with pipeline(f=step("hold", inputs={"value": each("request.value")})) as omni:
        with pytest.raises(StageError, match="item 1: stage 'f': ValueError: a bad value"):
            omni.generate({"value": ["a", "bad"]}, params={"f": {"log": str(log)}})
        eventually(lambda: "ended a" in lines(log))
        assert omni.rpc("f", "jobs") == [0]


def test_a_long_list_does_not_go_before_other_requests(tmp_path):
    log = tmp_path / "log"
    inputs = {"value": each("request.value")}
    with pipeline(f=step("echo", inputs=inputs, max_batch_size=2, defaults={"log": log})) as omni:
        together(omni, [{"value": list(range(200))}, {"value": "short"}])
    assert lines(log).index("short") < 10


def test_only_the_wanted_outputs_and_what_they_need_run(tmp_path):
    log = tmp_path / "log"
    omni = pipeline(
        a=step("upper", inputs={"text": "request.prompt"}),
        b=step("words", inputs={"text": "a.value"}),
        c=step("both", inputs={"a": "a.value"}),
        d=step("after_gate", inputs={"value": "request.more"}, defaults={"wait": log}),
    )
    with omni:
        result = omni.generate("a b", outputs=["b"])
        assert [*result] == ["b"] and [*result.stats] == ["a", "b"] and not result.skipped
        requests = ["x", Request("y", outputs=["a", "c"])]
        with omni.generate_many(requests, outputs=["a"]) as outcomes:
            assert {index: [*r.stats] for index, r in outcomes} == {0: ["a"], 1: ["a", "c"]}
        for outputs, message in ([["bb"], "did you mean 'b'"], ["b", "a list"], [[], "a list"]):
            with pytest.raises(InvalidRequest, match=message):
                omni.generate("a", outputs=outputs)
        with pytest.raises(InvalidRequest, match="unknown argument 'z'"):
            omni.generate("a", outputs=["a"], params={"c": {"z": 1}})


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"when": "nobody.value"}, "stages.f.when: unknown stage"),
        ({"when": {"from": "request.a", "equal": 1}}, "did you mean 'equals'"),
        ({"unless": {"from": "request.a", "equals": 1, "call": "a:b"}}, "not both"),
        ({"when": {"from": "request.a", "call": hook("is_lung")}}, "did you mean 'is_long'"),
        ({"when": {"from": "request.a", "call": "no_such:f"}}, "when.call: ModuleNotFoundError"),
        ({"inputs": {"value": {"each": True}}}, "stages.f.inputs.value: missing `from`"),
        ({"inputs": {"value": {"from": "request.a", "each": 3}}}, "stages.f.inputs.value.each"),
        ({"inputs": {"value": each("request.a", transform="./no.py:f")}}, "there is no file"),
        ({"inputs": {"value": each("request.a", transform=hook("not_plain"))}}, "not a plain"),
    ],
)
def test_a_wrong_edge_or_condition_is_refused_at_the_start(options, message):
    with pytest.raises(ConfigError) as caught, pipeline(f=step("echo", **options)):
        pass
    assert message in str(caught.value)


def test_the_command_line_draws_edges_saves_items_and_runs_only_what_is_wanted(tmp_path, cli):
    edge = {"from": "request.prompt", "each": f"{os.path.relpath(EDGE_STEPS, tmp_path)}:words"}
    stages = {
        "loud": step("upper", inline=True, inputs={"text": edge}, when="request.prompt"),
        "other": step("echo", inline=True, inputs={"value": "request.prompt"}),
    }
    (tmp_path / "p.yaml").write_text(json.dumps({"stages": stages}))
    drawn = cli("check", "p.yaml")
    assert "each of" in drawn and "when request.prompt" in drawn
    assert "loud: A | B" in cli("run", "p.yaml", "a b", "--want", "loud", "--out", "o")
    saved = json.loads((tmp_path / "o/manifest.jsonl").read_text())["stages"]
    assert [*saved] == ["loud"] and saved["loud"]["items"] == [{"value": "A"}, {"value": "B"}]
    assert "--want" in cli("run", "p.yaml", "a b", "--out", "o", "--resume", status=2)
