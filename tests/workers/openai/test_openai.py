"""The openai stage against a scripted server. test_openai_llama.py has it against a real one."""

import base64
import copy
import io
import json
import logging
import os
import signal
import socket
import subprocess
import sys
import threading
import time
from contextlib import suppress
from email.utils import formatdate
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import psutil
import pytest
from PIL import Image

from omnistage import (
    Aborted,
    ConfigError,
    DeadlineExceeded,
    InvalidRequest,
    Orchestrator,
    Request,
    StageDied,
    StageError,
    SyncOrchestrator,
    TextDelta,
    Usage,
)
from omnistage.workers.openai import server as client
from tests.support import edge_step, eventually, lines, pids, together

KEY = "sk-not-for-logs"
USAGE = {"prompt_tokens": 5, "completion_tokens": 2, "total_tokens": 7}


class Call(BaseHTTPRequestHandler):
    """Each call is answered by the next of the server's `script`; the last one stays."""

    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def handle(self):
        with suppress(ConnectionError):
            super().handle()

    def do_GET(self):
        self.server.listing(self)

    def do_POST(self):
        if len(body := self.rfile.read(size := int(self.headers["Content-Length"]))) < size:
            return  # the caller has left
        self.body = json.loads(body)
        self.arrived, self.left = time.monotonic(), threading.Event()
        self.server.calls.append(copy.copy(self))  # one handler serves a whole connection
        script = self.server.script
        try:
            (script.pop(0) if len(script) > 1 else script[0])(self)
        except ConnectionError:
            self.close_connection = True
            self.left.set()

    def log_message(self, *_):
        pass

    def begin(self, status=200, kind="text/event-stream; charset=utf-8", **headers):
        self.send_response(status)
        for name, value in {"Content-Type": kind, "Transfer-Encoding": "chunked"}.items():
            self.send_header(name, value)
        for name, value in headers.items():
            self.send_header(name.replace("_", "-"), value)
        self.end_headers()

    def write(self, data):
        """Nothing ends the reply."""
        data = data.encode() if isinstance(data, str) else data
        self.wfile.write(b"%x\r\n%s\r\n" % (len(data), data))


class Mock(ThreadingHTTPServer):
    request_queue_size = 256

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Call)
        self.url = f"http://127.0.0.1:{self.server_port}/v1"
        self.listing = lists("only")
        self.plays(says("Hello"))
        threading.Thread(target=self.serve_forever, args=[0.01], daemon=True).start()

    def plays(self, *script):
        self.script, self.calls = list(script), []

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()


def data(event):
    return f"data: {json.dumps(event)}\n\n"


def delta(content=None, finish=None, **more):
    return data({"choices": [{"delta": {"content": content, **more}, "finish_reason": finish}]})


def ends(call):
    call.write("")


def drops(call):
    call.close_connection = True


def hangs(call):
    call.rfile.read(1)
    raise ConnectionError


def streams(*parts, then=ends):
    def play(call):
        call.begin()
        for part in parts:
            part(call) if callable(part) else call.write(part)
        then(call)

    return play


def says(*chunks, finish="stop"):
    usage = data({"choices": [], "usage": USAGE | {"prompt_tokens_details": {"cached_tokens": 3}}})
    return streams(*map(delta, chunks), delta(finish=finish), usage, "data: [DONE]\n\n")


def repeats(part, pause=0):
    def play(call):
        while True:
            call.write(part)
            time.sleep(pause)

    return play


def answers(status, body, kind="application/json", **headers):
    def play(call):
        call.begin(status, kind, **headers)
        call.write(body if isinstance(body, str) else json.dumps(body))
        call.write("")

    return play


def refuses(status, message="no", **headers):
    return answers(status, {"error": {"message": message}}, **headers)


def lists(*names):
    return answers(200, {"data": [{"id": name} for name in names]})


def config(url, **options):
    own = {"type": "openai", "base_url": url, "inline": True, "http_backoff": 0.001}
    return {"stages": {"f": own | options}}


