"""`create_app`: by itself, under a test client, and mounted in a FastAPI application."""

import gc
import json
import logging
import signal
import subprocess
import sys

import httpx2
import pytest
from fastapi import FastAPI
from starlette.testclient import TestClient
from websockets.sync.client import connect

from omnistage import ConfigError, OmniError, create_app
from tests.support import eventually
from tests.support.server import Server, listening, refusal, step, user

PROMPT = {"inputs": {"prompt": "request.prompt"}, "inline": True}
CONFIG = {
    "stages": {"talk": step("talk", **PROMPT), "noise": step("noise", **PROMPT)},
    "serve": {"routes": {"chat": {"stage": "talk"}, "images": {"stage": "noise"}}},
}
CHAT = {"url": "/v1/chat/completions", "json": {"messages": user("hello")}}


def said(response):
    return response.json()["choices"][0]["message"]["content"]


@pytest.fixture(scope="module")
def mounted():
    """The prefix `/v1` makes the parent's paths look like the application's own."""
    app = create_app(CONFIG, admin_key="admin")
    api = FastAPI(lifespan=app.lifespan)

    @api.get("/own")
    async def own(prompt: str):
        return (await app.orchestrator.generate(prompt))["noise"].value.size

    api.mount("/ai/omni", app)
    api.mount("/v1", app)
    with listening(api) as (url, _):
        yield url
    assert app.orchestrator.health()["talk"][0].state == "stopped"


def test_a_test_client_can_start_one_application_twice():
    app = create_app(CONFIG)
    for _ in range(2):
        with TestClient(app) as client:
            assert said(client.post(**CHAT)) == "hello "
            with client.websocket_connect("/v1/realtime") as socket:
                assert socket.receive_json()["type"] == "session.created"
            with pytest.raises(RuntimeError, match="already running"), TestClient(app):
                pass
        assert "closing" in refusal(client.post(**CHAT), 503)


def test_under_a_prefix_the_urls_the_document_and_the_socket_work(mounted):
    server = Server(f"{mounted}/ai/omni")
    (image,) = server.openai.images.generate(prompt="x", response_format="url").data
    assert image.url.startswith(f"{server.url}/v1/images/files/")
    assert httpx2.get(image.url).content.startswith(b"\x89PNG")
    assert server.http.get("/openapi.json").json()["servers"] == [{"url": "/ai/omni"}]
    assert httpx2.get(server.url).headers["location"] == f"{server.url}/"
    assert server.http.get("/playground/main.js").status_code == 200
    admin = {"authorization": "Bearer admin"}
    assert server.http.post("/admin/stages/talk/restart", headers=admin).status_code == 200
    with connect(f"ws{server.url[4:]}/v1/realtime") as socket:
        assert json.loads(socket.recv(60))["type"] == "session.created"
    assert httpx2.get(f"{mounted}/v1/v1/models").status_code == 200
    refusal(httpx2.get(f"{mounted}/v1/models"), 404)


def test_the_users_own_route_reaches_the_orchestrator(mounted):
    assert httpx2.get(f"{mounted}/own?prompt=mine").json() == [128, 128]
    app = create_app([CONFIG, "quickstart"])
    assert [*app.orchestrators] == ["config", "quickstart"]
    with pytest.raises(AttributeError, match="`orchestrators` has 'config', 'quickstart'"):
        app.orchestrator.health()


def test_a_forgotten_lifespan_is_named_by_every_route():
    api = FastAPI()
    api.mount("/omni", create_app(CONFIG))
    with TestClient(api) as client:
        for path in ("/health", "/live", "/v1/models", "/"):
            assert "FastAPI(lifespan=app.lifespan)" in refusal(client.get(f"/omni{path}"), 500)


def test_a_stage_that_cannot_load_fails_the_start():
    app = create_app({"stages": {"f": step("absent", inline=True)}})
    with pytest.raises(OmniError, match="absent"), TestClient(app):
        pass


@pytest.mark.anyio
async def test_signals_logging_and_the_collector_stay_the_hosts():
    def settings():
        logs = [logging.getLogger(name) for name in ("", "omnistage", "uvicorn.access")]
        logged = [(log.level, [*log.handlers], [*log.filters]) for log in logs]
        handlers = [*map(signal.getsignal, (signal.SIGINT, signal.SIGTERM))]
        return logged, handlers, gc.get_threshold(), gc.get_freeze_count()

    before = settings()
    async with create_app(CONFIG).lifespan():
        assert settings() == before


@pytest.mark.parametrize(
    ("options", "headers", "status"),
    [
        ({}, {"host": "10.0.0.7:8000"}, 200),
        ({}, {"host": "api.example"}, 403),
        ({}, {"origin": "https://other.example"}, 403),
        ({"allowed_hosts": ["API.example"]}, {"host": "api.example:8000"}, 200),
        ({"allowed_hosts": "api.example"}, {"host": "other.example"}, 403),
        ({"allowed_hosts": "*"}, {"host": "other.example"}, 200),
        ({"allowed_hosts": "*"}, {"origin": "https://other.example"}, 403),
        ({"api_keys": "key"}, {"host": "api.example", "authorization": "Bearer key"}, 200),
        ({"api_keys": "key"}, {"authorization": "Bearer k"}, 401),
    ],
)
def test_without_a_key_only_known_hosts_and_origins_are_served(options, headers, status):
    with TestClient(create_app(CONFIG, **options)) as client:
        assert client.get("/v1/models", headers=headers).status_code == status


@pytest.mark.parametrize(("given", "statuses"), [(None, [401, 200]), ([], [200, 200])])
def test_the_keys_default_to_the_environments(given, statuses, monkeypatch):
    monkeypatch.setenv("OMNISTAGE_API_KEY", "key")
    with TestClient(create_app(CONFIG, api_keys=given)) as client:
        calls = ({"authorization": f"Bearer {key}"} for key in ("wrong", "key"))
        assert [client.get("/v1/models", headers=each).status_code for each in calls] == statuses


@pytest.mark.parametrize(
    ("config", "options", "message"),
    [
        ([], {}, "at least one config"),
        ("absent.yaml", {}, "no such file"),
        (CONFIG, {"api_keys": ""}, "api_keys: expected printable"),
        (CONFIG, {"api_keys": [None]}, "api_keys: expected printable"),
        (CONFIG, {"api_keys": "key", "admin_key": "key"}, "must differ"),
        (CONFIG, {"allowed_hosts": ["https://api.example"]}, "allowed_hosts: 'https"),
    ],
)
def test_a_bad_argument_is_refused_at_once(config, options, message):
    with pytest.raises(ConfigError, match=message):
        create_app(config, **options)


def test_plain_uvicorn_runs_it_from_start_to_shutdown(tmp_path):
    config = CONFIG | {"stages": CONFIG["stages"] | {"talk": step("talk")}}
    source = f"from omnistage import create_app\napp = create_app({config!r})\n"
    (tmp_path / "mine.py").write_text(source)
    command = [sys.executable, "-m", "uvicorn", "mine:app", "--port", "0"]
    with (tmp_path / "log").open("w") as log:
        process = subprocess.Popen(command, cwd=tmp_path, stdout=log, stderr=log)
    server = Server(process=process, log=tmp_path / "log")
    try:
        server.url = server.said(r"running on (\S+) ")[1]
        assert said(server.http.post(**CHAT)) == "hello "
        process.terminate()
        eventually(lambda: process.poll() is not None)
        assert "Application shutdown complete" in server.log.read_text()
    finally:
        process.kill()
