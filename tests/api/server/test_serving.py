"""The server's life, its errors and its clients' comings and goings, on function stages."""

import asyncio
import http.server
import os
import signal
import subprocess
import sys
import threading

import httpx2
import openai
import psutil
import pytest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from prometheus_client.parser import text_string_to_metric_families

from omnistage import ConfigError, Orchestrator
from tests.api.server.support import events, refusal, serving, step, unanswered, user
from tests.support import eventually, gone, lines

CHAT = "/v1/chat/completions"


def talker(folder, top=None, **options):
    defaults = {"gate": folder / "gate", "log": folder / "log"}
    stages = {"f": step("talk", defaults=defaults, **options)}
    return {"stages": stages, "serve": {"routes": {"chat": {"stage": "f"}}}, **(top or {})}


def chat(server, text, **fields):
    return server.openai.chat.completions.create(model="pipeline", messages=user(text), **fields)


def metric(server, name, **labels):
    families = text_string_to_metric_families(server.http.get("/metrics").text)
    samples = (sample for family in families for sample in family.samples)
    found = (
        s for s in samples if s.name == f"omnistage_{name}" and labels.items() <= s.labels.items()
    )
    return sum(sample.value for sample in found)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("serving")


@pytest.fixture(scope="module")
def running(folder):
    config = talker(folder, {"max_requests": 3}, max_batch_size=1, retries=0, restart_backoff=0)
    with serving(config) as server:
        yield server


@pytest.fixture
def server(running, folder):
    for name in ("gate", "log"):
        (folder / name).unlink(missing_ok=True)
    yield running
    (folder / "gate").touch()
    eventually(lambda: running.load()["requests"] == 0)
    assert chat(running, "still here").choices[0].message.content == "still here "


def test_it_binds_loopback_and_loads_no_model_library(server):
    chat(server, "hello")
    process = psutil.Process(server.process.pid)
    listening = {c.laddr.ip for c in process.net_connections() if c.status == "LISTEN"}
    assert listening == {"127.0.0.1"}
    assert not [each.path for each in process.memory_maps() if "libtorch" in each.path]


def test_the_pipeline_is_the_one_model(server):
    assert [model.id for model in server.openai.models.list()] == ["pipeline"]
    assert server.openai.models.retrieve("pipeline").owned_by == "omnistage"
    with pytest.raises(openai.NotFoundError, match="this server has 'pipeline'") as caught:
        server.openai.chat.completions.create(model="gpt-5", messages=user("hello"))
    assert (caught.value.code, caught.value.param) == ("model_not_found", "model")


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("text", "status", "code"),
    [("refuse", 400, "invalid_request"), ("raise", 500, "stage_error"), ("die", 503, "stage_died")],
)
def test_a_failure_before_the_first_token_has_its_own_status(server, text, status, code, stream):
    with pytest.raises(openai.APIStatusError) as caught:
        chat(server, text, stream=stream)
    assert (caught.value.status_code, caught.value.code) == (status, code)
    assert "secret" not in caught.value.response.text and "Traceback" not in str(caught.value)


def test_a_client_that_retries_does_not_run_a_failed_request_again(server, folder):
    with pytest.raises(openai.InternalServerError):
        server.openai.with_options(max_retries=2).chat.completions.create(
            model="pipeline", messages=user("raise")
        )
    assert lines(folder / "log") == ["raise"]
    server.said("Traceback")


def test_a_failure_within_a_stream_raises_in_the_client(server):
    stream = chat(server, "one raise", stream=True)
    assert next(stream).choices[0].delta.content == "one "
    with pytest.raises(openai.APIError, match="on purpose"):
        next(stream)


def test_a_timeout_is_408(server):
    body = {"messages": user("forever"), "timeout": 0.05}
    assert "0.05 s" in refusal(server.http.post(CHAT, json=body), 408)


