"""`omnistage bench`, on a pipeline that it starts and on a server."""

import json
import os
import signal
import socket
import subprocess
import sys
from pathlib import Path

import numpy as np
import psutil
import pytest
from PIL import Image

from omnistage import Audio
from tests.support import eventually, gone, lines
from tests.support.server import embedded, serving

STEPS = Path(__file__).parents[3] / "support/bench_steps.py"


def stage(name, source=None, inline=True, batch=64, **defaults):
    options = {"type": "function", "call": f"{STEPS}:{name}", "defaults": defaults}
    options |= {"inline": inline, "max_batch_size": batch}
    return options | ({"inputs": source} if source else {})


FILES = {"image": "request.image", "audio": "request.audio"}
TOKENS = {"from": "writer.value", "stream": "token"}
CALLED = ["worker", "counter"]
# Each test picks its stages with --want.
PIPELINE = {
    "stages": {
        "writer": stage("write", {"prompt": "request.prompt"}),
        "slow": stage("work", {"prompt": "writer.value"}, seconds=0.025),
        "quick": stage("work", {"prompt": "slow.value"}),
        "remote": stage("wait", {"prompt": "writer.value"}, batch=2, seconds=0.1),
        "reader": stage("read", {"chunks": TOKENS}, seconds=0.05),
        "barrier": stage("Barrier", {"prompt": "request.prompt"}, batch=300),
        "worker": stage("work", seconds=0.025),
        "counter": stage("write"),
        "loop": stage("twice", {"prompt": "request.prompt"}, batch=4) | {"calls": CALLED},
        "files": stage("expect", FILES, size=[3, 2], rate=8000),
    }
}


@pytest.fixture(scope="module")
def server():
    with serving(PIPELINE, "--api-key", "secret") as running:
        yield running


@pytest.fixture
def config(tmp_path):
    (tmp_path / "p.yaml").write_text(json.dumps(PIPELINE))
    return str(tmp_path / "p.yaml")


@pytest.fixture(params=["config", "server"])
def target(request, monkeypatch):
    monkeypatch.setenv("OMNISTAGE_API_KEY", "secret")
    value = request.getfixturevalue(request.param)
    return value if request.param == "config" else value.url


@pytest.fixture
def bench(tmp_path, cli):
    """Runs the command in this process. Returns what it printed, and the figures that it saved."""

    def run(*arguments, status=0):
        saved = tmp_path / "figures.json"
        saved.unlink(missing_ok=True)
        said = cli("bench", "--json", saved, *arguments, status=status)
        return said, json.loads(saved.read_text()) if saved.exists() else None

    return run


def test_the_slow_stage_is_named_with_figures_for_each_stage(target, bench):
    said, got = bench(target, "hi", "--want", "quick", "--concurrency", 6, "--requests", 18)
    assert "18 finished" in said and "Bottleneck: slow." in said
    assert list(got["stages"]) == ["writer", "slow", "quick"]
    writer, slow, quick = got["stages"].values()
    assert slow["run"]["p50"] >= 0.025 and slow["queue"]["p50"] > 2 * slow["run"]["p50"]
    assert slow["utilisation"] > 2 * quick["utilisation"] and slow["mean_batch"] == 1
    assert got["tokens_per_s"] == pytest.approx(5 * got["requests_per_s"])
    assert writer["first_token"] and slow["first_token"] is None
    assert got["first_token"]["p50"] < got["latency"]["p50"]


def test_an_async_stage_with_too_few_batch_slots_is_named(target, bench):
    # The queue must last for most of the run, even where a busy machine is slow to connect.
    _, got = bench(target, "hi", "--want", "remote", "--concurrency", 20, "--requests", 60)
    assert got["bottleneck"]["stage"] == "remote" and got["stages"]["remote"]["utilisation"] < 0.5


def test_a_slow_callee_is_named_and_not_the_function_that_waits_for_it(target, bench):
    said, got = bench(target, "hi", "--want", "loop", "--concurrency", 8, "--requests", 16)
    assert "Bottleneck: worker." in said and list(got["stages"]) == ["loop", *CALLED]
    assert got["stages"]["worker"]["run"]["p50"] >= 0.05
    assert got["tokens_per_s"] == pytest.approx(10 * got["requests_per_s"])


def test_model_chooses_among_a_servers_pipelines(bench):
    configs = [{"stages": {name: stage("work")}, "serve": {"model": name}} for name in "ab"]
    with embedded(configs) as server:
        assert list(bench(server.url, "hi", "--model", "b", "--requests", 2)[1]["stages"]) == ["b"]
        for flags in ([], ["--model", "c"]):
            assert "--model: " in bench(server.url, "hi", *flags, status=2)[0]


