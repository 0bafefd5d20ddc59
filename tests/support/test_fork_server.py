"""A forked process gets what a new interpreter would, so that other tests can rely on it."""

import json
import os
import signal
import subprocess
import sys

import psutil
import pytest

from omnistage import SyncOrchestrator
from tests.support import one, pids

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="forks only on Linux")
BOTH_WAYS = [True, pytest.param(False, marks=pytest.mark.real_processes)]
REPORT = """
import json, os, sys, tempfile
assert not sys.stdout.seekable()
descriptors = sorted(map(int, os.listdir("/proc/self/fd")))[:-1]
seen = [dict(os.environ), os.getcwd(), tempfile.gettempdir(), sys.argv[1:], input(), descriptors]
print(json.dumps([os.getppid(), os.getsid(0) == os.getpid(), *seen]))
sys.exit(3)
"""


@pytest.mark.parametrize("forked", BOTH_WAYS)
def test_a_program_gets_exactly_what_was_asked_for(forked, tmp_path):
    (tmp_path / "report.py").write_text(REPORT)
    env = os.environ | {"TMPDIR": str(tmp_path), "ADDED": "1", "LC_ALL": "C.UTF-8"}
    del env["XDG_CONFIG_HOME"]
    command = [sys.executable, "report.py", "a b"]
    options = {"capture_output": True, "text": True, "start_new_session": True}
    done = subprocess.run(command, env=env, cwd=tmp_path, input="typed", **options)
    parent, own_session, *seen = json.loads(done.stdout)
    assert (parent != os.getpid(), own_session, done.returncode) == (forked, True, 3)
    assert seen == [env, str(tmp_path), str(tmp_path), ["a b"], "typed", [0, 1, 2]]


def test_a_forked_program_can_be_polled_and_killed(tmp_path):
    (tmp_path / "wait.py").write_text("input()")
    with subprocess.Popen([sys.executable, tmp_path / "wait.py"], stdin=subprocess.PIPE) as process:
        with pytest.raises(subprocess.TimeoutExpired):
            process.wait(0.01)
        assert process.poll() is None
        process.kill()
    assert process.returncode == -signal.SIGKILL


@pytest.mark.parametrize("forked", BOTH_WAYS)
def test_a_stage_is_forked_unless_its_test_is_marked(forked):
    with SyncOrchestrator(one("echo")) as omni:
        assert (psutil.Process(pids(omni)[0]).ppid() != os.getpid()) == forked


def test_a_variable_that_is_read_at_start_gets_a_new_interpreter():
    with SyncOrchestrator(one("echo", env={"HF_HUB_VERBOSITY": "error"})) as omni:
        assert psutil.Process(pids(omni)[0]).ppid() == os.getpid()
