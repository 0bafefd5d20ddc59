"""Clients with different API keys do not see or crowd out each other, and work is bounded."""

import io
import json
import os
from pathlib import Path

import httpx2
import numpy as np
import pytest
from PIL import Image

from omnistage import InvalidRequest, Overloaded
from omnistage.orchestrator.observe.observer import Observer
from omnistage.server.app import application
from omnistage.server.auth import Access
from omnistage.server.request import uploads as intake
from omnistage.server.service import Service
from omnistage.server.store import Store
from tests.api.server.support import picture, png, refusal, serving, step, url_of
from tests.support import eventually
from tests.support.audio import encoded

pytestmark = pytest.mark.anyio


@pytest.fixture(scope="module")
def server():
    stages = {name: step(name, inline=True) for name in ("film", "noise", "unusual", "keywords")}
    stages["keywords"]["inputs"] = {}
    routes = {"videos": {"stage": "film"}, "images": {"stage": "noise", "output": "noise.value"}}
    serve = {"routes": routes, "max_stored": "300KB", "max_values": 100_000}
    with serving({"stages": stages, "serve": serve}, env={"OMNISTAGE_API_KEYS": "a, b"}) as running:
        yield running


def ask(server, key, method, path, **options):
    headers = {"authorization": f"Bearer {key}"} if key else {}
    return server.http.request(method, path, headers=headers, **options)


def generate(server, **params):
    body = {"inputs": "x", "params": {"keywords": params}, "outputs": ["keywords"]}
    return ask(server, "a", "POST", "/v1/generate", json=body)


def test_each_key_opens_the_server(server):
    statuses = [ask(server, key, "GET", "/v1/models").status_code for key in ("a", "b", "a, b", "")]
    assert statuses == [200, 200, 401, 401]


def test_a_video_belongs_to_its_key(server):
    id = ask(server, "a", "POST", "/v1/videos", json={"prompt": "secret"}).json()["id"]
    assert ask(server, "b", "GET", "/v1/videos").json()["data"] == []
    for method, rest in (("GET", ""), ("GET", "/content"), ("DELETE", "")):
        refusal(ask(server, "b", method, f"/v1/videos/{id}{rest}"), 404)
    assert [video["id"] for video in ask(server, "a", "GET", "/v1/videos").json()["data"]] == [id]


def test_a_key_that_fills_the_store_loses_only_its_own_pictures(server):
    def paint(key):
        body = {"prompt": "x", "response_format": "url"}
        return ask(server, key, "POST", "/v1/images/generations", json=body).json()["data"][0][
            "url"
        ]

    first, flood = paint("a"), [paint("b") for _ in range(10)]
    assert [ask(server, key, "GET", first).status_code for key in ("a", "", "b")] == [200, 200, 404]
    assert "max_stored" in refusal(ask(server, "b", "GET", flood[0]), 410)
    assert ask(server, "b", "GET", flood[-1]).status_code == 200


async def test_one_large_file_does_not_take_the_share_of_another_key():
    store = Store(100_000, 60)
    store.put("a", "kept", "file", 30_000)
    with pytest.raises(Overloaded, match="their share"):
        store.make_room("b", 90_000)
    with pytest.raises(InvalidRequest, match="max_stored"):
        store.make_room("a", 100_000)
    assert store.get("a", "kept") == "file"


def test_a_key_may_lower_its_priority_but_not_raise_it(server):
    def at(priority):
        body = {"inputs": "x", "priority": priority, "outputs": ["keywords"]}
        return ask(server, "a", "POST", "/v1/generate", json=body)

    assert at(-1).status_code == 200
    assert refusal(at(1)).startswith("priority")


@pytest.mark.parametrize("keys", [[], ["a"], ["a", "b"]])
async def test_shares_and_cached_prefixes_go_by_key_if_there_are_several(keys, monkeypatch):
    routes = {"chat": {"stage": "talk", "output": "talk.value"}}
    config = {"stages": {"talk": step("rewrite", inline=True)}, "serve": {"routes": routes}}
    config["stages"]["talk"]["inputs"] = {"idea": "request.prompt"}
    omni, seen = Observer(config), []
    watch, service = omni.watch, Service(omni, Access(keys), None)
    monkeypatch.setattr(omni, "watch", lambda r, *a, **k: seen.append(r) or watch(r, *a, **k))
    transport = httpx2.ASGITransport(application(service))
    await service.start()
    try:
        async with httpx2.AsyncClient(transport=transport, base_url="http://localhost") as client:
            for key, salt in (
                ("a", None),
                ("a", None),
                ("b" if keys[1:] else "a", None),
                ("a", "s"),
            ):
                body = {"prompt": "x", "n": 2, "cache_salt": salt}
                headers = {"authorization": f"Bearer {key}"}
                (
                    await client.post("/v1/completions", json=body, headers=headers)
                ).raise_for_status()
    finally:
        await omni.close()

    def groups(values):
        return [values.index(value) for value in values]

    tenants, salts = [r.tenant for r in seen], [r.cache_salt for r in seen[::2]]
    assert tenants[::2] == tenants[1::2]
    if keys[1:]:
        assert (groups(tenants[::2]), groups(salts)) == ([0, 0, 2, 0], [0, 0, 2, 3])
    else:
        assert (groups(tenants[::2]), salts) == ([0, 1, 2, 3], [None, None, None, "s"])


