"""A stage's process starts cleanly, has its output logged, and never outlives its parent."""

import asyncio
import gc
import logging
import os
import signal
import subprocess
import sys
import threading

import numpy as np
import psutil
import pytest

from benchmarks.chaos.census import segments_of
from omnistage import Orchestrator, StageDied, SyncOrchestrator
from tests.support import eventually, gone, loads, one, pids, soon
from tests.support.faults import fragile

pytestmark = [pytest.mark.anyio, pytest.mark.real_processes]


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
    async with fragile("flood", env={"FLAVOUR": 7}) as omni:
        assert (await omni.generate({"variable": "FLAVOUR"}))["f"].value == "7"


@pytest.mark.skipif(sys.platform != "linux", reason="counts context switches")
async def test_an_idle_stage_never_wakes():
    async with Orchestrator(one("echo")) as omni:
        await omni.generate("x")
        stage = psutil.Process(omni.health()["f"][0].pid)
        await soon(lambda: stage.status() == psutil.STATUS_SLEEPING)
        await asyncio.sleep(0.2)
        before = stage.num_ctx_switches().voluntary
        await asyncio.sleep(1)
        assert stage.num_ctx_switches().voluntary == before


async def test_closing_leaves_no_descriptor_or_process_even_with_a_stuck_stage(monkeypatch):
    monkeypatch.setattr("omnistage.stages.launch.link.LEAVE_S", 0.05)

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
