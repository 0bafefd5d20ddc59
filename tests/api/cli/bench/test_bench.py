import asyncio
import itertools
import json
import os
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import psutil
import pytest
from PIL import Image

from omnistage import Audio
from omnistage.cli.bench.bottleneck import bottleneck
from omnistage.cli.bench.figures import Failure, Node, Run, Sample, Steps, Times, figures
from omnistage.cli.bench.load import Load, Plan, arrivals
from omnistage.cli.main import main
from omnistage.cli.run.rows import Row
from tests.api.server.support import serving
from tests.support import eventually, gone, lines

STEPS = Path(__file__).parents[3] / "support/bench_steps.py"
CHAIN = [Node("a", []), Node("b", ["a"])]


# The figures and the verdict, from given numbers.


def visit(began, queue, run, first=None, entrance=0):
    return Times(began, began + queue + run, first, entrance + queue, run)


def sample(sent, late=0, outside=0, **stages):
    ended = sent + max(times.ended_s for times in stages.values()) + outside
    return Sample(sent - late, sent, ended, stages=stages)


def measured(samples, busy_s, nodes=CHAIN, replicas=1, cpu_s=0, stalled_s=0):
    """Of a run of 10 s, on stages that had taken other steps before it."""
    ready = ["ready"] * replicas
    before = {name: Steps(7, 9, 100, ready) for name in busy_s}
    after = {name: Steps(17, 34, 100 + seconds, ready) for name, seconds in busy_s.items()}
    return figures(Run(samples, 10, cpu_s, stalled_s, before, after), nodes)


def verdict(*arguments, **options):
    found = bottleneck(measured(*arguments, **options))
    return found.stage or found.kind


def each_second(**stages):
    return [sample(second, **stages) for second in range(10)]


def test_percentiles_and_rates_count_only_the_requests_that_finished():
    samples = [sample(0, a=visit(0, 0, n / 100, first=n / 1000)) for n in range(1, 101)]
    for each in samples:
        each.tokens = {"a": 3}
    for kind, message in [("overloaded", "")] * 3 + [("stage_error", "x"), ("stage_error", "y")]:
        samples.append(Sample(0, 0, 9, tokens={"a": 50}, failure=Failure(kind, message)))
    got = measured(samples, {"a": 4}, CHAIN[:1], replicas=2)
    assert (got.latency.p50, got.latency.p90, got.latency.p99) == (0.5, 0.9, 0.99)
    assert (got.finished, got.requests_per_s, got.tokens_per_s) == (100, 10, 30)
    assert got.overloaded == 3
    assert {kind: (f.count, f.example) for kind, f in got.failed.items()} == {
        "stage_error": (2, "x")
    }
    stage = got.stages["a"]
    assert (stage.mean_batch, stage.utilisation, stage.first_token.p90) == (2.5, 0.2, 0.09)


def test_the_wait_at_the_entrance_is_not_laid_on_the_first_stage():
    samples = each_second(a=visit(5, 0, 0.1, entrance=5), b=visit(5.1, 1, 1))
    got = measured(samples, {"a": 1, "b": 0})
    assert got.entrance.p50 == 5 and got.stages["a"].backlog == 0
    assert got.stages["a"].queue.p99 == pytest.approx(0)
    assert bottleneck(got).stage == "b"


def test_a_wait_that_the_stage_did_not_see_is_still_queueing():
    unseen = Times(began_s=0, ended_s=2, first_s=None, queue_s=0, run_s=0.5)
    assert measured([sample(0, a=unseen)], {"a": 1}, CHAIN[:1]).stages["a"].queue.p50 == 1.5


def test_replicas_share_the_work_of_a_stage():
    samples = each_second(a=visit(0, 0, 0.1), b=visit(0.1, 0, 0.95))
    assert verdict(samples, {"a": 1, "b": 9.5}) == "b"
    assert verdict(samples, {"a": 1, "b": 9.5}, replicas=2) == "none"


