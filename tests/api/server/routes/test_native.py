"""The route for any graph."""

import io

import numpy as np
import pytest
from PIL import Image

from omnistage import Audio
from tests.support import ROOT
from tests.support.server import (
    content,
    embedded,
    events,
    metric,
    picture,
    png,
    refusal,
    step,
    url_of,
)

STAGES = {
    "words": step("talk", inputs={"prompt": "request.prompt"}, when="request.prompt"),
    "voice": step("tone", inputs={"text": {"from": "words.value", "each": True}}, optional=True),
    "echo": step("keywords", inputs={"thing": "request.thing"}, defaults={"secret": "k", "n": 2}),
    "again": step("keywords", inputs={"thing": "echo.value.thing"}),
}


@pytest.fixture(scope="module")
def server():
    # Two stages keep their processes, so that a large value passes through shared memory.
    stages = STAGES | {name: STAGES[name] | {"inline": False} for name in ("echo", "again")}
    with embedded({"stages": stages, "outputs": ["voice", "again"]}) as running:
        yield running


def test_parameters_go_to_their_stage_and_outputs_can_be_chosen(server):
    body = {"inputs": "ab cde", "seed": 7, "params": {"voice": {"speed": 2}}, "outputs": ["voice"]}
    response = server.http.post("/v1/generate", json=body)
    answer = response.json()
    clips = [Audio.read(content(each["value"]["$audio"])) for each in answer["outputs"]["voice"]]
    assert [clip.seconds for clip in clips] == [0.15, 0.2]
    assert (answer["seed"], answer["id"]) == (7, response.headers["x-request-id"])
    words, voice = answer["stats"].pop("words"), answer["stats"].pop("voice")
    assert not answer["stats"]
    assert words["began_s"] < words["ended_s"] <= voice["began_s"] < voice["ended_s"]


def test_pictures_sounds_arrays_and_bytes_make_the_round_trip(server):
    random = np.random.default_rng(0)
    pixels = random.integers(0, 255, (400, 300, 3), np.uint8)  # large enough for shared memory
    np.save(array := io.BytesIO(), numbers := random.random((3, 2), np.float32))
    thing = [
        {"$image": url_of(png(Image.fromarray(pixels)))},
        {"$audio": url_of(Audio([0.0, 0.5], 8000).wav())},
        {"$array": url_of(array.getvalue())},
        {"$bytes": url_of(b"\0\xff")},
        {"plain": [1, None, "text"]},
    ]
    body = {"inputs": {"thing": thing}, "outputs": ["echo", "again"]}
    for output in server.http.post("/v1/generate", json=body).json()["outputs"].values():
        image, sound, matrix, data, rest = output["value"]["thing"]
        assert np.array_equal(picture(image["$image"]), pixels)
        assert Audio.read(content(sound["$audio"])).samples.round(3).tolist() == [0, 0.5]
        assert np.array_equal(np.load(io.BytesIO(content(matrix["$array"]))), numbers)
        assert (content(data["$bytes"]), rest) == (b"\0\xff", thing[4])


def streamed(server, inputs):
    with server.http.stream("POST", "/v1/generate", json={"inputs": inputs, "stream": True}) as r:
        assert r.headers["content-type"] == "text/event-stream"
        return list(events(r))


def test_a_stream_tells_each_stages_story_in_order(server):
    told = streamed(server, {"prompt": "a\n\ndata: b", "thing": 1})
    assert (told[0]["type"], told[-1]["type"]) == ("accepted", "result")
    assert [each["t"] for each in told] == sorted(each["t"] for each in told)
    of = {stage: [each for each in told if each.get("stage") == stage] for stage in STAGES}
    assert [e["type"] for e in of["words"]] == ["stage_began", *["text"] * 3, "stage_ended"]
    assert [e["text"] for e in of["words"][1:-1]] == ["a ", "data: ", "b "]
    assert [e["item"] for e in of["voice"] if e["type"] == "item"] == [0, 1, 2]
    assert of["again"][-1]["output"] == {"value": {"thing": 1}}
    assert of["echo"][-1]["output"] == {}  # it is not an output, and has no text


def test_a_stream_tells_of_skipped_and_failed_stages(server):
    def outcomes(told):
        return {e["stage"]: e["outcome"] for e in told if e["type"] == "stage_ended"}

    told = streamed(server, {})
    assert outcomes(told).items() >= {"words": "skipped", "voice": "skipped"}.items()
    told = streamed(server, "Raise")
    assert outcomes(told)["voice"] == "failed" and "on purpose" in told[-1]["warnings"][0]
    told = streamed(server, "raise")
    assert outcomes(told)["words"] == "failed" and told[-1]["error"]["code"] == "stage_error"


def test_a_stream_that_is_refused_is_a_plain_400(server):
    body = {"inputs": {"promt": "x"}, "stream": True}
    assert "did you mean 'prompt'" in refusal(server.http.post("/v1/generate", json=body))
    assert "did you mean 'inputs'" in refusal(server.http.post("/v1/generate", json={"input": "x"}))


