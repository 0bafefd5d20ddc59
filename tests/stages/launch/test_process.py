import asyncio
import gc
import http.server
import logging
import os
import signal
import subprocess
import sys
import threading
import time

import numpy as np
import psutil
import pytest

from benchmarks.chaos.census import segments_of
from omnistage import DeadlineExceeded, Orchestrator, StageDied, StageError, SyncOrchestrator
from omnistage.stages.cpus import shares, usable_cpus
from tests.support import eventually, function, gone, loads, one, pids, soon

pytestmark = pytest.mark.anyio


@pytest.mark.parametrize(
    ("how", "told"),
    [
        ("kill", "was killed by SIGKILL"),
        ("segfault", "was killed by SIGSEGV.*steps.py"),
        ("exit", "exited with status 139"),
        ("_exit", "exited with status 3\n.*Its last output:\nmy last words"),
        ("interrupt", "died: KeyboardInterrupt"),
    ],
)
async def test_a_dead_stage_fails_all_its_waiters_and_says_how(how, told):
    async with Orchestrator(one("act", retries=0)) as omni:
        errors = await asyncio.gather(
            omni.generate(how), omni.generate("x"), return_exceptions=True
        )
    for error in errors:
        with pytest.raises(StageDied, match=rf"(?s)stage 'f' \(replica 0\) {told}"):
            raise error


async def test_step_timeout_ends_a_stuck_step_and_spares_slow_ones():
    async with Orchestrator(one("act", step_timeout=1.5, retries=0)) as omni:
        await asyncio.gather(*(omni.generate("nap") for _ in range(5)))
        with pytest.raises(StageDied, match=r"(?s)step_timeout of 1.5 s.*steps.py"):
            await omni.generate("hang")
        assert (await omni.generate("again"))["f"].value == "again"


async def test_step_timeout_covers_an_await():
    config = one("Barrier", init_kwargs={"parties": 2}, step_timeout=0.3, retries=0)
    async with Orchestrator(config) as omni:
        with pytest.raises(StageDied, match="step_timeout"):
            await omni.generate("alone")


async def test_init_timeout():
    with pytest.raises(DeadlineExceeded, match=r"stage 'f'.*init_timeout of 1 s"):
        await Orchestrator(one("Counter", init_kwargs={"load_s": 3}, init_timeout=1)).start()
    async with Orchestrator(one("Counter", init_kwargs={"load_s": 1.5}, init_timeout=30)) as omni:
        assert (await omni.generate({}))["f"].value == 1


class SlowHub(http.server.BaseHTTPRequestHandler):
    def do_HEAD(self):
        self.send_response(200)
        for name, value in (("ETag", '"e"'), ("X-Repo-Commit", "a" * 40), ("Content-Length", "7")):
            self.send_header(name, value)
        self.end_headers()

    def do_GET(self):
        self.do_HEAD()
        for letter in b"weights":
            time.sleep(1 if self.path.endswith("weights") else 0)
            self.wfile.write(bytes([letter]))

    def log_message(self, *_):
        pass


async def test_a_download_stops_the_init_clock_and_its_end_starts_it_again(tmp_path):
    async def start(**init_kwargs):
        env = {"HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}", "HF_HUB_OFFLINE": 0}
        config = one("Downloader", init_kwargs=init_kwargs, env=env, init_timeout=5)
        async with Orchestrator(config) as omni:
            return (await omni.generate({}))["f"].value

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), SlowHub) as hub:
        threading.Thread(target=hub.serve_forever, daemon=True).start()
        sound, stuck = await asyncio.gather(
            start(folder=str(tmp_path / "a")),
            start(folder=str(tmp_path / "b"), then_s=1000),
            return_exceptions=True,
        )
        hub.shutdown()
    assert sound == "weights"
    assert isinstance(stuck, DeadlineExceeded)