def streamed(omni, request="Hi", **keywords):
    """The deltas, and the output or the error."""
    deltas = []
    try:
        with omni.stream(request, **keywords) as events:
            for event in events:
                deltas += [event.text] if isinstance(event, TextDelta) else []
        return deltas, event["f"]
    except (StageError, StageDied) as error:
        return deltas, error


@pytest.fixture(scope="module")
def mock():
    with Mock() as server:
        yield server


@pytest.fixture(scope="module")
def omni(mock):
    own = {"api_key_env": "KEY", "env": {"KEY": KEY + "\n"}, "headers": {"X-Team": "blue"}}
    more = {"inline": False, "http_retries": 2, "max_batch_size": 4}
    with SyncOrchestrator(config(mock.url, **own, **more)) as omni:
        yield omni


@pytest.fixture(scope="module")
def impatient(mock):
    with SyncOrchestrator(config(mock.url, read_timeout=0.25, http_retries=0)) as omni:
        yield omni


# What is sent, and what comes back.


def test_a_cache_salt_goes_to_the_server_unless_extra_body_leaves_it_out(omni, mock):
    mock.plays(says("Hello"))
    for salt in ("one", "one", "two", None):
        omni.generate("Hi", cache_salt=salt)
    omni.generate("Hi", cache_salt="one", params={"f": {"extra_body": {"cache_salt": None}}})
    one, again, two, *unsalted = (call.body.get("cache_salt") for call in mock.calls)
    assert one == again != two and two and unsalted == [None, None]


def test_a_request_is_one_chat_call_with_its_parameters_seed_key_and_headers(omni, mock):
    mock.plays(says("Hel", "lo"))
    params = {"temperature": 0, "top_p": 0.5, "stop": ["x"], "presence_penalty": 1}
    own = {"logit_bias": {7: -100}, "extra_body": {"top_k": 3}}
    deltas, output = streamed(omni, seed=9, params={"f": params | own})
    (call,) = mock.calls
    assert call.path == "/v1/chat/completions"
    assert (call.headers["Authorization"], call.headers["X-Team"]) == (
        f"Bearer {KEY}",
        "blue",
    )
    assert call.body == params | {
        "model": "only",
        "messages": [{"role": "user", "content": "Hi"}],
        "logit_bias": {"7": -100},
        "top_k": 3,
        "seed": 9,
        "stream": True,
        "stream_options": {"include_usage": True},
    }
    assert (deltas, output.text, output.finish_reason) == (["Hel", "lo"], "Hello", "stop")
    assert (output.usage, output.seed, output.json) == (Usage(5, 2, 7, 3), 9, None)


def test_a_null_in_extra_body_leaves_a_field_out(omni, mock):
    mock.plays(streams(delta("long " * 20_000, "stop")))
    extra = {"max_tokens": None, "stream_options": None, "max_completion_tokens": 20_000}
    result = omni.generate(
        {"prompt": "Hi", "seed": None}, seed=4, params={"f": {"extra_body": extra}}
    )
    assert mock.calls[0].body.keys() & extra.keys() == {"max_completion_tokens"}
    assert (len(result["f"].text), result["f"].usage, result["f"].seed) == (100_000, None, 4)
    assert "max_tokens" not in result.params["f"]


def test_system_and_template_make_the_messages_or_a_raw_prompt(mock):
    options = config(mock.url + "/", system="Be brief.", template="In {language}: {prompt}")
    with SyncOrchestrator(options) as omni:
        mock.plays(says("a"))
        earlier = [{"role": "system", "content": "Mine."}, {"role": "user", "content": "one"}]
        omni.generate({"prompt": "one", "language": "Dutch"})
        omni.generate({"messages": earlier, "language": "Dutch"})
        user = {"role": "user", "content": "In Dutch: one"}
        assert [call.body["messages"] for call in mock.calls] == [
            [{"role": "system", "content": "Be brief."}, user],
            [earlier[0], user],
        ]
        omni.generate({"prompt": "one", "language": "Dutch", "image": Image.new("L", (1, 1))})
        picture, words = mock.calls[2].body["messages"][1]["content"]
        assert (picture["type"], words["text"]) == ("image_url", "In Dutch: one")
        mock.plays(streams(data({"choices": [{"text": " een", "finish_reason": "length"}]})))
        output = omni.generate({"prompt": "one", "language": "Dutch", "raw": True})["f"]
        (call,) = mock.calls
        assert (call.path, call.body["prompt"]) == ("/v1/completions", "Be brief.\n\nIn Dutch: one")
        assert (output.text, output.finish_reason) == (" een", "length")


