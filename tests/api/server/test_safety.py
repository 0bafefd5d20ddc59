"""Keys, limits, and what a request may name."""

import functools
import http.server
import threading

import httpx2
import openai
import pytest
from PIL import Image

from omnistage import Audio
from tests.api.server.support import png, refusal, serving, step, url_of

LIMITS = {
    "max_body": "100KB",
    "max_pixels": 64 * 64,
    "max_input_pixels": 100 * 100,
    "max_steps": 10,
    "max_frames": 8,
    "max_audio_seconds": 1,
}


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    """A folder, and a web server for it that notes what it is asked."""
    folder, asked = tmp_path_factory.mktemp("files"), []
    for name in ("open", "open-not", "closed"):
        (folder / name).mkdir()
        Image.new("RGB", (3, 2)).save(folder / name / "a.png")
    (folder / "open/link.png").symlink_to(folder / "closed/a.png")
    (folder / "open/big.png").write_bytes(bytes(200_000))
    (folder / "open/moved").mkdir()  # it is redirected to moved/

    class Handler(http.server.SimpleHTTPRequestHandler):
        def log_message(self, *_):
            asked.append(self.path)

    handler = functools.partial(Handler, directory=folder)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as web:
        threading.Thread(target=web.serve_forever, daemon=True).start()
        yield folder, f"http://127.0.0.1:{web.server_port}", asked
        web.shutdown()


@pytest.fixture(scope="module")
def server(files):
    folder, web, _ = files
    serve = LIMITS | {
        "allow_media_from": [folder / "open", f"{web}/open"],
        "allow_paths_in": ["typed.source"],
        "allow_origins": ["https://app.example"],
    }
    stages = {
        "any": step("keywords"),
        "typed": step("typed", inputs={}),
        "opens": step("keywords", inputs={"photo_path": "request.photo"}),
        "wired": step("keywords", inputs={"width": "request.across", "link": "request.prompt"}),
    }
    with serving({"stages": stages, "serve": serve}) as running:
        yield running


def send(server, inputs=None, **params):
    return server.http.post("/v1/generate", json={"inputs": inputs or {}, "params": params})


def image(width, height):
    return {"$image": url_of(png(Image.new("1", (width, height))))}


def test_keys_guard_everything_but_health_and_the_page():
    config = {"stages": {"f": step("keywords")}}
    flags = "--api-key", "user", "--api-key", "second"
    with serving(config, *flags, env={"OMNISTAGE_ADMIN_KEY": "root"}) as server:

        def status(path, key=None):
            headers = {"authorization": b"Bearer " + key} if key else {}
            return httpx2.get(server.url + path, headers=headers).status_code

        paths = server.http.get("/openapi.json").json()["paths"]
        plain = [path for path, verbs in paths.items() if "get" in verbs and "{" not in path]
        assert {path for path in plain if status(path) != 401} == {"/", "/health", "/live"}
        for path, verbs in paths.items():
            for verb in verbs.keys() - {"get"}:
                refusal(httpx2.request(verb, server.url + path), 401)
        keys = (b"user", b"root", b"use", b"\xe9")
        assert [status("/v1/models", key) for key in keys] == [200, 401, 401, 401]
        assert [status("/admin/stages/g/loras", key) for key in keys] == [401, 404, 401, 401]
        assert len(server.openai.models.list().data) == 1
        with pytest.raises(openai.AuthenticationError):
            server.openai.with_options(api_key="other").models.list()


def test_another_sites_page_cannot_use_a_server_that_has_no_key(server):
    def call(**headers):
        return server.http.post("/v1/generate", json={}, headers=headers)

    assert "allow_origins" in refusal(call(origin="https://other.example"), 403)
    assert "host name" in refusal(call(host="other.example", origin="http://other.example"), 403)
    assert call(origin=server.url).status_code == call(host="localhost:1").status_code == 200
    allowed = call(origin="https://app.example")
    assert allowed.status_code == 200
    assert allowed.headers["access-control-allow-origin"] == "https://app.example"


def test_a_large_body_is_413_with_or_without_a_length(server):
    assert "max_body" in refusal(send(server, {"prompt": "x" * 100_000}), 413)
    pieces = iter([b'{"inputs": "', *[b"x" * 10_000] * 11, b'"}'])
    assert "max_body" in refusal(server.http.post("/v1/generate", content=pieces), 413)
    upload = server.http.post("/v1/images/edits", files={"image": bytes(100_001)})
    assert "max_body" in refusal(upload, 413)


