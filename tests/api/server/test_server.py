"""Several pipelines in one server."""

import json
import subprocess
import sys

import httpx2
import jsonschema
import openai
import pytest
from prometheus_client.parser import text_string_to_metric_families
from websockets.exceptions import ConnectionClosed, InvalidStatus

from omnistage import ConfigError, OmniError, create_app
from omnistage.server.errors import APIError
from tests.support import SMOL, eventually, function
from tests.support.realtime import socket_of
from tests.support.server import (
    ask,
    embedded,
    inlined,
    metric,
    refusal,
    serving,
    step,
    user,
)
from tests.support.text_models import tiny, words

PROMPT = {"prompt": "request.prompt"}
ORIGIN = "https://app.example"


def named(model, stages, routes=(), **serve):
    routes = {route: {"stage": stage} for route, stage in dict(routes).items()}
    return {"stages": stages, "serve": {"model": model, "routes": routes, **serve}}


@pytest.fixture(scope="module")
def server():
    """`echo` has low limits. `studio` has high ones, and the only voice."""
    echo = named(
        "echo",
        {"talk": step("talk", inputs=PROMPT), "film": step("film", inputs=PROMPT)},
        {"chat": "talk", "videos": "film"},
        max_body="20KB",
        max_values=100,
        max_frames=8,
    )
    stages = {name: step(name, inputs=PROMPT) for name in ("film", "noise", "talk")}
    stages["voice"] = step("actor", inputs={"text": "request.prompt"})
    routes = {"chat": "talk", "videos": "film", "images": "noise"}
    studio = named("acme/studio", stages, routes, allow_origins=[ORIGIN])
    with embedded([echo, studio], api_keys=["a", "b"], admin_key="admin") as running:
        yield running


def generate(server, model, **fields):
    return server.http.post("/v1/generate", json={"model": model, "inputs": "hi", **fields})


def socket(server, query):
    return socket_of(server, query, additional_headers={"authorization": "Bearer a"})


def test_model_chooses_the_pipeline_in_json_in_a_form_and_in_a_query(server):
    assert [model.id for model in server.openai.models.list()] == ["echo", "acme/studio"]
    assert server.openai.models.retrieve("acme/studio").id == "acme/studio"
    for model, count in (("echo", 2), ("acme/studio", 4)):
        answer = server.openai.chat.completions.create(model=model, messages=user("hi"))
        assert (answer.model, answer.choices[0].message.content) == (model, "hi ")
        assert len(generate(server, model).json()["outputs"]) == count
        form = {"model": (None, model), "prompt": (None, "x")}
        assert server.http.post("/v1/videos", files=form).json()["model"] == model
        for path in ("/v1/pipeline", "/v1/pipeline/load"):
            assert len(server.http.get(path, params={"model": model}).json()["stages"]) == count
    with pytest.raises(openai.BadRequestError, match="no stage for images"):
        server.openai.images.generate(model="echo", prompt="x")


def test_an_absent_or_unknown_model_is_refused_with_the_names(server):
    for response in (
        generate(server, None),
        server.http.post("/v1/chat/completions", json={"messages": user("hi")}),
        server.http.get("/v1/pipeline"),
        ask(server, "admin", "POST", "/admin/stages/talk/restart"),
    ):
        assert refusal(response).endswith("several: 'echo', 'acme/studio'")
        assert response.json()["error"]["code"] == "model_required"
    assert refusal(generate(server, "gpt"), 404).endswith("has 'echo', 'acme/studio'")
    assert "echo" not in refusal(ask(server, "wrong", "GET", "/v1/pipeline"), 401)


def test_the_voices_need_no_model_while_one_pipeline_speaks(server):
    assert "berta" in server.http.get("/v1/audio/voices").text
    assert "no stage for speech" in refusal(server.http.get("/v1/audio/voices?model=echo"))


def test_a_stages_model_names_its_pipeline_unless_several_have_it(tmp_path):
    for name in ("both", "own"):
        for part in (tiny(), words()):
            part.save_pretrained(tmp_path / name)
    both, own = ({"type": "text", "model": str(tmp_path / name)} for name in ("both", "own"))
    app = create_app(named("a", {"w": both}), named("b", {"w": both, "x": own}))
    assert app.server.find(own["model"]).model == "b"
    with pytest.raises(APIError, match=r"several pipelines use .*; name one of 'a', 'b'"):
        app.server.find(both["model"])
    app = create_app(named("a", {"w": {"type": "text", "model": SMOL}}), SMOL)
    assert app.server.find(SMOL).model == SMOL


