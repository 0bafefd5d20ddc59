"""Each OpenAI route finds its stage from the config, or from what the stage types declare."""

import io
from pathlib import Path

import av
import pytest

from omnistage import Audio, ConfigError, Orchestrator
from tests.support.server import (
    CHAT,
    chat,
    content,
    embedded,
    picture,
    refusal,
    step,
    user,
)


@pytest.mark.parametrize(("off", "statuses"), [("chat", (400, 200)), ("speech", (400, 400))])
def test_a_route_that_is_turned_off_is_refused_though_a_stage_could_answer(off, statuses):
    calls = {
        "chat": (CHAT, {"messages": user("Hi"), "modalities": ["audio"]}),
        "speech": ("/v1/audio/speech", {"input": "Hi"}),
    }
    with embedded({"stages": {"f": step("tone")}, "serve": {"routes": {off: False}}}) as server:
        answers = {name: server.http.post(path, json=body) for name, (path, body) in calls.items()}
    assert tuple(answer.status_code for answer in answers.values()) == statuses
    assert f"serve.routes.{off}" in refusal(answers[off])


@pytest.mark.parametrize(
    ("serve", "told"),
    [
        ({"max_step": 1}, "serve.max_step: .* 'max_steps'"),
        ({"max_body": "big"}, "serve.max_body"),
        ({"routes": {"image": {}}}, "serve.routes.image: .* 'images'"),
        ({"routes": {"chat": {"stage": "g"}}}, "serve.routes.chat.stage: unknown stage"),
        ({"routes": {"chat": {"output": "f.text"}}}, "serve.routes.chat.output: .*value"),
        ({"routes": {"chat": {"fields": {"prompt": "idea"}}}}, "fields.prompt"),
        ({"routes": {"chat": {"revised_prompt": "f.value"}}}, "revised_prompt"),
        ({"allow_media_from": ["nowhere"]}, "serve.allow_media_from"),
        ({"allow_paths_in": ["g.log"]}, "serve.allow_paths_in"),
        ({"allow_origins": ["*"]}, "serve.allow_origins"),
    ],
)
def test_bad_serve_options_are_refused_before_anything_loads(serve, told):
    with pytest.raises(ConfigError, match=told):
        Orchestrator({"stages": {"f": step("talk")}, "serve": serve})


@pytest.fixture(scope="module")
def plugin():
    """A server whose stages all have types of a plugin's."""
    stages = {
        name: {"type": f"{Path(__file__).parents[1] / 'plugin_types.py'}:{name.title()}Options"}
        for name in ("writer", "painter", "filmer", "singer", "listener")
    }
    stages["listener"] |= {"inputs": {"audio": "request.audio"}, "when": "request.audio"}
    with embedded({"stages": stages}) as server:
        yield server


def test_a_plugins_types_get_the_routes_that_they_declare(plugin):
    routes = plugin.http.get("/v1/pipeline").json()["routes"]
    assert routes == ["chat", "images", "videos", "speech", "transcriptions", "realtime"]
    assert chat(plugin, "hello").choices[0].message.content == "HELLO"
    (made,) = plugin.openai.images.generate(prompt="sea", size="32x16").data
    assert (picture(made.b64_json).size, made.seed, made.revised_prompt) == ((32, 16), 5, "a sea")
    video = plugin.http.post("/v1/videos/sync", json={"prompt": "sea"}).content
    with av.open(io.BytesIO(video)) as file:
        assert (file.streams.video[0].frames, file.streams.video[0].average_rate) == (3, 7)
    asked = {"input": "Rain. And thunder.", "response_format": "wav"}
    sound = plugin.http.post("/v1/audio/speech", json=asked).content
    assert Audio.read(sound).seconds == 1  # A generator gets the whole text, not each sentence.
    assert plugin.openai.audio.transcriptions.create(model="", file=sound).text == "1.0 s"


def test_a_plugins_media_is_encoded_by_the_native_route(plugin):
    body = {"inputs": "sea", "outputs": ["filmer", "singer"]}
    response = plugin.http.post("/v1/generate", json=body)
    assert response.status_code == 200, response.text
    outputs = response.json()["outputs"]
    assert outputs["filmer"]["video"][0]["$video"].startswith("data:video/mp4")
    assert Audio.read(content(outputs["singer"]["audio"][0]["$audio"])).sample_rate == 8000


def test_a_plugins_types_get_the_checks_that_they_declare(plugin):
    def paint(**fields):
        return plugin.http.post("/v1/images/generations", json={"prompt": "sea"} | fields)

    def write(**fields):
        return plugin.http.post(CHAT, json={"messages": user("hello")} | fields)

    assert "at least 16" in refusal(paint(size="8x8"))
    assert "allow_paths_in" in refusal(paint(style="/srv/data"))
    assert write(style="/srv/data").status_code == 200
    assert "allow_paths_in" in refusal(write(upstream={"a": 1}))


def test_a_plugins_schema_may_require_properties_or_list_types(plugin):
    def write(**fields):
        return plugin.http.post(CHAT, json={"messages": user("hello")} | fields)

    assert write(box={"width": 1}, style="plain").status_code == 200
    assert refusal(write(box=3)) == "box: expected object"
