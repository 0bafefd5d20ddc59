"""A model stage keeps a process that has done its imports, and restarts in that one."""

import asyncio
import os
import signal
import subprocess
import sys
import time
from contextlib import closing, contextmanager
from pathlib import Path

import psutil
import pytest

from omnistage.stages.launch import standby
from omnistage.stages.launch.process import ProcessLauncher
from omnistage.transport.channel import Channel
from omnistage.transport.piped import process_channel
from tests.support import eventually, gone, pids, states
from tests.support.text import answers, ask, save_tiny, serve

REQUEST = ask("The lighthouse keeper", seed=1, max_tokens=4)


@pytest.fixture(scope="module")
def qwen(tmp_path_factory):
    return str(save_tiny("Qwen3", tmp_path_factory.mktemp("qwen"), vocab_size=1024))


@pytest.fixture
def standing_by(monkeypatch):
    """The pids of the standby processes so far, each listed once it has done its imports.

    They start as soon as a replica serves."""
    started, stock = [], ProcessLauncher.stand_by

    def note(launcher):
        if not launcher.exited.done() and launcher.is_standing_by():
            started.append(launcher.pid)
        elif not launcher.exited.done():
            asyncio.get_running_loop().call_later(0.01, note, launcher)

    def noting(launcher):
        stock(launcher)
        assert launcher._process.args[-1] == "omnistage.workers.text.engine"
        note(launcher)

    monkeypatch.setattr(ProcessLauncher, "stand_by", noting)
    monkeypatch.setattr(standby, "DELAY_S", 0)
    monkeypatch.setattr(standby, "free_bytes", lambda: 2**40)
    return started


@contextmanager
def answering(model, **options):
    """Yield a text stage, and a function that kills it and checks that it answers as before."""

    def kill():
        os.kill(*pids(omni, "w"), signal.SIGKILL)
        assert answers(omni, REQUEST)[0].text == before.text

    with serve(model, **options) as omni:
        (before,) = answers(omni, REQUEST)
        yield omni, kill


def test_each_restart_takes_the_standby_and_closing_ends_the_last(qwen, standing_by):
    with answering(qwen) as (omni, kill):
        for count in (1, 2):
            eventually(lambda: len(standing_by) == count)  # noqa: B023
            kill()
            assert pids(omni, "w") == [standing_by[count - 1]]
        eventually(lambda: len(standing_by) == 3)
    assert all(map(gone, standing_by))


def test_a_standby_that_has_died_costs_the_replica_no_restart(qwen, standing_by):
    with answering(qwen, max_restarts=1) as (omni, kill):
        eventually(lambda: standing_by)
        os.kill(standing_by[0], signal.SIGKILL)
        eventually(lambda: not psutil.pid_exists(standing_by[0]))
        time.sleep(0.7)  # Its launcher waits up to half a second for its last output.
        kill()
        assert omni.health()["w"][0].restarts == 1


def test_a_planned_restart_gets_a_new_process_and_a_new_standby(qwen, standing_by):
    with answering(qwen) as (omni, _):
        eventually(lambda: standing_by)
        omni.restart("w")
        assert gone(standing_by[0]) and states(omni, "w") == ["ready"]
        eventually(lambda: len(standing_by) == 2)


@pytest.mark.parametrize(
    ("options", "free"),
    [({"standby": False}, 2**40), ({"max_restarts": 0}, 2**40), ({}, 2**30)],
)
def test_no_standby_starts_if_it_is_off_or_useless_or_memory_is_short(
    qwen, standing_by, monkeypatch, options, free
):
    monkeypatch.setattr(standby, "free_bytes", lambda: free)
    monkeypatch.setattr(ProcessLauncher, "stand_by", lambda launcher: standing_by.append(launcher))
    with answering(qwen, **options):
        assert standing_by == []


def test_a_standby_that_is_still_importing_is_not_waited_for(qwen, standing_by, monkeypatch):
    with answering(qwen) as (omni, kill):
        eventually(lambda: standing_by)
        monkeypatch.setattr(Channel, "has_heard", lambda _: False)
        kill()
        assert pids(omni, "w") != standing_by
        eventually(lambda: gone(standing_by[0]))


@contextmanager
def importing(folder, code):
    """Start a standby whose engine is this code. Yield it, its channel and its lifeline."""
    (folder / "engine.py").write_text(code)
    (folder / "s").mkdir()
    watched, lifeline = os.pipe()
    with closing(process_channel(f"ipc://{folder}/s/socket", bind=True)) as channel:
        arguments = ["-u", "-m", "omnistage.workers", "w:0", channel.address, str(watched)]
        process = subprocess.Popen(
            [sys.executable, *arguments, "engine"],
            cwd=folder,
            pass_fds=[watched],
            stdout=subprocess.PIPE,
            start_new_session=True,
        )
        os.close(watched)
        with process, open(lifeline, "wb") as file:
            yield process, channel, file


@pytest.mark.real_processes
def test_a_standby_imports_at_the_lowest_priority_and_then_has_the_usual_one(tmp_path):
    with importing(tmp_path, "import os; print(os.sched_getscheduler(0))") as (process, channel, _):
        assert int(process.stdout.readline()) == os.SCHED_IDLE
        eventually(channel.has_heard, 120)
        assert os.sched_getscheduler(process.pid) == os.sched_getscheduler(0)
        for group in Path(f"/proc/{process.pid}").glob("autogroup"):
            assert group.read_text().endswith("nice 0\n")


@pytest.mark.real_processes
def test_a_standby_ends_with_its_parent_even_in_the_middle_of_its_imports(tmp_path):
    with importing(tmp_path, "import time; print(); time.sleep(1000)") as (process, _, lifeline):
        process.stdout.readline()
        lifeline.close()
        assert process.wait(120) == 0 and not (tmp_path / "s").exists()


def test_a_containers_limit_counts_as_short_memory(tmp_path):
    (tmp_path / "memory.max").write_text("max\n")
    (tmp_path / "memory.current").write_text("3000\n")
    assert standby.free_bytes(tmp_path) > 2**20
    (tmp_path / "memory.max").write_text("4000\n")
    assert standby.free_bytes(tmp_path) == 1000