def test_the_graph_is_described_without_the_configs_texts(server):
    response = server.http.get("/v1/pipeline")
    about = response.json()
    voice = next(stage for stage in about["stages"] if stage["name"] == "voice")
    assert (voice["after"], voice["each"], voice["output"]) == (["words"], True, True)
    assert voice["parameters"] == {"gate": {}, "speed": {"type": "number", "default": 1}}
    assert about["inputs"] == {"prompt": {"type": "string"}, "thing": {}}
    assert about["routes"] == ["speech"] and "steps.py" not in response.text
    assert (about["answers"], about["chat"]) == ({"speech": ["voice", "value"]}, None)


def test_a_watched_stage_sends_its_whole_output_and_all_stages_still_run(server):
    body = {"inputs": {"prompt": "a", "thing": 1}, "stream": True, "watch": ["echo"]}
    told = events(server.http.post("/v1/generate", json=body))
    ended = {each["stage"]: each["output"] for each in told if each["type"] == "stage_ended"}
    assert ended.keys() == STAGES.keys() and ended["echo"]["value"]["thing"] == 1


@pytest.mark.parametrize(
    ("fields", "problem"),
    [
        ({"watch": ["ecko"]}, "did you mean 'echo'"),
        ({"stream": False}, "no effect without `stream: true`"),
        ({"outputs": ["voice"]}, "stage 'echo' does not run"),
        ({"outputs": ["echo", "absent"]}, "absent"),
    ],
)
def test_a_stage_that_cannot_be_watched_is_refused(server, fields, problem):
    body = {"inputs": "a", "stream": True, "watch": ["echo"]} | fields
    assert problem in refusal(server.http.post("/v1/generate", json=body))


def described(stages, **routes):
    with embedded({"stages": stages, "serve": {"routes": routes}}) as server:
        about = server.http.get("/v1/pipeline").json()
        assert server.load()["fingerprint"] == about["fingerprint"]
        return about


def test_the_fingerprint_changes_with_the_config_and_only_then():
    configs = [{"f": step("keywords", defaults={"style": text})} for text in ("a", "a", "b")]
    first, same, other = (described(stages)["fingerprint"] for stages in configs)
    assert first == same != other


def test_a_chat_is_described_if_it_has_a_history_and_paints_nothing():
    chat, prompt = {"stage": "f"}, {"prompt": "request.prompt"}
    about = described({"f": step("talk", inputs=prompt)}, chat=chat)
    assert about["chat"] == {"stage": "f", "history": "f.history", "media": []}
    assert about["routes"] == ["chat", "realtime"]
    wired = {"f": step("talk", inputs=prompt | {"history": "request.history"})}
    assert described(wired, chat=chat)["chat"]["history"] == "request.history"
    assert described({"f": step("slow_talk")}, chat=chat)["chat"] is None
    painting = wired | {"painter": step("keywords", inputs={"prompt": "f.value"})}
    assert described(painting, chat=chat, images={"stage": "painter"})["chat"] is None


def test_an_input_that_is_read_only_as_a_fallback_names_those_before_it():
    stages = {
        "listener": step("keywords", inputs={"audio": "request.audio"}, when="request.audio"),
        "writer": step("keywords", inputs={"text": ["listener.value", "request.prompt"]}),
    }
    assert described(stages)["replaced_by"] == {"prompt": ["audio"]}
    stages["reader"] = step("keywords", inputs={"text": "request.prompt"})
    assert described(stages)["replaced_by"] == {}


def test_a_functions_calls_are_described_streamed_timed_and_counted():
    loop = {"type": "function", "call": f"{ROOT}/tests/support/call_steps.py:until"}
    stages = {
        "tool": loop | {"call": loop["call"].replace("until", "double")},
        "f": loop | {"calls": ["tool"], "inputs": {"n": "request.n"}},
    }
    with embedded({"stages": stages}) as server:
        described = server.http.get("/v1/pipeline").json()["stages"]
        found = [(each["name"], each["calls"], each["only_called"]) for each in described]
        assert found == [("f", ["tool"], False), ("tool", [], True)]

        def calls(**fields):
            body = {"inputs": {"n": 30}, "stream": True, **fields}
            with server.http.stream("POST", "/v1/generate", json=body) as response:
                found = [event for event in events(response) if event["type"] == "call"]
            return [(e["caller"], e["call"], e["stats"]["calls"], e["output"]) for e in found]

        assert calls(watch=["tool"]) == [("f", 0, 1, {"value": 60}), ("f", 1, 2, {"value": 120})]
        assert calls() == [("f", 0, 1, {}), ("f", 1, 2, {})]
        response = server.http.post("/v1/generate", json={"inputs": {"n": 30}})
        assert "tool.run;dur=" in response.headers["server-timing"]
        assert metric(server, "stage_run_seconds_count", stage="tool") == 3