@pytest.mark.parametrize(
    ("within", "over", "limit"),
    [
        ({"width": 128, "height": 32}, {"width": 128, "height": 33}, "max_pixels"),
        ({"width": 64}, {"width": 65}, "max_pixels"),
        ({"across": 64}, {"across": 65}, "max_pixels"),
        ({"num_inference_steps": 10}, {"num_inference_steps": 10**400}, "max_steps"),
        ({"sigmas": [0.5] * 10}, {"sigmas": [0.5] * 11}, "max_steps"),
        ({"timesteps": [999]}, {"timesteps": [1] * 11}, "max_steps"),
        ({"num_frames": 8}, {"num_frames": 9}, "max_frames"),
        ({"a": image(100, 100)}, {"a": image(100, 101)}, "max_input_pixels"),
        ({"a": [image(70, 70)] * 2}, {"a": [image(70, 70)] * 3}, "max_input_pixels"),
        (*({"a": {"$audio": url_of(Audio([0.0] * n, 8000).wav())}} for n in (8000, 8001)), "1 s"),
    ],
)
def test_a_limit_holds_however_the_value_arrives(server, within, over, limit):
    assert send(server, within).status_code == 200
    assert limit in refusal(send(server, over))
    if "across" not in over:
        assert limit in refusal(send(server, any=over))


@pytest.mark.parametrize(
    "given",
    [
        {"log": "/srv/data"},
        {"log": "notes.txt"},
        {"log": "~"},
        {"call": "os:system"},
        {"where": "http://127.0.0.1:1/a"},
        {"path": "notes"},
        {"image": "cat"},
        {"prompt_file": "notes"},
        {"options": {"deep": ["../up"]}},
        {"prompt": {"url": "anything"}},
    ],
)
def test_a_request_cannot_name_a_path_an_import_or_a_url(server, given):
    assert "allow_paths_in" in refusal(send(server, given))
    assert "allow_paths_in" in refusal(send(server, any=given))


def test_text_stays_text_and_the_operator_can_allow_a_path(server):
    text = "see https://a.example/b or /etc/hosts"
    typed = {"style": "warm, soft. 16:9!", "source": "/srv/data"}
    outputs = send(server, {"prompt": text}, typed=typed).json()["outputs"]
    assert outputs["any"]["value"] == {"prompt": text} and outputs["wired"]["value"] == {
        "link": text
    }
    assert outputs["typed"]["value"] == [1, "None", *typed.values()]
    assert "typed.out" in refusal(send(server, typed={"out": "notes"}))
    assert "opens.photo_path" in refusal(send(server, {"photo": "notes"}))
    assert "count: expected integer" in refusal(send(server, typed={"count": 1.5}))
    part = {"type": "image_url", "image_url": {"url": "http://127.0.0.1:1/a"}}
    assert "a part is" in refusal(send(server, {"messages": [{"content": [part]}]}))


def test_media_comes_only_from_where_the_operator_allows(server, files):
    folder, web, asked = files
    for root in (folder.as_uri(), web):
        assert send(server, {"a": {"$image": f"{root}/open/a.png"}}).status_code == 200
        assert "max_body" in refusal(send(server, {"a": {"$image": f"{root}/open/big.png"}}))
        for path in ("closed", "open-not", "open/../closed", "open/%2e%2e/closed"):
            told = refusal(send(server, {"a": {"$image": f"{root}/{path}/a.png"}}))
            assert "allow_media_from" in told
    for url in (folder / "open/a.png", (folder / "open/link.png").as_uri(), f"{server.url}/open/a"):
        assert "allow_media_from" in refusal(send(server, {"a": {"$image": str(url)}}))
    assert "301" in refusal(send(server, {"a": {"$image": f"{web}/open/moved"}}))
    assert asked == ["/open/a.png", "/open/big.png", "/open/moved"]


@pytest.mark.parametrize("tag", ["$image", "$audio", "$array"])
@pytest.mark.parametrize("url", ["data:,", "data:;base64,A", url_of(b"not a file"), 7])
def test_a_broken_file_is_a_400(server, tag, url):
    assert refusal(send(server, {"photo": {tag: url}})).startswith("photo: ")