async def test_one_load_error_stops_the_stages_that_still_load():
    stages = {
        "slow": function("Counter", init_kwargs={"load_s": 1000}),
        "bad": function("Counter", init_kwargs={"fail": True}),
    }
    omni = Orchestrator({"stages": stages})
    with pytest.raises(StageError, match="'bad' failed to load: OSError: the weights") as caught:
        await omni.start()
    assert "steps.py" in caught.value.traceback
    assert all(gone(replicas[0].pid) for replicas in omni.health().values())


SCRIPT = """
import sys, threading
from omnistage import SyncOrchestrator
omni = SyncOrchestrator({config!r})
if {state!r} == "loading":
    threading.Thread(target=omni.start).start()
else:
    omni.start()
print("ran", flush=True)
if {state!r} == "busy":
    omni.generate({{"prompt": "hang", "marker": {marker!r}}})
if {state!r} != "forgotten":
    threading.Event().wait()
print(omni.health()["f"][0].pid)
"""


@pytest.mark.parametrize("state", ["idle", "loading", "busy"])
def test_children_die_with_a_killed_parent_and_leave_nothing(state, tmp_path, tmp_path_factory):
    marker, temporary = tmp_path / "marker", tmp_path_factory.mktemp("t")
    loading = one("Counter", init_kwargs={"meeting": [str(marker), str(tmp_path / "never")]})
    config = loading if state == "loading" else one("act")
    script = SCRIPT.format(config=config, state=state, marker=str(marker))
    env = {**os.environ, "TMPDIR": str(temporary)}
    with subprocess.Popen(
        [sys.executable, "-c", script], stdout=subprocess.PIPE, env=env
    ) as parent:
        try:
            assert parent.stdout.readline() == b"ran\n"
            eventually(lambda: state == "idle" or marker.exists())
            (child,) = psutil.Process(parent.pid).children()
        finally:
            parent.kill()
    eventually(lambda: gone(child.pid))
    assert not list(temporary.iterdir())


def test_an_unguarded_script_that_never_closes_runs_once_and_exits(tmp_path):
    (tmp_path / "script.py").write_text(
        SCRIPT.format(config=one("act"), state="forgotten", marker="")
    )
    (tmp_path / "cwd").mkdir()
    (tmp_path / "cwd" / "msgspec.py").write_text("raise SystemExit('shadowed')")
    output = subprocess.check_output(
        [sys.executable, "../script.py"], cwd=tmp_path / "cwd", timeout=60
    )
    ran, pid = output.split()
    assert ran == b"ran"
    eventually(lambda: gone(int(pid)))


def test_children_outlive_the_thread_that_started_them():
    omni = SyncOrchestrator(one("echo"))
    starter = threading.Thread(target=omni.start)
    starter.start()
    starter.join()
    assert omni.generate("hi")["f"].value == "hi"
    assert omni.health()["f"][0].restarts == 0
    omni.close()


async def test_eight_pipelines_start_at_once_under_a_long_tmpdir(tmp_path, monkeypatch):
    (long := tmp_path / ("x" * 200)).mkdir()
    monkeypatch.setattr("tempfile.tempdir", str(long))

    async def use(number):
        async with Orchestrator(one("echo")) as omni:
            return (await omni.generate({"prompt": number}))["f"].value

    assert await asyncio.gather(*map(use, range(8))) == list(range(8))


async def test_a_stage_has_its_env_and_may_print_megabytes():
    async with Orchestrator(one("act", env={"FLAVOUR": 7})) as omni:
        assert (await omni.generate("print"))["f"].value == "print"
        assert (await omni.generate("environment"))["f"].value == "7"


@pytest.mark.skipif(sys.platform != "linux", reason="counts context switches")
async def test_an_idle_stage_never_wakes():
    async with Orchestrator(one("echo")) as omni:
        await omni.generate("x")
        stage = psutil.Process(omni.health()["f"][0].pid)
        await asyncio.sleep(0.5)
        before = stage.num_ctx_switches().voluntary
        await asyncio.sleep(1)
        assert stage.num_ctx_switches().voluntary == before