def test_a_full_async_stage_outranks_one_that_is_busy_with_small_batches():
    samples = each_second(a=visit(0, 0, 1), b=visit(1, 4, 1))
    found = bottleneck(measured(samples, {"a": 9.9, "b": 0.01}))
    assert found.stage == "b" and "max_batch_size" in found.reason
    assert "Also busy or full: a" in found.reason


def test_a_slow_async_stage_with_room_is_no_bottleneck_but_is_pointed_out():
    samples = each_second(a=visit(0, 0, 1), b=visit(1, 0, 3))
    found = bottleneck(measured(samples, {"a": 1, "b": 0}))
    assert found.kind == "none" and "75% of their time in b" in found.reason


def test_a_producer_that_is_paused_for_its_reader_is_not_blamed():
    samples = each_second(a=visit(0, 5, 3), b=visit(5.1, 0, 3.1))
    assert verdict(samples, {"a": 0.1, "b": 9.9}) == "b"


def test_a_reader_that_waits_for_its_producer_is_not_blamed():
    samples = each_second(a=visit(0, 1, 3), b=visit(1.1, 2, 3))
    assert verdict(samples, {"a": 0, "b": 0.1}) == "a"


def test_the_summed_queues_of_items_do_not_count_as_a_longer_backlog():
    items = Times(began_s=0.1, ended_s=0.3, first_s=None, queue_s=5, run_s=0.2)
    nodes = [Node("a", []), Node("b", ["a"], each=True)]
    got = measured(each_second(a=visit(0, 0, 0.1), b=items), {"a": 1, "b": 2}, nodes)
    assert got.stages["b"].backlog == pytest.approx(0.2) and bottleneck(got).kind == "none"


def test_a_load_generator_at_its_limit_is_named_or_admitted():
    stages = {"a": visit(0, 1, 0.1), "b": visit(1.1, 0, 0.1)}
    idle, busy = {"a": 1, "b": 1}, {"a": 1, "b": 9.9}
    assert verdict(each_second(**stages), idle) == "a"
    assert verdict(each_second(**stages), idle, cpu_s=9.5) == "generator"
    assert verdict(each_second(**stages), idle, cpu_s=4, stalled_s=8) == "generator"
    assert verdict(each_second(late=2, **stages), idle) == "generator"
    found = bottleneck(measured(each_second(late=2, **stages), busy))
    assert found.stage == "b" and "2000 ms late" in found.reason


def test_limits_outside_the_stages_are_named():
    idle, quick = {"a": 1, "b": 1}, {"a": visit(0, 0, 0.1), "b": visit(0.1, 0, 0.1)}
    held = each_second(a=visit(2, 0, 0.1, entrance=2), b=visit(2.1, 0, 0.1))
    assert verdict(held, idle) == "max_active"
    refused = Sample(0, 0, 0, failure=Failure("overloaded", ""))
    assert verdict([*each_second(**quick), refused], idle) == "max_requests"
    assert verdict([refused], idle) == "unknown"
    found = bottleneck(measured(each_second(outside=0.8, **quick), idle))
    assert found.kind == "none" and "80% of their time outside" in found.reason


# The load.


def test_arrivals_are_a_poisson_process_that_the_seed_fixes():
    times = list(itertools.islice(arrivals(50, seed=1), 20_000))
    gaps = np.diff(times)
    assert gaps.mean() == pytest.approx(1 / 50, rel=0.03)
    assert gaps.std() == pytest.approx(1 / 50, rel=0.03)
    assert times[:9] == list(itertools.islice(arrivals(50, seed=1), 9))
    assert times[:9] != list(itertools.islice(arrivals(50, seed=2), 9))


