"""Runs the cases that need a network of their own, each file in a namespace with only loopback."""

import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from benchmarks.peers.isolation import UNSHARE, isolated
from tests.support import ROOT


@pytest.mark.system
@pytest.mark.timeout(900)
def test_in_networks_of_their_own():
    def run(cases):
        command = [sys.executable, "-m", "pytest", f"tests/stages/launch/remote/{cases}"]
        return isolated([*command, "-p", "no:cacheprovider"], cwd=ROOT)

    if not shutil.which("unshare") or subprocess.run([*UNSHARE, "ip", "link"]).returncode:
        pytest.skip("needs iproute2, and the right to make a network namespace")
    with ThreadPoolExecutor() as pool:  # Side by side, because both spend much time waiting.
        assert list(pool.map(run, ["across_namespaces.py", "on_ray.py"])) == [0, 0]