def test_two_pipelines_cannot_have_one_name():
    with pytest.raises(ConfigError, match=r"both named 'quickstart'; .* `serve.model`"):
        create_app("quickstart", "quickstart")


@pytest.mark.parametrize(
    ("fields", "status", "limit"),
    [
        ({"inputs": "x" * 30_000}, 413, "max_body"),
        ({"params": {"talk": {"history": [{}] * 200}}}, 413, "max_values"),
        ({"params": {"film": {"num_frames": 9}}}, 400, "max_frames"),
    ],
)
def test_each_pipeline_keeps_its_own_limits(server, fields, status, limit):
    assert limit in refusal(generate(server, "echo", **fields), status)
    assert generate(server, "acme/studio", outputs=["talk", "film"], **fields).status_code == 200


def test_each_pipeline_keeps_its_own_origins(server):
    def call(model):
        return server.http.get("/v1/pipeline", params={"model": model}, headers={"origin": ORIGIN})

    assert call("acme/studio").json()["model"] == "acme/studio"
    assert "`serve.allow_origins` of 'echo'" in refusal(call("echo"), 403)


def test_what_is_stored_is_found_by_its_id_and_only_by_its_key(server):
    client = server.openai
    ids = [client.videos.create(model=model, prompt="x").id for model in ("echo", "acme/studio")]
    assert [video.id for video in client.videos.list(order="asc")][-2:] == ids
    for id in ids:
        eventually(lambda id=id: client.videos.retrieve(id).status == "completed")
        assert b"ftyp" in client.videos.download_content(id).content[:12]
        refusal(ask(server, "b", "GET", f"/v1/videos/{id}"), 404)
        assert client.videos.delete(id).deleted
        refusal(server.http.get(f"/v1/videos/{id}"), 404)
    (image,) = client.images.generate(model="acme/studio", prompt="x", response_format="url").data
    assert httpx2.get(image.url).content.startswith(b"\x89PNG")
    first = client.responses.create(model="acme/studio", input="one")
    second = client.responses.create(model="echo", input="two", previous_response_id=first.id)
    assert second.output_text == "after 2: two "
    assert client.responses.retrieve(first.id).model == "acme/studio"
    refusal(ask(server, "b", "DELETE", f"/v1/responses/{first.id}"), 404)
    client.responses.delete(first.id)
    refusal(server.http.get(f"/v1/responses/{first.id}"), 404)


def test_a_session_stays_with_its_pipeline_and_its_limit(server):
    with pytest.raises(InvalidStatus, match="400"), socket(server, ""):
        pass
    with socket(server, "?model=echo") as client:
        assert json.loads(client.recv(60))["session"]["model"] == "echo"
        client.send(json.dumps({"type": "session.update", "session": {"model": "acme/studio"}}))
        assert "this session is with 'echo'" in json.loads(client.recv(60))["error"]["message"]
        client.send(" " * 30_000)
        with pytest.raises(ConnectionClosed, match="1009"):
            client.recv(60)


def test_an_admin_call_reaches_the_pipeline_that_it_names(server):
    def scale(model):
        path = f"/admin/stages/noise/scale?model={model}"
        return ask(server, "admin", "POST", path, json={"replicas": 2})

    assert "unknown stage 'noise'" in refusal(scale("echo"), 404)
    assert len(scale("acme/studio").json()["replicas"]) == 2
    assert server.http.get("/health?model=acme/studio").json()["stages"]["noise"] == ["ready"] * 2


def test_the_metrics_are_labelled_by_model(server):
    def counts(name, **labels):
        labels |= {"route": "/v1/generate"}
        return [metric(server, name, model=each, **labels) for each in ("echo", "acme/studio")]

    before = counts("requests_total"), counts("http_responses_total", status="200")
    generate(server, "echo")
    after = counts("requests_total"), counts("http_responses_total", status="200")
    assert after == tuple([echo + 1, studio] for echo, studio in before)
    families = [*text_string_to_metric_families(server.http.get("/metrics").text)]
    assert len({family.name for family in families}) == len(families)
    assert metric(server, "stage_replicas", model="echo", stage="talk", state="ready") == 1


