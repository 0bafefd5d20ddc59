"""The server process starts, reports its health, and drains on a signal."""

import json
import signal

import httpx2
import openai
import psutil
import pytest

from tests.support import eventually, gone
from tests.support.server import (
    CHAT,
    chat,
    refusal,
    serving,
    step,
    talker,
    user,
)


@pytest.mark.real_processes
def test_it_binds_loopback_and_loads_no_model_library(talking):
    chat(talking, "hello")
    process = psutil.Process(talking.process.pid)
    listening = {c.laddr.ip for c in process.net_connections() if c.status == "LISTEN"}
    assert listening == {"127.0.0.1"}
    assert not [each.path for each in process.memory_maps() if "libtorch" in each.path]


def test_it_is_alive_while_it_loads_and_ready_after(tmp_path):
    config = {"stages": {"f": step("Loads", init_kwargs={"gate": tmp_path / "gate"}, inline=True)}}
    with serving(config, ready=False) as server:
        assert server.http.get("/live").status_code == 200
        assert server.http.get("/health").status_code == 503
        early = server.http.post("/v1/generate", json={"inputs": "x"})
        assert "loading" in refusal(early, 503) and early.headers["retry-after"]
        (tmp_path / "gate").touch()
        eventually(lambda: server.http.get("/health").status_code == 200)
        assert server.http.get("/health").json() == {"status": "ready", "stages": {"f": ["ready"]}}


@pytest.mark.real_processes
def test_it_is_neither_ready_nor_alive_once_a_stage_is_given_up(tmp_path):
    with serving(talker(tmp_path, max_restarts=0)) as server:
        for child in psutil.Process(server.process.pid).children():
            child.kill()
        eventually(lambda: server.http.get("/live").status_code == 503)
        assert server.http.get("/health").json()["status"] == "down"
        assert "is down" in refusal(server.http.post(CHAT, json={"messages": user("x")}), 503)


@pytest.mark.real_processes
def test_a_signal_while_loading_ends_it(tmp_path):
    config = {"stages": {"f": step("Loads", init_kwargs={"gate": tmp_path / "gate"})}}
    with serving(config, ready=False) as server:
        server.process.send_signal(signal.SIGINT)
        assert server.process.wait(30) == 130
        assert "Traceback" not in server.log.read_text()


@pytest.mark.real_processes
def test_a_signal_refuses_new_calls_and_lets_streams_finish(tmp_path):
    with serving(talker(tmp_path, {"drain_timeout": 120}, replicas=2)) as server:
        children = [child.pid for child in psutil.Process(server.process.pid).children()]
        stream = chat(server, "a wait", stream=True)
        server.process.send_signal(signal.SIGTERM)
        eventually(lambda: server.http.get("/health").status_code == 503)
        assert "closing" in refusal(server.http.post("/v1/generate", json={"inputs": "x"}), 503)
        (tmp_path / "gate").touch()
        assert [chunk.choices[0].finish_reason for chunk in stream][-1] == "stop"
        assert server.process.wait(30) == 143
        assert len(children) == 2 and all(map(gone, children))
        assert "Traceback" not in server.log.read_text()


def test_a_stream_that_outlasts_the_drain_ends_with_an_error(tmp_path):
    with serving(talker(tmp_path, {"drain_timeout": 0.05}, inline=True)) as server:
        endless = chat(server, "forever", stream=True)
        server.process.send_signal(signal.SIGTERM)
        with pytest.raises(openai.APIError, match="closed"):
            list(endless)
        assert server.process.wait(30) == 143
        assert "Traceback" not in server.log.read_text()


def test_what_it_cannot_start_with_ends_it_at_once(talking, cli, monkeypatch, tmp_path):
    def fails(*arguments, **env):
        with monkeypatch.context() as patch:
            for name, value in env.items():
                patch.setenv(name, value)
            return cli("serve", *arguments, status=2)

    assert "in use" in fails("quickstart", "--port", httpx2.URL(talking.url).port)
    assert "OMNISTAGE_API_KEY" in fails("quickstart", OMNISTAGE_API_KEY="")
    assert "must differ" in fails("quickstart", "--api-key", "k", OMNISTAGE_ADMIN_KEY="k")
    config = talker(tmp_path, inline=True) | {"serve": {"routes": {"images": {}}}}
    (tmp_path / "unmapped.yaml").write_text(json.dumps(config, default=str))
    assert "serve.routes.images.stage" in fails("unmapped.yaml", "--port", "0")