def test_pictures_arrive_as_data_urls_with_their_pixels(omni, mock):
    def dereference(part):
        kind, encoded = part["image_url"]["url"].split(",")
        assert kind == "data:image/png;base64"
        return Image.open(io.BytesIO(base64.b64decode(encoded)))

    large = Image.effect_noise((600, 600), 50).convert("RGB")
    small = Image.new("CMYK", (4, 1), (9, 0, 0, 0))
    mock.plays(says("a"))
    omni.generate({"prompt": "What?", "images": [large, small]})
    *pictures, words = mock.calls[0].body["messages"][0]["content"]
    assert words == {"type": "text", "text": "What?"}
    expected = [large.tobytes(), small.convert("RGB").tobytes()]
    assert [dereference(part).tobytes() for part in pictures] == expected

    parts = [pictures[1], words, {"type": "image"}]
    omni.generate({"messages": [{"role": "user", "content": parts}], "image": large})
    assert mock.calls[1].body["messages"][0]["content"] == [pictures[1], words, pictures[0]]


def test_json_schema_is_sent_and_its_value_comes_back_whole_or_not_at_all(omni, mock):
    params = {"f": {"json_schema": {"type": "array"}}}
    mock.plays(says("[1,", " 2]"), says("[1", finish="length"), says("Sure!"))
    assert omni.generate("Hi", params=params)["f"].json == [1, 2]
    assert mock.calls[0].body["response_format"]["json_schema"]["schema"] == {"type": "array"}
    for problem in ("raise max_tokens", "did not keep to json_schema"):
        with pytest.raises(StageError, match=problem):
            omni.generate("Hi", params=params)


def test_events_may_be_cut_anywhere_and_mixed_with_pings(omni, mock):
    first = 'data:{"choices": [{"delta": {"content": "né\u2028🙂"}}]}\r\n\r\n'
    whole = f": ping\n\nevent: ping\ndata: 1\n\n{first}{delta('!', 'eos_token')}".encode()
    mock.plays(streams(*(whole[at : at + 1] for at in range(len(whole)))))
    output = omni.generate("Hi")["f"]
    assert (output.text, output.finish_reason) == ("né\u2028🙂!", "stop")


def test_text_that_the_server_cut_short_is_a_warning(omni, mock):
    mock.plays(says("a", "b", finish="length"))
    assert omni.generate("Hi", params={"f": {"max_tokens": 2}}).warnings == []
    assert "cut the text after 2 tokens" in omni.generate("Hi").warnings[0]


@pytest.mark.parametrize(
    "thought",
    [
        [delta(reasoning_content="Hm"), delta(reasoning_content=".")],
        [delta(reasoning="Hm.")],
        [delta(reasoning="Hm.", reasoning_content="Hm.")],
        [delta("<th"), delta("ink>\nHm.</"), delta("think>")],
    ],
)
def test_reasoning_stays_out_of_the_text(omni, mock, thought):
    mock.plays(streams(*thought, delta("\n\n"), delta("Yes", "stop")))
    deltas, output = streamed(omni)
    assert (deltas, output.text, output.reasoning) == (["Yes"], "Yes", "Hm.")
    mock.plays(streams(*thought[:2], delta(finish="length")))
    deltas, error = streamed(omni)
    assert deltas == [] and "still reasoning" in str(error)


def test_a_raw_prompt_can_open_the_reasoning(omni, mock):
    mock.plays(streams(data({"choices": [{"text": "Hm</think> Yes", "finish_reason": "stop"}]})))
    output = omni.generate({"prompt": "Well? <think>\n", "raw": True})["f"]
    assert (output.text, output.reasoning) == ("Yes", "Hm")


