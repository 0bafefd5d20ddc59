"""A very short soak, and how a soak judges its samples. `make soak` is the long one."""

import ast
import subprocess
import sys

import pytest

from benchmarks.soak.growth import Usage, grown
from tests.support import ROOT

# The run has a process to itself, since it finds the stages among the server's children.
SCRIPT = """
import asyncio
from benchmarks.soak.run import KINDS, SoakRun
soak = SoakRun(seed=1)
asyncio.run(soak.run(seconds=4, rate=50, rounds=2))
descriptors = [{name: each.descriptors for name, each in s.items()} for s in soak.samples]
print((soak.faults, {kind: soak.counts[kind] for kind in KINDS}, descriptors))
"""


@pytest.mark.system
@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_each_kind_of_client_gets_right_answers_and_leaves_no_descriptor():
    output = subprocess.check_output([sys.executable, "-c", SCRIPT], cwd=ROOT, text=True)
    faults, counts, (first, last) = ast.literal_eval(output)
    assert faults == []
    assert sum(counts.values()) == 200 and all(counts.values())
    assert first == last and len(first) == 9  # Memory takes longer than this to settle.


@pytest.mark.parametrize(
    ("last", "faults"),
    [
        (Usage(1, 107, 20, 9), []),
        (Usage(1, 109, 20, 9), ["server: mb grew from 100 to 109"]),
        (Usage(1, 100, 21, 9), ["server: descriptors grew from 20 to 21"]),
        (Usage(1, 100, 20, 50), ["server: threads grew from 9 to 50"]),
        (Usage(2, 100, 20, 9), ["server was restarted"]),
    ],
)
def test_only_growth_after_the_warm_up_is_a_fault(last, faults):
    usages = [Usage(1, 50, 10, 5), *[Usage(1, 100, 20, 9)] * 4, last]
    assert grown([{"server": usage} for usage in usages]) == faults
