"""The variables of a stage's process have their effect on the libraries that it loads."""

import os
import re
import subprocess
import sys

import pytest

from omnistage.stages.launch.environment import environment
from omnistage.stages.types.function import FunctionOptions


@pytest.mark.skipif(sys.platform != "linux", reason="torch has GNU's OpenMP only there")
@pytest.mark.parametrize(
    ("inherited", "own", "spins"),
    [
        ({}, {}, 10_000),
        ({"OMP_WAIT_POLICY": "passive"}, {}, 0),
        ({}, {"GOMP_SPINCOUNT": 7}, 7),
    ],
)
def test_torch_spins_briefly_unless_the_user_chose_how_it_waits(monkeypatch, inherited, own, spins):
    for name in ("GOMP_SPINCOUNT", "OMP_WAIT_POLICY"):
        monkeypatch.delenv(name, raising=False)
    for name, value in (inherited | {"OMP_DISPLAY_ENV": "verbose"}).items():
        monkeypatch.setenv(name, value)
    env = os.environ | environment(FunctionOptions(call="a:b", env=own))
    ran = subprocess.run([sys.executable, "-c", "import torch"], env=env, capture_output=True)
    assert set(re.findall(rb"GOMP_SPINCOUNT = '(\d+)'", ran.stderr)) == {b"%d" % spins}