def test_json_values_are_bounded_and_punctuation_in_text_is_not_counted(server):
    text = '\\",[{\\' * 100_000
    kept = generate(server, text=[text, text], many=[0] * 99_000).json()["outputs"]["keywords"]
    assert kept["value"] == {"text": [text, text], "many": [0] * 99_000}
    assert "max_values" in refusal(generate(server, text=text, many=[0] * 100_001), 413)
    form = {"prompt": (None, "x"), "many": (None, json.dumps([0] * 100_001))}
    assert "max_values" in refusal(ask(server, "a", "POST", "/v1/videos", files=form), 413)
    escaped = {"prompt": "é" * 50_001}
    assert "max_values" in refusal(ask(server, "a", "POST", "/v1/videos", data=escaped), 413)
    assert ask(server, "a", "POST", "/v1/videos", data={"prompt": "é &"}).json()["prompt"] == "é &"


def test_a_large_upload_reaches_its_stage_whole_and_is_not_kept(server):
    def segments():
        links = (os.path.realpath(fd) for fd in Path(f"/proc/{server.process.pid}/fd").iterdir())
        return sum("memfd:omnistage" in link for link in links)

    image = Image.linear_gradient("L").resize((1500, 1000)).convert("RGB")
    counts = []
    for _ in range(6):
        answer = generate(server, pictures=[{"$image": url_of(png(image, compress_level=1))}])
        [back] = answer.json()["outputs"]["keywords"]["value"]["pictures"]
        assert np.array_equal(picture(back["$image"]), image)
        counts.append(segments())
    eventually(lambda: segments() <= counts[0] + 2)


def test_a_small_file_cannot_decode_to_a_huge_picture(server):
    blank = {"$image": url_of(png(Image.new("1", (9000, 9000))))}
    assert "1000 times their size" in refusal(generate(server, picture=blank))


async def test_the_files_of_one_request_share_a_bound_on_their_decoded_size(monkeypatch):
    monkeypatch.setattr(intake, "FREE_BYTES", 1_000_000)
    monkeypatch.setattr(intake, "MAX_EXPANSION", 10)
    silence = encoded(np.zeros((2, 96_000)), 48_000, "flac", "flac")
    files = intake.Intake(intake.ServeOptions())
    assert (await files.audio("first", silence)).seconds == 2
    with pytest.raises(intake.Refusal, match="second: it is longer than the limit of 58,000"):
        await files.audio("second", silence)
    dense = encoded(np.zeros((2, 480_000)), 48_000)
    assert (await files.audio("third", dense)).seconds == 10


def test_base64_in_either_alphabet_is_read_whole_or_refused(server):
    for spelling in ("+/+/+w==", "-_-_-w", "+/+/\r\n+w=="):
        kept = generate(server, data={"$bytes": f"data:;base64,{spelling}"}).json()["outputs"]
        assert kept["keywords"]["value"]["data"]["$bytes"].endswith(",+/+/+w==")
    assert refusal(generate(server, data={"$bytes": "data:;base64,%2B%2BAA"})).startswith("data")


def test_beams_are_bounded_however_they_are_given(server):
    np.save(file := io.BytesIO(), np.array(17))
    assert generate(server, num_beams=16).status_code == 200
    for params in (
        {"num_beams": 17},
        {"num_return_sequences": {"$array": url_of(file.getvalue())}},
        {"generate_kwargs": {"generation_config": {"num_beams": 17}}},
    ):
        assert "is over max_n" in refusal(generate(server, **params))


def test_an_answer_keeps_floats_that_json_lacks_and_refuses_keys_that_collide(server):
    def answer(prompt):
        body = {"inputs": prompt, "outputs": ["unusual"]}
        return ask(server, "a", "POST", "/v1/generate", json=body)

    floats = [{"$float": "nan"}, {"$float": "inf"}, {"$float": "-inf"}, None]
    assert answer("floats").json()["outputs"]["unusual"]["value"] == floats
    assert "two keys are both '1'" in refusal(answer("keys"), 500)