def test_calls_overlap_up_to_max_batch_size_and_keep_their_own_text(omni, mock):
    four, running, most = threading.Barrier(4), [], []

    def echoes(call):
        running.append(call)
        most.append(len(running))
        four.wait(30)
        running.remove(call)
        says(*call.body["messages"][0]["content"])(call)

    mock.plays(echoes)
    prompts = [f"number {n}" for n in range(12)]
    assert [result["f"].text for result in together(omni, prompts)] == prompts
    assert max(most) == 4


def test_one_connection_serves_call_after_call(omni, mock):
    mock.plays(says("a"))
    for _ in range(10):
        omni.generate("Hi")
    assert len({call.client_address for call in mock.calls}) <= 5


def test_its_process_loads_no_torch(omni, mock):
    mock.plays(says("a"))
    omni.generate({"prompt": "Hi", "image": Image.new("RGB", (8, 8))})
    mapped = [part.path for part in psutil.Process(pids(omni)[0]).memory_maps()]
    assert any("msgspec" in path for path in mapped)
    assert not any("torch" in path for path in mapped)


# Failures.


@pytest.mark.parametrize(
    "outage",
    [
        *map(refuses, (408, 429, 500, 503)),
        answers(502, "<h1>Bad Gateway</h1>", "text/html"),
        drops,
        streams(delta("Wrong"), then=drops),
        streams(delta("Wrong")),
        streams(delta("Wrong"), data({"error": {"message": "lost the GPU"}})),
    ],
)
def test_an_outage_is_tried_again_with_the_same_call(omni, mock, outage):
    mock.plays(outage, outage, says("Right"))
    assert omni.generate("Hi")["f"].text == "Right"
    assert [call.body for call in mock.calls] == [mock.calls[0].body] * 3


@pytest.mark.parametrize(
    ("outage", "problem"),
    [
        (refuses(503, "too busy"), "status 503: too busy"),
        (drops, "connection lost"),
        (streams(delta("a")), "without a finish reason"),
        (streams(delta("a"), "data: [DONE]\n\n", then=hangs), "without a finish reason"),
        (streams(delta("a"), data({"error": "lost the GPU"})), "an error: lost the GPU"),
        (streams(delta("a"), "event: error\ndata: on fire\n\n"), "an error: on fire"),
    ],
)
def test_retries_are_bounded_and_the_error_names_server_and_cause(omni, mock, outage, problem):
    mock.plays(outage)
    with pytest.raises(StageError, match=f"{mock.url}: .*{problem}.*try 3 of 3"):
        omni.generate("Hi")
    assert len(mock.calls) == 3


@pytest.mark.parametrize(
    ("reply", "error", "problem"),
    [
        (refuses(400, "too long"), InvalidRequest, "status 400: too long$"),
        (answers(400, {"object": "error", "message": "too long"}), InvalidRequest, ": too long$"),
        (answers(422, {"detail": [{"msg": "no such role"}]}), InvalidRequest, "no such role"),
        (streams(data({"error": {"message": "long", "code": 400}})), InvalidRequest, "400: long"),
        (refuses(401, "who?"), StageError, r"who\? \(the key is from \$KEY\)"),
        (refuses(404, "no such model"), StageError, "no such model"),
        (answers(307, "-", Location="/v2"), StageError, "status 307: /v2"),
        (refuses(429, Retry_After="3600"), StageError, "asks to wait 3600 s"),
        (refuses(429, Retry_After=formatdate(2**32, usegmt=True)), StageError, "asks to wait"),
        (answers(200, "<p>Log in</p>", "text/html"), StageError, "got text/html: <p>Log in"),
        (answers(200, {"choices": []}), StageError, "expected a stream.*application/json"),
        (streams("data: {oh\n\n"), StageError, "not a completion .*{oh"),
        (streams(delta(5)), StageError, "not a completion "),
        (says("a", finish="content_filter"), StageError, "finish reason is 'content_filter'"),
    ],
)
def test_what_another_try_cannot_mend_fails_at_once(omni, mock, reply, error, problem):
    mock.plays(reply)
    with pytest.raises(error, match=problem) as caught:
        omni.generate("Hi")
    assert type(caught.value) is error and len(mock.calls) == 1