@pytest.mark.parametrize(
    ("body", "told"),
    [
        (b"{", "not a JSON object"),
        (b"[]", "not a JSON object"),
        (b'{"messages": "\xff"}', "not a JSON object"),
        (b'{"x": ' + b"[" * 100 + b"]" * 100 + b"}", "deeper than 64"),
        (b'{"x": ' + b"[" * 100_000, "not a JSON object"),
        (b"{}", "missing `messages`"),
        ({"messages": []}, "messages"),
        ({"messages": [{"role": "tool", "content": "x"}]}, "unknown role 'tool'"),
        ({"temperature": "hot"}, "temperature: expected"),
        ({"temprature": 1}, "did you mean 'temperature'"),
        ({"top_p": 0.5}, "top_p: stage 'f'"),
        ({"tools": [{"type": "function"}]}, "tools"),
        ({"logprobs": True}, "supported: False"),
        ({"n": 17}, "over max_n"),
        ({"seed": -1}, "seed"),
        ({"seed": 1, "extra_body": {"seed": 2}}, "another value in `extra_body`"),
        ({"modalities": ["audio"]}, "supported: text"),
        ({"messages": user([{"type": "file"}])}, "supported: text, image_url, input_audio"),
        ({"params": {"g": {}}}, "unknown stage 'g'"),
    ],
)
def test_a_bad_body_is_a_400_that_names_the_cause(server, folder, body, told):
    if isinstance(body, bytes):
        response = server.http.post(CHAT, content=body)
    else:
        response = server.http.post(CHAT, json={"messages": user("hello")} | body)
    assert told in refusal(response)
    assert not lines(folder / "log")


def test_a_body_as_people_send_it_is_read(server):
    text = '\ufeff{"messages": [{"role": "user", "content": "caf\u00e9"}],\r\n"stop": null, "n": 1}'
    as_curl = {"content-type": "application/x-www-form-urlencoded"}
    answer = server.http.post(CHAT, content=text.encode(), headers=as_curl).json()
    assert answer["choices"][0]["message"]["content"] == "caf\u00e9 "


def test_other_routes_and_methods_are_refused_in_the_same_shape(server):
    assert "no route" in refusal(server.http.get("/v1/embeddings"), 404)
    assert "no route" in refusal(server.http.get(CHAT), 405)
    assert "--admin-key" in refusal(server.http.post("/admin/stages/f/sleep"), 404)
    told = refusal(server.http.post("/v1/images/generations", json={"prompt": "x"}))
    assert "supported: chat" in told


def test_overload_is_429_with_retry_after_and_loses_nothing(server, folder):
    streams = [chat(server, "held wait", stream=True)]
    body = {"messages": user("queued")}
    with unanswered(server, CHAT, body) as second, unanswered(server, CHAT, body):
        eventually(lambda: server.load()["requests"] == 3)
        with pytest.raises(openai.RateLimitError) as caught:
            chat(server, "one too many")
        assert int(caught.value.response.headers["retry-after"]) >= 1
        assert server.http.get("/health").status_code == 200
        waiting = metric(server, "stage_queue_depth") + metric(server, "requests_waiting")
        assert (waiting, metric(server, "stage_running", stage="f")) == (2, 1)
        (folder / "gate").touch()
        assert "".join(c.choices[0].delta.content for c in streams[0]) == "held wait "
        assert second.recv(1024).startswith(b"HTTP/1.1 200")


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("path", [CHAT, "/v1/generate"])
def test_a_client_that_leaves_stops_its_work_and_its_queued_work(server, folder, path, stream):
    def body(text):
        return {"stream": stream} | ({"messages": user(text)} if path == CHAT else {"inputs": text})

    with unanswered(server, path, body("forever")):
        eventually(lambda: lines(folder / "log"))
        with unanswered(server, path, body("queued")):
            eventually(lambda: server.load()["requests"] == 2)
        eventually(lambda: server.load()["requests"] == 1)
    eventually(lambda: server.load()["requests"] == 0)
    chat(server, "next")  # it has one place, so the first has let go of it
    assert lines(folder / "log") == ["forever", "next"]