async def test_closing_leaves_no_descriptor_or_process_even_with_a_stuck_stage(tmp_path):
    async def use():
        async with Orchestrator(one("act")) as omni:
            await omni.generate({"prompt": [np.zeros(100_000)]})
            async with omni.stream("hang"):
                await asyncio.sleep(0.05)
        assert gone(omni.health()["f"][0].pid)

    await use()  # the first use opens ZMQ's context
    before = psutil.Process().num_fds()
    await use()
    gc.collect()
    eventually(lambda: psutil.Process().num_fds() <= before)


@pytest.mark.parametrize(
    ("files", "cpus"),
    [
        ({"cpu.max": "200000 100000\n"}, 2),
        ({"cpu.max": "50000 100000\n"}, 1),
        ({"cpu.max": "max 100000\n"}, 64),
        ({"cpu/cpu.cfs_quota_us": "300000\n", "cpu/cpu.cfs_period_us": "100000\n"}, 3),
        ({"cpu/cpu.cfs_quota_us": "-1\n", "cpu/cpu.cfs_period_us": "100000\n"}, 64),
    ],
)
def test_threads_come_from_the_containers_quota(files, cpus, tmp_path, monkeypatch):
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    monkeypatch.setattr(psutil, "cpu_count", lambda logical: 64)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(128), raising=False)
    (tmp_path / "cpu").mkdir()
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    assert usable_cpus(tmp_path) == cpus


def test_shares_add_up():
    assert (shares(8, 3), shares(2, 3), shares(4, 0)) == ([3, 3, 2], [1, 1, 1], [])


async def test_titles_and_logs_name_stage_and_replica_and_records_keep_their_level(caplog):
    caplog.set_level(logging.INFO, "omnistage")
    async with Orchestrator(one("chatter", replicas=2)) as omni:
        titles = [" ".join(psutil.Process(pid).cmdline()).strip() for pid in pids(omni)]
        assert titles == ["omnistage f:0", "omnistage f:1"]
        await omni.generate("x")
    assert [(record.levelname, record.getMessage()) for record in caplog.records] == [
        ("INFO", "[f:0] printed"),
        ("INFO", "[f:0] INFO:mine:informed"),
        ("ERROR", "[f:0] ERROR:mine:first"),
        ("ERROR", "[f:0] ERROR:mine:second"),
    ]


async def test_a_stage_that_exits_does_not_wait_for_its_threads():
    async with Orchestrator(one("exit_with_a_thread_running", retries=0)) as omni:
        with pytest.raises(StageDied, match=r"(?s)status 1\n.*Its last output:\nno more"):
            await omni.generate({})


@pytest.mark.skipif(sys.platform != "linux", reason="shared memory needs memfd")
async def test_a_killed_stages_segments_are_reclaimed_and_no_others(tmp_path):
    gc.collect()
    before = segments_of(os.getpid())
    async with Orchestrator(one("echo")) as other, Orchestrator(one("echo")) as omni:
        theirs = (await other.generate({"prompt": np.full(100_000, -1)}))["f"].value
        await omni.generate({"prompt": np.zeros(100_000)})
        await omni.rpc("f", "jobs")
        doomed, spared = segments_of(pids(omni)[0]), segments_of(pids(other)[0])
        assert len(doomed) == len(spared) == 2
        os.kill(pids(omni)[0], signal.SIGSTOP)
        running = asyncio.gather(*(omni.generate({"prompt": np.full(10**5, n)}) for n in range(8)))
        await soon(lambda: loads(omni) == [8])
        os.kill(pids(omni)[0], signal.SIGKILL)
        assert [result["f"].value[-1] for result in await running] == list(range(8))
        del running
        await asyncio.sleep(0)
        gc.collect()
        now = segments_of(os.getpid()) - before
        assert not now & doomed and spared <= now and (theirs == -1).all()
        assert now <= spared | segments_of(pids(omni)[0])