@pytest.mark.parametrize(
    ("status", "kind", "part", "problem"),
    [
        (200, "text/event-stream", delta("on and " * 20), "ignores max_tokens"),
        (200, "text/event-stream", delta(reasoning="on and " * 20), "ignores max_tokens"),
        (200, "text/event-stream", "x" * 2**16, "exceeded the .* limit"),
        (200, "text/html", "x" * 2**16, "expected a stream"),
        (403, "text/html", "x" * 2**16, "status 403"),
    ],
    ids=["text", "reasoning", "line", "page", "error"],
)
def test_an_endless_reply_is_cut_off(omni, mock, status, kind, part, problem):
    mock.plays(lambda call: (call.begin(status, kind), repeats(part)(call)))
    with pytest.raises(StageError, match=problem) as caught:
        omni.generate("Hi", params={"f": {"max_tokens": 256}})
    assert len(str(caught.value)) < 1000 and mock.calls[0].left.wait(30)


@pytest.mark.parametrize(
    "silence",
    [
        hangs,
        streams(delta("a"), then=hangs),
        streams(then=repeats(": ping\n\n", 0.01)),
        streams(then=repeats(delta(""))),
    ],
)
def test_a_server_with_nothing_new_meets_the_read_timeout(impatient, mock, silence):
    mock.plays(silence)
    with pytest.raises(StageError, match=r"read_timeout of 0\.25 s"):
        impatient.generate("Hi")
    eventually(lambda: mock.calls and mock.calls[0].left.is_set())


def test_the_read_timeout_is_for_a_pause_and_not_for_the_whole_reply(mock):
    slow = [delta(reasoning="."), lambda _: time.sleep(0.02)] * 60
    mock.plays(streams(*slow, delta("Yes", "stop")))
    with SyncOrchestrator(config(mock.url, read_timeout=1, http_retries=0)) as omni:
        assert omni.generate("Hi")["f"].text == "Yes"


def test_a_later_stage_reads_the_stream_and_may_take_longer_than_the_read_timeout(mock, tmp_path):
    log, gate, words = tmp_path / "log", tmp_path / "gate", [f"w{n}" for n in range(3000)]
    reader = edge_step("watch", inputs={"pieces": {"from": "f.text", "stream": "token"}})
    stages = config(mock.url, read_timeout=1, http_retries=0)["stages"] | {"reader": reader}
    params = {"reader": {"log": str(log), "wait": str(gate)}}
    mock.plays(says(*words))
    with SyncOrchestrator({"stages": stages}) as omni, omni.stream("Hi", params=params) as events:
        eventually(lambda: lines(log))
        time.sleep(1.2)
        assert omni.health()["f"][0].in_flight == 1
        gate.touch()
        list(events)
    assert lines(log) == [*words, "closed"]


@pytest.mark.parametrize("then", [drops, hangs])
def test_a_finished_answer_stands_whatever_follows(mock, then, monkeypatch):
    monkeypatch.setattr(client, "CLOSING_S", 0.05)
    mock.plays(streams(delta("a", "stop"), then=then))
    with SyncOrchestrator(config(mock.url)) as omni:
        assert omni.generate("Hi")["f"].text == "a" and len(mock.calls) == 1


def test_a_retry_waits_for_retry_after_or_else_twice_as_long_each_time(mock):
    mock.plays(refuses(500), refuses(500), refuses(429, Retry_After="0.3"), says("a"))
    with SyncOrchestrator(config(mock.url, http_backoff=0.04)) as omni:
        omni.generate("Hi")
    a, b, c, d = (call.arrived for call in mock.calls)
    assert b - a >= 0.03 and c - b >= 0.06 and d - c >= 0.3


def test_a_retry_streams_only_what_is_new(omni, mock):
    breaks = [streams(*map(delta, chunks), then=drops) for chunks in (["One", " tw"], ["On"])]
    mock.plays(*breaks, says("O", "ne two", " three"))
    deltas, output = streamed(omni)
    assert (deltas, output.text) == (["One", " tw", "o", " three"], "One two three")


