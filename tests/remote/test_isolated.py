"""Runs the cases that need a network of their own, each file in a namespace with only loopback."""

import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from tests.support import ROOT

# The namespace of processes ends whatever the cases leave behind.
ISOLATED = ["unshare", "--net", "--pid", "--fork", "--kill-child", "--mount-proc"]
ISOLATED += ["--map-root-user"] * (os.geteuid() != 0)


@pytest.mark.system
@pytest.mark.timeout(900)
@pytest.mark.parametrize("cases", ["across_namespaces.py", "on_ray.py"])
def test_in_a_network_of_their_own(cases):
    if not shutil.which("unshare") or subprocess.run([*ISOLATED, "ip", "link"]).returncode:
        pytest.skip("needs iproute2, and the right to make a network namespace")
    with tempfile.TemporaryDirectory(dir="/tmp") as home:  # Ray's sockets need a short path
        Path(home, "ray_bootstrap_config.yaml").write_text("{}")
        env = {name: value for name, value in os.environ.items() if not name.startswith("RAY_")} | {
            "HOME": home,
            "RAY_TMPDIR": home,
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
        }
        inner = [sys.executable, "-m", "pytest", f"--basetemp={home}/t", f"tests/remote/{cases}"]
        script = 'ip link set lo up && "$@"; exit'  # the shell stays, to reap orphans
        done = subprocess.run([*ISOLATED, "sh", "-c", script, "-", *inner], cwd=ROOT, env=env)
    assert done.returncode == 0