class Gate:
    """Answers nothing until it holds `count` requests."""

    def __init__(self, count, stall=0):
        self.count, self.stall, self.full = count, stall, asyncio.Event()
        self.held = self.most = 0
        self.got = []

    async def send(self, row, seed, sample):
        time.sleep(self.stall * (not self.got))
        self.got.append((row.id, seed))
        self.held += 1
        self.most = max(self.most, self.held)
        if self.held == self.count:
            self.full.set()
        await self.full.wait()
        await asyncio.sleep(0)
        self.held -= 1


ROWS = [Row("a", True, {}, {}, None, ""), Row("b", True, {}, {}, 7, "")]


@pytest.mark.anyio
async def test_a_rate_waits_for_no_answer_and_a_stall_counts_against_the_requests_it_delays():
    load = Load(gate := Gate(50, stall=0.2), ROWS, Plan(1000, None, 50, None, 3, 30))
    await load.run()
    assert gate.most == 50 and load.stalled_s > 0.1
    samples = sorted(load.samples, key=lambda each: each.due)
    offsets = [each.due - samples[0].due for each in samples]
    assert offsets == pytest.approx(list(itertools.islice(arrivals(1000, 3), 50)), abs=1e-6)
    assert all(each.sent >= each.due for each in samples)
    assert samples[-1].sent - samples[-1].due >= 0.2 - offsets[-1] > 0.1


@pytest.mark.anyio
async def test_a_concurrency_is_held_and_the_prompts_take_turns():
    await Load(gate := Gate(4), ROWS, Plan(None, 4, 10, None, 0, 30)).run()
    assert gate.most == 4 and [id for id, _ in gate.got] == ["a", "b"] * 5
    assert {seed for id, seed in gate.got if id == "b"} == {7}
    assert len({seed for id, seed in gate.got if id == "a"}) == 5


# The command, on a pipeline and on a server.


def stage(name, source=None, inline=True, batch=64, **defaults):
    options = {"type": "function", "call": f"{STEPS}:{name}", "defaults": defaults}
    options |= {"inline": inline, "max_batch_size": batch}
    return options | ({"inputs": source} if source else {})


