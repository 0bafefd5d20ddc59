"""Runs the cases that need a network of their own, each file in a namespace with only loopback."""

import shutil
import subprocess
import sys

import pytest

from benchmarks.peers.isolation import UNSHARE, isolated
from tests.support import ROOT


@pytest.mark.system
@pytest.mark.timeout(900)
@pytest.mark.parametrize("cases", ["across_namespaces.py", "on_ray.py"])
def test_in_a_network_of_their_own(cases):
    if not shutil.which("unshare") or subprocess.run([*UNSHARE, "ip", "link"]).returncode:
        pytest.skip("needs iproute2, and the right to make a network namespace")
    assert (
        isolated([sys.executable, "-m", "pytest", f"tests/stages/launch/remote/{cases}"], cwd=ROOT)
        == 0
    )
