"""The short chaos runs; `make chaos` is the long one. Each has a process to itself, to count in."""

import ast
import subprocess
import sys

import pytest

from tests.support import ROOT

pytestmark = [pytest.mark.system, pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")]
SCRIPT = """
import asyncio
from benchmarks.chaos.graphs import GRAPHS
from benchmarks.chaos.run import ChaosRun, leaks
chaos = ChaosRun(GRAPHS[{graph!r}](), seed=1)
asyncio.run(chaos.run({requests}, {kills}, rounds=2))
print((chaos.faults + leaks(chaos.censuses), dict(chaos.counts)))
"""


@pytest.mark.parametrize(
    ("graph", "requests", "kills"),
    [("features", 300, 6), ("functions", 1500, 10), ("streams", 1000, 10), ("quickstart", 120, 4)],
)
@pytest.mark.timeout(600)
def test_under_chaos_every_request_ends_once_with_the_calm_runs_result(graph, requests, kills):
    script = SCRIPT.format(graph=graph, requests=requests, kills=kills)
    output = subprocess.check_output([sys.executable, "-c", script], cwd=ROOT, text=True)
    faults, counts = ast.literal_eval(output)
    assert faults == []
    assert counts["deaths"] == counts["SIGKILL"] + counts["SIGSTOP"] == kills + 2
    assert counts["requests in a replica that died"] > 0
    assert counts["results compared"] > 0.7 * requests
    # With so few signals, one stage's replicas may have been idle at each of theirs.
    assert [name for name, count in counts.items() if not count and "replica of" not in name] == []