FILES = {"image": "request.image", "audio": "request.audio"}
TOKENS = {"from": "writer.value", "stream": "token"}
# Each test picks a part with --want.
PIPELINE = {
    "stages": {
        "writer": stage("write", {"prompt": "request.prompt"}),
        "slow": stage("work", {"prompt": "writer.value"}, seconds=0.05),
        "quick": stage("work", {"prompt": "slow.value"}),
        "remote": stage("wait", {"prompt": "writer.value"}, batch=2, seconds=0.1),
        "reader": stage("read", {"pieces": TOKENS}, seconds=0.01),
        "crowd": stage("Crowd", {"prompt": "request.prompt"}, batch=300),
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
def bench(tmp_path, monkeypatch, capsys):
    """Runs the command in this process. Returns what it printed, and the figures that it saved."""

    def run(*arguments, status=0):
        saved = tmp_path / "figures.json"
        saved.unlink(missing_ok=True)
        words = ["omnistage", "bench", "--json", str(saved), *map(str, arguments)]
        monkeypatch.setattr(sys, "argv", words)
        with pytest.raises(SystemExit) as exit:
            main()
        said = "".join(capsys.readouterr())
        assert exit.value.code == status, said
        return said, json.loads(saved.read_text()) if saved.exists() else None

    return run


def test_the_slow_stage_is_named_with_figures_for_each_stage(target, bench):
    said, got = bench(target, "hi", "--want", "quick", "--concurrency", 6, "--requests", 24)
    assert "24 finished" in said and "Bottleneck: slow." in said
    assert list(got["stages"]) == ["writer", "slow", "quick"]
    writer, slow, quick = got["stages"].values()
    assert slow["run"]["p50"] >= 0.05 and slow["queue"]["p50"] > 2 * slow["run"]["p50"]
    assert slow["utilisation"] > 2 * quick["utilisation"] and slow["mean_batch"] == 1
    assert got["tokens_per_s"] == pytest.approx(5 * got["requests_per_s"])
    assert writer["first_token"] and slow["first_token"] is None
    assert got["first_token"]["p50"] < got["latency"]["p50"]


def test_an_async_stage_with_too_few_places_is_named(target, bench):
    _, got = bench(target, "hi", "--want", "remote", "--rate", 500, "--requests", 20)
    assert got["bottleneck"]["stage"] == "remote" and got["stages"]["remote"]["utilisation"] < 0.5


def test_the_slow_reader_of_a_stream_is_named(target, bench):
    _, got = bench(target, "hi", "--want", "reader", "--concurrency", 4, "--requests", 16)
    assert got["bottleneck"]["stage"] == "reader"
    assert got["stages"]["writer"]["readers"] == ["reader"]


def test_a_light_load_has_no_bottleneck_and_lasts_its_duration(config, bench):
    _, got = bench(config, "hi", "--want", "slow", "--rate", 0.01, "--duration", 1)
    assert got["finished"] == 1 and got["seconds"] >= 1 and got["bottleneck"]["kind"] == "none"


def test_a_rate_beyond_the_load_generator_is_admitted(config, bench):
    _, got = bench(config, "1", "--want", "crowd", "--rate", 10**6, "--requests", 2000)
    assert got["bottleneck"]["kind"] == "generator"


def test_hundreds_of_requests_are_open_at_once(target, bench):
    flags = "--concurrency", 300, "--requests", 300, "--warmup", 0, "--timeout", 60
    assert bench(target, "300", "--want", "crowd", *flags)[1]["finished"] == 300


def test_files_reach_the_stage(target, bench, tmp_path):
    Image.new("RGB", (3, 2)).save(tmp_path / "a.jpg")
    (tmp_path / "a.wav").write_bytes(Audio(np.zeros(800), 8000).wav())
    (tmp_path / "rows.jsonl").write_text('{"files": {"audio": "a.wav"}}')
    flags = "--file", f"image={tmp_path}/a.jpg", "--prompts", tmp_path / "rows.jsonl"
    assert bench(target, *flags, "--want", "files", "--requests", 2)[1]["finished"] == 2


def test_failures_are_counted_by_kind_and_fail_the_run(target, bench):
    flags = "--want", "slow", "--requests", 8
    said, got = bench(target, "hi", "bad", "invalid", "bad", *flags, status=1)
    counts = {kind: each["count"] for kind, each in got["failed"].items()}
    assert got["finished"] == 2 and counts == {"stage_error": 4, "invalid_request": 2}
    assert "4 failed with stage_error" in said and "a bad prompt" in said


def test_a_request_that_never_ends_times_out(target, bench):
    flags = "--want", "crowd", "--requests", 1, "--timeout", 0.2
    said, got = bench(target, "2", *flags, status=1)
    assert "1 of 1 warm-up requests failed" in said and list(got["failed"]) == ["timeout"]


@pytest.mark.parametrize("warmup", [0, 1])
def test_a_request_that_is_always_invalid_ends_the_run(target, bench, warmup):
    flags = "--want", "slow", "--duration", 1000, "--warmup", warmup
    said, got = bench(target, "invalid", *flags, status=2)
    assert "the request is invalid" in said and "not such a prompt" in said and got is None


def test_the_limit_on_active_requests_is_named(tmp_path, bench):
    config = {"stages": {"f": stage("wait", seconds=0.05)}, "max_active": 1}
    (tmp_path / "p.yaml").write_text(json.dumps(config))
    _, got = bench(tmp_path / "p.yaml", "hi", "--requests", 12)
    assert got["bottleneck"]["kind"] == "max_active"
    assert got["entrance"]["p50"] > 0.2 > got["stages"]["f"]["queue"]["p50"]


@pytest.mark.system
def test_refusals_for_overload_are_counted_apart(tmp_path, bench):
    config = {"stages": {"f": stage("wait", seconds=1)}, "max_requests": 2}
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
    monkeypatch.setattr("omnistage.cli.bench.remote.ANSWER_S", 0.5)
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