def test_choices_that_do_not_all_fit_are_all_withdrawn(server):
    with pytest.raises(openai.RateLimitError):
        chat(server, "forever", n=4)
    assert server.load()["requests"] == 0


def test_metrics_count_steps_first_tokens_and_restarts(server):
    names = (
        "stage_batch_size_count", "stage_step_seconds_count", "stage_restarts_total",
        "stage_time_to_first_token_seconds_count",
    )  # fmt: skip
    before = [metric(server, name, stage="f") for name in names]
    list(chat(server, "one two three", stream=True))
    with pytest.raises(openai.APIStatusError):
        chat(server, "die")
    after = [metric(server, name, stage="f") for name in names]
    assert [b - a for a, b in zip(before, after, strict=True)] == [4, 4, 1, 1]
    assert metric(server, "requests_total", route=CHAT, outcome="StageDied") >= 1
    assert metric(server, "http_responses_total", route=CHAT, status="503") >= 1


@pytest.mark.anyio
async def test_256_streams_are_open_at_once_and_all_finish(tmp_path):
    stage = step("slow_talk", defaults={"gate": tmp_path / "gate"}, max_batch_size=256)
    with serving({"stages": {"f": stage}, "serve": {"routes": {"chat": {"stage": "f"}}}}) as server:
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


def test_it_is_alive_while_it_loads_and_ready_after(tmp_path):
    config = {"stages": {"f": step("Loads", init_kwargs={"gate": tmp_path / "gate"})}}
    with serving(config, ready=False) as server:
        assert server.http.get("/live").status_code == 200
        assert server.http.get("/health").status_code == 503
        early = server.http.post("/v1/generate", json={"inputs": "x"})
        assert "loading" in refusal(early, 503) and early.headers["retry-after"]
        (tmp_path / "gate").touch()
        eventually(lambda: server.http.get("/health").status_code == 200)
        assert server.http.get("/health").json() == {"status": "ready", "stages": {"f": ["ready"]}}


def test_it_is_neither_ready_nor_alive_once_a_stage_is_given_up(tmp_path):
    with serving(talker(tmp_path, max_restarts=0)) as server:
        for child in psutil.Process(server.process.pid).children():
            child.kill()
        eventually(lambda: server.http.get("/live").status_code == 503)
        assert server.http.get("/health").json()["status"] == "down"
        assert "is down" in refusal(server.http.post(CHAT, json={"messages": user("x")}), 503)


def test_a_signal_drains_then_ends_streams_with_an_error(tmp_path):
    with serving(talker(tmp_path, {"drain_timeout": 3}, replicas=2, max_batch_size=1)) as server:
        children = [child.pid for child in psutil.Process(server.process.pid).children()]
        short, endless = (chat(server, text, stream=True) for text in ("a wait", "forever"))
        server.process.send_signal(signal.SIGTERM)
        eventually(lambda: server.http.get("/health").status_code == 503)
        assert "closing" in refusal(server.http.post("/v1/generate", json={"inputs": "x"}), 503)
        (tmp_path / "gate").touch()
        assert [chunk.choices[0].finish_reason for chunk in short][-1] == "stop"
        with pytest.raises(openai.APIError, match="closed"):
            list(endless)
        assert server.process.wait(30) == 143
        assert len(children) == 2 and all(map(gone, children))
        assert "Traceback" not in server.log.read_text()


def test_a_signal_while_loading_ends_it(tmp_path):
    config = {"stages": {"f": step("Loads", init_kwargs={"gate": tmp_path / "gate"})}}
    with serving(config, ready=False) as server:
        server.process.send_signal(signal.SIGINT)
        assert server.process.wait(30) == 130
        assert "Traceback" not in server.log.read_text()