def test_the_slow_reader_of_a_stream_is_named(target, bench):
    _, got = bench(target, "hi", "--want", "reader", "--concurrency", 4, "--requests", 8)
    assert got["bottleneck"]["stage"] == "reader"
    assert got["stages"]["writer"]["readers"] == ["reader"]


def test_a_light_load_has_no_bottleneck_and_lasts_its_duration(config, bench):
    _, got = bench(config, "hi", "--want", "slow", "--rate", 0.01, "--duration", 0.4)
    assert got["finished"] == 1 and got["seconds"] >= 0.4 and got["bottleneck"]["kind"] == "none"


def test_a_rate_beyond_the_load_generator_is_admitted(config, bench):
    _, got = bench(config, "1", "--want", "barrier", "--rate", 10**6, "--requests", 2000)
    assert got["bottleneck"]["kind"] == "generator"


def test_hundreds_of_requests_are_open_at_once(target, bench):
    flags = "--concurrency", 300, "--requests", 300, "--warmup", 0, "--timeout", 60
    assert bench(target, "300", "--want", "barrier", *flags)[1]["finished"] == 300


def test_files_reach_the_stage(target, bench, tmp_path):
    Image.new("RGB", (3, 2)).save(tmp_path / "a.jpg")
    (tmp_path / "a.wav").write_bytes(Audio(np.zeros(800), 8000).wav())
    (tmp_path / "rows.jsonl").write_text('{"files": {"audio": "a.wav"}}')
    flags = "--file", f"image={tmp_path}/a.jpg", "--prompts", tmp_path / "rows.jsonl"
    _, got = bench(target, *flags, "--want", "files", "--rate", 500, "--requests", 2)
    assert got["finished"] == 2


def test_a_table_and_a_folder_reach_the_stage_with_their_types(target, bench, tmp_path):
    (tmp_path / "photos").mkdir()
    for name, size in {"a.png": (3, 2), "b.png": (1, 1)}.items():  # the stage refuses the second
        Image.new("RGB", size).save(tmp_path / "photos" / name)
    (tmp_path / "a.wav").write_bytes(Audio(np.zeros(800), 4000).wav())
    (tmp_path / "rows.csv").write_text("Audio;files.rate;note\na.wav;4000,0;x\n")
    flags = "--each", "image=photos", "--prompts", "rows.csv", "--want", "files", "--requests", 4
    said, got = bench(target, *flags, status=1)
    assert got["finished"] == got["failed"]["stage_error"]["count"] == 2
    assert "no stage reads them: note" in said


def test_a_stage_without_inputs_gets_each_column_that_it_takes(bench, tmp_path):
    pipeline = {"stages": {"f": stage("work")}}
    (tmp_path / "open.yaml").write_text(json.dumps(pipeline))
    (tmp_path / "rows.csv").write_text("prompt,seconds\n007,-1\n")
    with serving(pipeline) as server:
        for target in ("open.yaml", server.url):
            said, _ = bench(target, "--prompts", "rows.csv", "--requests", 1, status=1)
            assert "sleep length must be non-negative" in said


def test_failures_are_counted_by_kind_and_fail_the_run(target, bench):
    flags = "--want", "slow", "--requests", 8
    said, got = bench(target, "hi", "bad", "invalid", "bad", *flags, status=1)
    counts = {kind: each["count"] for kind, each in got["failed"].items()}
    assert got["finished"] == 2 and counts == {"stage_error": 4, "invalid_request": 2}
    assert "4 failed with stage_error" in said and "a bad prompt" in said


def test_a_request_that_never_ends_times_out(target, bench):
    flags = "--want", "barrier", "--requests", 1, "--timeout", 0.05
    said, got = bench(target, "2", *flags, status=1)
    assert "1 of 1 warm-up requests failed" in said and list(got["failed"]) == ["timeout"]


@pytest.mark.parametrize(("prompt", "warmup"), [("invalid", 0), ("invalid", 1), ("long", 1)])
def test_a_request_that_is_always_invalid_ends_the_run(target, bench, prompt, warmup):
    flags = "--want", "slow", "--duration", 1000, "--warmup", warmup
    said, got = bench(target, prompt, *flags, status=2)
    assert "the request is invalid" in said and "not such a prompt" in said and got is None


def test_the_limit_on_active_requests_is_named(tmp_path, bench):
    config = {"stages": {"f": stage("wait", seconds=0.03)}, "max_active": 1}
    (tmp_path / "p.yaml").write_text(json.dumps(config))
    _, got = bench(tmp_path / "p.yaml", "hi", "--requests", 12)
    assert got["bottleneck"]["kind"] == "max_active"
    assert got["entrance"]["p50"] > 0.12 > got["stages"]["f"]["queue"]["p50"]