@pytest.mark.parametrize("second", ["One ten more", "One"])
def test_a_retry_that_contradicts_the_stream_fails(omni, mock, second):
    mock.plays(streams(delta("One two"), then=drops), says(second))
    deltas, error = streamed(omni)
    assert deltas == ["One two"] and "contradicted" in str(error)


@pytest.mark.parametrize("second", ["One", "Ten"])
def test_a_stream_outlives_the_stages_process_if_the_server_says_the_same(mock, second):
    mock.plays(streams(delta("One"), then=hangs), says(second, " two"))
    with SyncOrchestrator(config(mock.url, inline=False)) as omni, omni.stream("Hi") as events:
        assert next(events).text == "One"
        os.kill(pids(omni)[0], signal.SIGKILL)
        if second == "One":
            rest = list(events)
            assert (rest[0].text, rest[-1]["f"].text) == (" two", "One two")
        else:
            with pytest.raises(StageDied, match="contradicted"):
                next(events)


@pytest.mark.parametrize("reply", [hangs, streams(delta("a"), then=hangs)])
def test_abort_and_timeout_close_the_connection(omni, mock, reply):
    mock.plays(reply)
    with pytest.raises(Aborted), omni.stream("Hi", request_id="r") as events:
        eventually(lambda: mock.calls)
        omni.abort("r")
        list(events)
    with pytest.raises(DeadlineExceeded):
        omni.generate("Hi", timeout=0.2)
    eventually(lambda: all(call.left.is_set() for call in mock.calls))


def test_many_requests_that_end_at_any_moment_leave_no_connection_busy(omni, mock):
    mock.plays(streams(delta("a"), then=hangs))
    while len(mock.calls) < 10:  # on a busy machine, all of a round may end before they connect
        outcomes = together(omni, [Request("Hi", timeout=n / 1000) for n in range(1, 200)])
        assert {type(outcome) for outcome in outcomes} == {DeadlineExceeded}
    eventually(lambda: all(call.left.is_set() for call in mock.calls))
    mock.plays(says("fine"))
    assert omni.generate("Hi")["f"].text == "fine"


@pytest.mark.real_processes
def test_the_key_is_in_no_error_log_manifest_or_check(mock, tmp_path):
    (tmp_path / "p.yaml").write_text(json.dumps(config(mock.url, api_key_env="KEY", inline=False)))
    echo = f"{'x' * 490} {KEY} is wrong"
    mock.plays(refuses(503, echo), streams(data({"error": echo})), refuses(401, f"{KEY} is wrong"))
    shown = ""
    for command in (["check", "p.yaml", "--run"], ["run", "p.yaml", "a", "--out", "out", "-v"]):
        ran = subprocess.run(
            [sys.executable, "-m", "omnistage", *command],
            cwd=tmp_path,
            env=os.environ | {"KEY": KEY},
            capture_output=True,
            text=True,
        )
        shown += ran.stdout + ran.stderr
    manifest = (tmp_path / "out/manifest.jsonl").read_text()
    assert "*** is wrong" in manifest and "is valid" in shown and "trying again" in shown
    assert KEY[:6] not in shown + manifest


# The start.


def test_a_server_that_is_still_loading_is_waited_for():
    with Mock() as mock:
        script = [drops, refuses(503, "Loading model"), lists("late")]
        mock.listing = lambda call: script.pop(0)(call)
        with SyncOrchestrator(config(mock.url)) as omni:
            omni.generate("Hi")
        assert mock.calls[0].body["model"] == "late"


@pytest.mark.parametrize(("listens", "problem"), [(0, "cannot connect"), (1, "connect_timeout")])
def test_a_server_that_stays_down_fails_the_start(listens, problem):
    with socket.socket() as taken:
        taken.bind(("127.0.0.1", 0))
        if listens:
            taken.listen()
        url = f"http://127.0.0.1:{taken.getsockname()[1]}/v1"
        options = config(url, model="m", start_wait=0.1, connect_timeout=0.2)
        with pytest.raises(StageError, match=f"{url} was not up within the start_wait.*{problem}"):
            SyncOrchestrator(options).start()


