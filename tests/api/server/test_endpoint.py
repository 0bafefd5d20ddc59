"""Errors have their own status, and a client that leaves or overloads the server costs nothing."""

import asyncio
import socket

import openai
import pytest

from omnistage.server import call
from tests.support import eventually, lines, one
from tests.support.server import (
    CHAT,
    chat,
    embedded,
    metric,
    refusal,
    step,
    unanswered,
    user,
)


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("text", "status", "code"),
    [("refuse", 400, "invalid_request"), ("raise", 500, "stage_error"), ("die", 503, "stage_died")],
)
def test_a_failure_before_the_first_token_has_its_own_status(talking, text, status, code, stream):
    with pytest.raises(openai.APIStatusError) as caught:
        chat(talking, text, stream=stream)
    assert (caught.value.status_code, caught.value.code) == (status, code)
    assert "secret" not in caught.value.response.text and "Traceback" not in str(caught.value)


def test_a_client_that_retries_does_not_run_a_failed_request_again(talking, folder):
    with pytest.raises(openai.InternalServerError):
        talking.openai.with_options(max_retries=2).chat.completions.create(
            model="pipeline", messages=user("raise")
        )
    assert lines(folder / "log") == ["raise"]
    talking.said("Traceback")


def test_a_failure_within_a_stream_raises_in_the_client(talking):
    stream = chat(talking, "one raise", stream=True)
    assert next(stream).choices[0].delta.content == "one "
    with pytest.raises(openai.APIError, match="on purpose"):
        next(stream)


def test_a_timeout_is_408(talking):
    body = {"messages": user("forever"), "timeout": 0.05}
    assert "0.05 s" in refusal(talking.http.post(CHAT, json=body), 408)


def test_other_routes_and_methods_are_refused_in_the_same_shape(talking):
    assert "no route" in refusal(talking.http.get("/v1/moderations"), 404)
    assert "no route" in refusal(talking.http.get(CHAT), 405)
    assert "--admin-key" in refusal(talking.http.post("/admin/stages/f/sleep"), 404)
    told = refusal(talking.http.post("/v1/images/generations", json={"prompt": "x"}))
    assert "supported: chat" in told


def test_overload_is_429_with_retry_after_and_loses_nothing(talking, folder):
    streams = [chat(talking, "held wait", stream=True)]
    body = {"messages": user("queued")}
    with unanswered(talking, CHAT, body) as second, unanswered(talking, CHAT, body):
        eventually(lambda: talking.load()["requests"] == 3)
        with pytest.raises(openai.RateLimitError) as caught:
            chat(talking, "one too many")
        assert int(caught.value.response.headers["retry-after"]) >= 1
        assert talking.http.get("/health").status_code == 200
        waiting = metric(talking, "stage_queue_depth") + metric(talking, "requests_waiting")
        assert (waiting, metric(talking, "stage_running", stage="f")) == (2, 1)
        (folder / "gate").touch()
        assert "".join(c.choices[0].delta.content for c in streams[0]) == "held wait "
        assert second.recv(1024).startswith(b"HTTP/1.1 200")


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("path", [CHAT, "/v1/generate"])
def test_a_client_that_leaves_stops_its_work_and_its_queued_work(talking, folder, path, stream):
    def body(text):
        return {"stream": stream} | ({"messages": user(text)} if path == CHAT else {"inputs": text})

    with unanswered(talking, path, body("forever")):
        eventually(lambda: lines(folder / "log"))
        with unanswered(talking, path, body("queued")):
            eventually(lambda: talking.load()["requests"] == 2)
        eventually(lambda: talking.load()["requests"] == 1)
    eventually(lambda: talking.load()["requests"] == 0)
    chat(talking, "next")  # The stage has one batch slot, so the first has freed it.
    assert lines(folder / "log") == ["forever", "next"]


def test_choices_that_do_not_all_fit_are_all_withdrawn(talking):
    with pytest.raises(openai.RateLimitError):
        chat(talking, "forever", n=4)
    assert talking.load()["requests"] == 0


@pytest.mark.anyio
async def test_256_streams_are_open_at_once_and_all_finish(tmp_path):
    stage = step("slow_talk", defaults={"gate": tmp_path / "gate"}, max_batch_size=256)
    with embedded(
        {"stages": {"f": stage}, "serve": {"routes": {"chat": {"stage": "f"}}}}
    ) as server:
        async with openai.AsyncOpenAI(base_url=f"{server.url}/v1", api_key="-") as client:
            ask = client.chat.completions.create
            opening = (
                ask(model="pipeline", messages=user(f"{i}"), stream=True) for i in range(256)
            )
            streams = await asyncio.gather(*opening)
            assert server.load()["stages"]["f"]["running"] == 256
            assert server.http.get("/health").status_code == 200
            (tmp_path / "gate").touch()
            for i, stream in enumerate(streams):
                choices = [chunk.choices[0] async for chunk in stream]
                assert "".join(each.delta.content for each in choices) == f"first {i}"
                assert choices[-1].finish_reason == "stop"


@pytest.mark.parametrize("kind", ["application/json", "multipart/form-data; boundary=b"])
def test_a_body_that_never_arrives_is_408_and_a_slow_one_is_answered(monkeypatch, kind):
    def head(path, kind, size):
        fields = f"host: localhost\r\ncontent-type: {kind}\r\ncontent-length: {size}"
        return f"POST {path} HTTP/1.1\r\n{fields}\r\n\r\n".encode()

    watched, watch = [], call.Call.watch
    monkeypatch.setattr(call.Call, "watch", lambda self: watched.append(self) or watch(self))
    with embedded(one("echo")) as server:
        address = "127.0.0.1", int(server.url.rpartition(":")[2])
        with socket.create_connection(address, timeout=60) as client:
            client.sendall(head("/v1/generate", "application/json", 15) + b'{"inputs"')
            eventually(lambda: watched)
            client.sendall(b': "x"}')
            assert client.recv(2**16).startswith(b"HTTP/1.1 200")
        monkeypatch.setattr(call, "MAX_BODY_S", 0.1)
        with socket.create_connection(address, timeout=60) as client:
            client.sendall(head("/v1/images/edits", kind, 100))
            assert client.recv(2**16).startswith(b"HTTP/1.1 408")