def test_what_it_cannot_start_with_ends_it_at_once(server, tmp_path):
    def fails(*flags, **env):
        command = [sys.executable, "-m", "omnistage", "serve", "quickstart", *flags]
        ended = subprocess.run(command, capture_output=True, text=True, env=os.environ | env)
        assert ended.returncode == 2
        return ended.stderr

    assert "in use" in fails("--port", str(httpx2.URL(server.url).port))
    assert "OMNISTAGE_API_KEY" in fails(OMNISTAGE_API_KEY="")
    assert "must differ" in fails("--api-key", "k", OMNISTAGE_ADMIN_KEY="k")
    config = talker(tmp_path) | {"serve": {"routes": {"images": {}}}}
    with serving(config, ready=False) as unmapped:
        assert unmapped.process.wait(30) == 2
        assert "serve.routes.images.stage" in unmapped.log.read_text()


@pytest.mark.parametrize(("off", "statuses"), [("chat", (400, 200)), ("speech", (400, 400))])
def test_a_route_that_is_turned_off_is_refused_though_a_stage_could_answer(off, statuses):
    calls = {
        "chat": (CHAT, {"messages": user("Hi"), "modalities": ["audio"]}),
        "speech": ("/v1/audio/speech", {"input": "Hi"}),
    }
    with serving({"stages": {"f": step("tone")}, "serve": {"routes": {off: False}}}) as server:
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


def test_spans_of_the_request_and_each_stage_join_the_callers_trace():
    spans = []

    class Collector(http.server.BaseHTTPRequestHandler):
        def do_POST(self):
            data = self.rfile.read(int(self.headers["content-length"]))
            for resource in ExportTraceServiceRequest.FromString(data).resource_spans:
                spans.extend(span for scope in resource.scope_spans for span in scope.spans)
            self.send_response(200)
            self.end_headers()

    stages = {"a": step("rewrite"), "b": step("talk", inputs={"prompt": "a.value"})}
    with http.server.HTTPServer(("127.0.0.1", 0), Collector) as collector:
        threading.Thread(target=collector.serve_forever, daemon=True).start()
        env = {"OTEL_EXPORTER_OTLP_ENDPOINT": f"http://127.0.0.1:{collector.server_port}"}
        with serving({"stages": stages}, "--otel", env=env) as server:
            for trace, idea in (("1", "sea"), ("2", "raise")):
                parent = {"traceparent": f"00-{trace * 32}-{'3' * 16}-01"}
                body = {"inputs": {"idea": idea}, "stream": True}
                with server.http.stream(
                    "POST", "/v1/generate", json=body, headers=parent
                ) as answer:
                    list(events(answer))
        collector.shutdown()
    good, bad = ({s.name: s for s in spans if s.trace_id.hex() == n * 32} for n in "12")
    request = good["POST /v1/generate"]
    assert request.parent_span_id.hex() == "3" * 16
    assert good["a"].parent_span_id == good["b"].parent_span_id == request.span_id
    times = [getattr(good[s], f"{edge}_time_unix_nano") for s in "ab" for edge in ("start", "end")]
    times = [request.start_time_unix_nano, *times, request.end_time_unix_nano]
    assert times == sorted(times)
    assert [each.name for each in good["b"].events] == ["first token"]
    failed = {name for name, span in (*good.items(), *bad.items()) if span.status.code == 2}
    assert failed == {"POST /v1/generate", "b"} and not request.status.code


@pytest.mark.parametrize(
    ("inputs", "seeds"), [({}, ["7", "8"]), ({"seed": "one.value"}, ["1", "1"])]
)
def test_a_function_gets_each_choices_seed_unless_an_edge_gives_it_one(inputs, seeds):
    stages = {
        "one": step("one"),
        "dice": step("dice", inputs={"prompt": "request.prompt", **inputs}),
    }
    with serving({"stages": stages, "serve": {"routes": {"chat": {"stage": "dice"}}}}) as server:
        answer = server.openai.chat.completions.create(model="", messages=user("Hi"), seed=7, n=2)
    assert [choice.message.content for choice in answer.choices] == seeds