@pytest.mark.parametrize(
    ("listing", "options", "problem"),
    [
        (lists("a", "b"), {}, "model: name one of those at .*, which has a, b"),
        (refuses(404), {}, "base_url: .*status 404"),
        (answers(200, "<p>Hello", "text/html"), {}, "expected a list of models, got: <p>Hello"),
        (refuses(401), {"model": "a"}, "name its key's variable in api_key_env"),
        (lists("a"), {"api_key_env": "UNSET"}, "api_key_env: .* is not set"),
        (lists("a"), {"api_key_env": "TORN"}, r"\$TORN has characters that no key has$"),
    ],
)
def test_a_start_that_cannot_work_says_why(listing, options, problem, monkeypatch):
    monkeypatch.setenv("TORN", "two\nlines")
    with Mock() as mock, pytest.raises(ConfigError, match=problem):
        mock.listing = listing
        SyncOrchestrator(config(mock.url, **options)).start()


@pytest.mark.parametrize("listing", [lists("a", "b"), refuses(404)])
def test_a_named_model_need_not_be_listed(listing, caplog):
    with Mock() as mock:
        mock.listing = listing
        with SyncOrchestrator(config(mock.url, model="mine")) as omni:
            omni.generate("Hi")
    assert mock.calls[0].body["model"] == "mine"
    assert any(r.levelno == logging.WARNING and "not list" in r.message for r in caplog.records)


@pytest.mark.parametrize(
    ("options", "problem"),
    [
        ({"base_url": None}, "missing `base_url`"),
        ({"base_url": "127.0.0.1:8000"}, "base_url: expected http"),
        ({"base_url": "http://127.0.0.1:port"}, "base_url: expected http"),
        ({"base_url": f"http://me:{KEY}@127.0.0.1"}, "no user, password or query"),
        ({"base_url": f"http://127.0.0.1/v1?key={KEY}"}, "no user, password or query"),
        ({"api_key_env": KEY}, "not the key"),
        ({"api_key": KEY}, "did you mean 'api_key_env'"),
        ({"headers": {"X-Key": f"{KEY}\n"}}, "HTTP does not allow"),
        ({"headers": {"authorization": KEY}, "api_key_env": "KEY"}, "cannot go with"),
        ({"template": "{0}"}, "template: a field is an input's name"),
        ({"start_wait": 900}, "needs a longer `init_timeout`"),
        ({"defaults": {"top_k": 5}}, "put it in `extra_body`"),
        ({"device": "cpu"}, "not an option of a"),
    ],
)
def test_a_wrong_config_is_refused_without_repeating_a_key(mock, options, problem):
    with pytest.raises(ConfigError, match=problem) as caught:
        Orchestrator(config(mock.url, **options))
    assert KEY not in str(caught.value)


@pytest.mark.parametrize(
    ("inputs", "problem"),
    [
        ({}, "missing 'prompt' or 'messages'"),
        ({"prompt": None}, "missing 'prompt' or 'messages'"),
        ({"prompt": "a", "choices": ["a"]}, "unknown argument 'choices'"),
        ({"prompt": "a", "temperature": -1}, "temperature: expected"),
        ({"prompt": "a", "image": "cat.png"}, "expected a PIL image"),
        ({"messages": [{"role": "user", "content": 5}]}, "a string or a list of parts"),
        ({"prompt": "a", "raw": True, "json_schema": {}}, "json_schema: cannot go with `raw`"),
        ({"prompt": "a", "extra_body": {"n": 2}}, "extra_body.n: is the stage's to set"),
        ({"prompt": "a", "extra_body": {"seed": 2}}, "the stage's own parameter"),
        ({"prompt": "a", "extra_body": {"x": Image.new("L", (1, 1))}}, "cannot be sent as JSON"),
        ({"messages": [{"role": "user"}]}, "each needs a `role` and a `content`"),
    ],
)
def test_a_wrong_request_never_reaches_the_server(omni, mock, inputs, problem):
    mock.plays(says("a"))
    with pytest.raises(InvalidRequest, match=problem):
        omni.generate(inputs)
    assert mock.calls == []


