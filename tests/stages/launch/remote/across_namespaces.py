"""An orchestrator and a stage on two hosts that a cable joins. test_isolated.py runs these."""

import os
import subprocess

import numpy as np
import pytest

from omnistage import Progress, SyncOrchestrator, TextDelta
from tests.stages.launch.remote.support import KEY, hosting, require_isolation, step
from tests.support import eventually
from tests.support.ranks import Painter

ADDRESS = "tcp://192.0.2.2:7000"


def run(command, *prefix):
    subprocess.run([*prefix, *command.split()], check=True)


@pytest.fixture
def far(monkeypatch):
    """The prefix that makes a command run on the other host."""
    require_isolation()
    monkeypatch.setenv("OMNISTAGE_STAGE_KEY", KEY)
    with subprocess.Popen(["unshare", "--net", "cat"], stdin=subprocess.PIPE) as holder:
        there = f"/proc/{holder.pid}/ns/net"
        eventually(lambda: os.readlink(there) != os.readlink("/proc/self/ns/net"))
        prefix = ["nsenter", f"--net={there}"]
        run(f"ip link add near type veth peer name far netns {holder.pid}")
        for name, number, where in (("near", 1, []), ("far", 2, prefix)):
            run(f"ip address add 192.0.2.{number}/24 dev {name}", *where)
            run(f"ip link set {name} up", *where)
        run("ip link set lo up", *prefix)
        yield prefix
        run("ip link delete near")


@pytest.mark.parametrize("stage_notices", [True, False])
def test_a_stream_outlasts_a_cut_link(far, stage_notices, tmp_path):
    word, failures = "abcdefghijklmnopqrstuvwxyz", []
    hosted = step("spell", heartbeat_timeout=1 if stage_notices else 100)
    stage = step("spell", address=ADDRESS, heartbeat_timeout=1)
    with (
        hosting(tmp_path, {"f": hosted}, listen=ADDRESS, prefix=far) as host,
        SyncOrchestrator({"stages": {"f": stage}}) as omni,
    ):
        omni.on_failure(failures.append)
        pid = omni.health()["f"][0].pid
        with omni.stream({"word": word, "gate": tmp_path / "gate"}) as events:
            first = next(events)
            run("ip link set far down", *far)  # Neither end is told.
            (tmp_path / "gate").touch()
            eventually(lambda: failures, 10)
            if stage_notices:
                host.wait_for("the orchestrator has gone")
            run("ip link set far up", *far)
            *rest, result = events
        assert "".join(e.text for e in [first, *rest] if isinstance(e, TextDelta)) == word
        assert "silent for its heartbeat_timeout of 1 s" in str(failures[0].error)
        assert result["f"].value == pid and omni.rpc("f", "jobs") == [0]


def test_a_picture_is_the_same_after_a_cut_link(far, tmp_path):
    painter = Painter("sd", tmp_path / "model")
    stage = painter.stage({}, address=ADDRESS, heartbeat_timeout=1, max_batch_size=1)
    del stage["rows_per_step"]  # A stage that never merges requests has less to warm up.
    request = painter.family.request(0, num_inference_steps=50)
    with (
        hosting(tmp_path, {"p": stage}, listen=ADDRESS, prefix=far),
        SyncOrchestrator({"stages": {"p": stage}}) as omni,
        omni.stream(request.inputs, seed=request.seed, params=request.params) as events,
    ):
        next(event for event in events if isinstance(event, Progress))
        run("ip link set far down", *far)
        eventually(lambda: omni.health()["p"][0].restarts, 15)
        run("ip link set far up", *far)
        *_, result = events
    painter.check_one(request, result)


def test_a_value_that_takes_longer_than_a_heartbeat_to_cross_breaks_nothing(far, tmp_path):
    run("tc qdisc add dev near root tbf rate 128mbit burst 64kb latency 50ms")
    stage, array = step("double", address=ADDRESS, heartbeat_timeout=1), np.arange(2**22)  # 2 s
    with (
        hosting(tmp_path, {"f": stage}, listen=ADDRESS, prefix=far),
        SyncOrchestrator({"stages": {"f": stage}}) as omni,
    ):
        assert np.array_equal(omni.generate({"array": array})["f"].value, 2 * array)
        assert omni.health()["f"][0].restarts == 0