def test_the_openapi_document_covers_all_pipelines_or_one(server):
    def accepts(query, **body):
        document = server.http.get(f"/openapi.json{query}").json()
        schema = document | {"$ref": "#/components/schemas/Generation"}
        return jsonschema.Draft202012Validator(schema).is_valid(body)

    voice = {"params": {"voice": {"voice": "berta"}}}
    assert accepts("", model="echo") and accepts("", model="acme/studio", **voice)
    assert not accepts("") and not accepts("", model="gpt")
    assert accepts("?model=echo", model="echo") and not accepts(
        "?model=echo", model="echo", **voice
    )
    (model,) = server.http.get("/openapi.json").json()["paths"]["/v1/pipeline"]["get"]["parameters"]
    assert model["required"] and model["schema"] == {"enum": ["echo", "acme/studio"]}


def test_one_pipeline_has_no_model_label_and_needs_no_model(talking):
    assert generate(talking, None).status_code == generate(talking, "pipeline").status_code == 200
    refusal(generate(talking, "other"), 404)
    assert "model=" not in talking.http.get("/metrics").text
    assert talking.http.get("/health").json() == {"status": "ready", "stages": {"f": ["ready"]}}


def test_stages_with_the_same_options_share_a_process_and_an_admin_call_reaches_both():
    where = function("where", inputs={}, inline=False)
    configs = [named("a", {"f": where}), named("b", {"g": where, "own": where | {"threads": 1}})]
    with embedded(configs, admin_key="admin") as server:

        def places():
            answers = [generate(server, model, inputs={}).json()["outputs"] for model in "ab"]
            return {stage: each["value"] for outputs in answers for stage, each in outputs.items()}

        before = places()
        assert before["f"] == before["g"] != before["own"]
        ask(server, "admin", "POST", "/admin/stages/f/restart?model=a").raise_for_status()
        after = places()
        assert before["g"] != after["g"] == after["f"] and after["own"] == before["own"]


def test_a_stage_that_dozes_is_healthy_and_one_that_was_put_to_sleep_is_not(tmp_path):
    for part in (tiny(), words()):
        part.save_pretrained(tmp_path)
    text = {"type": "text", "model": tmp_path, "device": "cpu"}
    configs = [named("idle", {"w": text | {"idle_timeout": 0.01}}), named("other", {"w": text})]
    with embedded(configs, admin_key="admin") as server:

        def health(query=""):
            response = server.http.get(f"/health{query}")
            return response.status_code, response.json()

        eventually(lambda: health("?model=idle")[1]["stages"] == {"w": ["asleep"]})
        assert health()[0] == 200
        ask(server, "admin", "POST", "/admin/stages/w/sleep?model=other").raise_for_status()
        states = {"idle": "ready", "other": "down"}
        models = {name: {"status": s, "stages": {"w": ["asleep"]}} for name, s in states.items()}
        assert health() == (503, {"status": "down", "models": models})
        assert health("?model=idle")[0] == server.http.get("/live").status_code == 200


@pytest.mark.anyio
async def test_a_pipeline_that_fails_to_load_stops_the_others(tmp_path, caplog):
    slow = named(
        "slow", {"f": step("Loads", init_kwargs={"gate": tmp_path / "gate"}, inline=False)}
    )
    app = create_app(inlined(slow), inlined(named("bad", {"f": step("absent")})))
    with pytest.raises(OmniError, match="absent"):
        async with app.lifespan():
            pass
    assert "the pipeline 'bad' failed to start" in caplog.text
    assert all(each.state == "stopped" for each in app.orchestrators["slow"].health()["f"])


def test_the_command_serves_several_configs_and_sets_options_in_them(tmp_path):
    files = [tmp_path / f"{name}.yaml" for name in ("one", "two")]
    for file in files:
        file.write_text(json.dumps({"stages": {"f": step("keywords", inline=True)}}))
    settings = ["--set", "f.defaults.all=1", "--set", "two:f.defaults.own=2"]
    with serving(files[0], files[1], *settings) as server:
        values = [generate(server, name).json()["outputs"]["f"]["value"] for name in ("one", "two")]
    assert values == [{"prompt": "hi", "all": 1}, {"prompt": "hi", "all": 1, "own": 2}]
    command = [sys.executable, "-m", "omnistage", "serve", files[0], files[0], "--port", "0"]
    refused = subprocess.run(command, capture_output=True, text=True)
    assert refused.returncode == 2 and "both named 'one'" in refused.stderr