@pytest.mark.system
def test_refusals_for_overload_are_counted_apart(tmp_path, bench):
    config = {"stages": {"f": stage("wait", seconds=0.5)}, "max_requests": 2}
    (tmp_path / "p.yaml").write_text(json.dumps(config))
    with serving(config) as server:
        for target in (tmp_path / "p.yaml", f"{server.url}/v1/"):
            said, got = bench(target, "hi", "--requests", 5, "--warmup", 0, status=1)
            assert (got["finished"], got["overloaded"], got["failed"]) == (2, 3, {})
            assert "3 refused as overload" in said and "Bottleneck: max_requests" in said


def test_a_wrong_key_path_or_stage_is_refused(server, bench, monkeypatch):
    monkeypatch.delenv("OMNISTAGE_API_KEY", raising=False)
    key = "--api-key", "secret"
    assert "needs a key" in bench(server.url, status=2)[0]
    assert "refused the API key" in bench(server.url, "--api-key", "wrong", status=2)[0]
    assert "status 404" in bench(f"{server.url}/elsewhere", *key, status=2)[0]
    assert "did you mean 'slow'" in bench(server.url, *key, "--want", "slo", status=2)[0]


def test_a_server_that_is_not_there_or_is_silent_is_an_error(bench, monkeypatch):
    monkeypatch.setattr("omnistage.cli.bench.remote.ANSWER_S", 0.2)
    with socket.socket() as own:
        own.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{own.getsockname()[1]}"
        assert f"cannot connect to {url}" in bench(url, status=1)[0]
        own.listen()
        assert "did not answer" in bench(url, status=1)[0]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["URL", "--set", "slow.replicas=2"], "--set cannot apply"),
        (["URL", "-v"], "-v cannot apply"),
        (["CONFIG", "--api-key", "k"], "--api-key is for a server"),
        (["CONFIG", "--model", "m"], "--model is for a server"),
        (["CONFIG", "--rate", 1, "--concurrency", 1], "not allowed with"),
        (["CONFIG", "--requests", 1, "--duration", 1], "not allowed with"),
        (["CONFIG", "--rate", "nan"], "--rate: expected"),
        (["CONFIG", "--concurrency", 0], "--concurrency: expected"),
        (["CONFIG", "--duration", 0], "--duration: expected"),
        (["CONFIG", "--json", "/no/such/folder.json"], "cannot be written"),
        (["http://"], "expected a URL"),
    ],
)
def test_a_flag_that_cannot_apply_is_refused(config, server, bench, flags, message):
    target = {"URL": server.url, "CONFIG": config}.get(flags[0], flags[0])
    assert message in bench(target, *flags[1:], status=2)[0]


def started(target, tmp_path):
    """A run that would go on for long, once some of its requests have ended."""
    flags = ["--duration", "1000", "--concurrency", "2", "--json", tmp_path / "figures.json"]
    command = [sys.executable, "-m", "omnistage", "bench", target, "hi", *flags]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    process = subprocess.Popen(command, start_new_session=True, **pipes)
    eventually(lambda: len(lines(tmp_path / "log")) > 6)
    return process


def logging_config(tmp_path):
    return {"stages": {"f": stage("work", inline=False, seconds=0.05, log=str(tmp_path / "log"))}}


@pytest.mark.real_processes
def test_ctrl_c_reports_what_was_measured_and_leaves_no_process(tmp_path):
    (tmp_path / "p.yaml").write_text(json.dumps(logging_config(tmp_path)))
    with started(tmp_path / "p.yaml", tmp_path) as process:
        (child,) = psutil.Process(process.pid).children()
        os.killpg(process.pid, signal.SIGINT)
        said = process.communicate(timeout=60)[0]
    assert process.returncode == 130 and "Bottleneck: f." in said and "Traceback" not in said
    got = json.loads((tmp_path / "figures.json").read_text())
    assert got["finished"] >= 3 and not got["failed"] and got["stopped"] and gone(child.pid)


@pytest.mark.system
def test_a_server_that_dies_ends_the_run_with_what_was_measured(tmp_path):
    with serving(logging_config(tmp_path)) as server, started(server.url, tmp_path) as process:
        server.process.kill()
        said = process.communicate(timeout=60)[0]
    assert process.returncode == 1 and "cannot connect" in said and "Traceback" not in said
    got = json.loads((tmp_path / "figures.json").read_text())
    assert got["finished"] >= 3 and got["bottleneck"]["kind"] == "unknown"