# Tools, log-probabilities, and fields that a server refuses.

TOOLS = {"f": {"tools": [{"type": "function", "function": {"name": "look"}}]}}


def part(arguments, name=None, **more):
    return delta(tool_calls=[{"function": {"name": name, "arguments": arguments}, **more}])


@pytest.mark.parametrize("indices", [[{"index": 0}, {"index": 0}, {"index": 1}], [{}] * 3])
def test_the_parts_of_calls_are_joined(omni, mock, indices):
    first, second, third = indices
    parts = part('{"at"', "look", id="a", **first), part(": 1}", **second)
    mock.plays(streams(*parts, part("", "look", id="b", **third), delta(finish="stop")))
    output = omni.generate("Hi", params=TOOLS)["f"]
    assert [(c.id, c.name, c.arguments) for c in output.tool_calls] == [
        ("a", "look", {"at": 1}),
        ("b", "look", {}),
    ]
    assert (
        output.finish_reason == "tool_calls" and mock.calls[0].body["tools"] == TOOLS["f"]["tools"]
    )


@pytest.mark.parametrize(
    ("sent", "finish", "params", "told"),
    [
        (part("{}", "other", id="a"), "tool_calls", {}, "'other', which is not among"),
        (part("[1]", "look", id="a"), "tool_calls", {}, "no JSON object"),
        (part('{"at', "look", id="a"), "length", {}, "ran out within a call"),
        (delta("No."), "stop", {"tool_choice": "required"}, "no call where one was due"),
        (delta("No."), "stop", {"token_logprobs": True}, "the server sent none"),
    ],
)
def test_an_answer_that_breaks_its_request_is_an_error(omni, mock, sent, finish, params, told):
    mock.plays(streams(sent, delta(finish=finish)))
    with pytest.raises(StageError, match=told):
        omni.generate("Hi", params={"f": TOOLS["f"] | params})


def test_a_retry_streams_no_reasoning_twice(omni, mock):
    thoughts = [delta(reasoning_content=text) for text in ("One, ", "two.")]
    mock.plays(streams(thoughts[0], then=drops), streams(*thoughts, delta("Hi", finish="stop")))
    with omni.stream("Hi", params={"f": {"stream_reasoning": True}}) as events:
        deltas = [event for event in events if isinstance(event, TextDelta)]
    assert [(d.reasoning, d.text) for d in deltas] == [("One,", ""), (" two.", ""), (None, "Hi")]


def test_a_field_that_the_stage_adds_is_left_out_once_the_server_has_refused_it(mock):
    with SyncOrchestrator(config(mock.url)) as omni:
        mock.plays(refuses(400, "Bad prompt, in {'seed': 1}"))
        with pytest.raises(InvalidRequest, match="Bad prompt"):
            omni.generate("Hi")
        mock.plays(refuses(400, "Unknown parameter: 'seed'."), says("Hello"))
        first, second = omni.generate("Hi"), omni.generate("Hi")
    assert ["seed" in call.body for call in mock.calls] == [True, False, False]
    assert first["f"].text == "Hello" and "refuses a `seed`" in second.warnings[0]


def test_a_session_drops_its_oldest_turns_until_the_server_takes_the_rest(omni, mock):
    too_long = answers(400, {"error": {"message": "no", "code": "context_length_exceeded"}})
    system = {"role": "system", "content": "Be brief."}
    turns = [{"role": role, "content": str(n)} for n in range(6) for role in ("user", "assistant")]
    mock.plays(too_long, too_long, says("Hello"))
    with omni.session([system, *turns]) as chat:
        result = chat.generate("Hi")
        assert [len(call.body["messages"]) for call in mock.calls] == [14, 8, 4]
        assert "oldest 10 messages were dropped" in result.warnings[0]
        assert chat.history[:-1] == mock.calls[-1].body["messages"] and chat.history[0] == system
        mock.plays(too_long)
        with pytest.raises(InvalidRequest):
            chat.generate("Too long by itself")
        assert len(mock.calls[-1].body["messages"]) == 2
