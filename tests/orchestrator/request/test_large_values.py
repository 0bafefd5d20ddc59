"""Large values go from stage to stage without being resolved or copied in between."""

import gc
import os
import signal
import subprocess
import sys

import pytest

from benchmarks.chaos import census
from omnistage import StageError, SyncOrchestrator
from omnistage.transport.values import references
from omnistage.transport.values.shared_memory import MAX_SEGMENTS
from tests.support import ROOT, eventually, gone, pids, together
from tests.support import edge_step as step

MIB = 2**20
READS = {"value": "make.value"}
SCRIPT = """
import resource, sys
from omnistage import SyncOrchestrator
from tests.support import edge_step as step

stages = {"make": step("make"), "sum": step("total", inputs={"value": "make.value"})}
with SyncOrchestrator({"stages": stages, "outputs": ["sum"]}) as omni:
    for kind in ("tensor", "array", "image"):
        for mib in (0.125, 256 if kind != "image" else 64):
            assert omni.generate({"kind": kind, "mib": mib})["sum"].value == mib * 2**20
    peak = next(line for line in open("/proc/self/status") if line.startswith("VmHWM"))
    print("torch" in sys.modules, "memfd" in open("/proc/self/maps").read(), peak.split()[1])
"""


@pytest.mark.system
def test_the_orchestrator_neither_maps_nor_decodes_what_passes_through():
    output = subprocess.check_output([sys.executable, "-c", SCRIPT], cwd=ROOT, text=True)
    has_torch, has_mapped, peak_kib = output.split()
    assert (has_torch, has_mapped) == ("False", "False") and int(peak_kib) < 128 * 1024


def test_a_reader_that_writes_spoils_nothing_for_others_the_caller_or_its_own_retry(tmp_path):
    stages = {
        "make": step("make"),
        "first": step("total", inputs=READS, defaults={"spoil": True, "crash": tmp_path / "once"}),
        "second": step("total", inputs=READS, when="first.value"),
    }
    with SyncOrchestrator({"stages": stages}) as omni:
        results = [omni.generate({"kind": "array", "mib": 1, "fill": n}) for n in range(1, 20)]
    for fill, result in enumerate(results, 1):
        assert result["first"].value == result["second"].value == fill * MIB
        assert result["make"].value.sum() == fill * MIB


def test_a_value_outlives_the_stage_that_made_it(tmp_path):
    gate = tmp_path / "gate"
    stages = {
        "make": step("make"),
        "wait": step("total", inputs=READS, defaults={"wait": gate}),
        "sum": step("total", inputs=READS, when="wait.value"),
    }
    omni = SyncOrchestrator({"stages": stages, "outputs": ["sum"]})
    with omni, omni.generate_many([{"kind": "array", "mib": 1}]) as outcomes:
        eventually((tmp_path / "gate.entered").exists)
        (pid,) = pids(omni, "make")
        os.kill(pid, signal.SIGKILL)
        eventually(lambda: gone(pid))
        gate.touch()
        assert next(outcomes)[1]["sum"].value == MIB
        assert omni.health()["sum"][0].restarts == 0


def test_segments_come_back_and_more_values_than_segments_still_arrive():
    def segments(pid):
        links = (f"/proc/{pid}/fd/{fd}" for fd in os.listdir(f"/proc/{pid}/fd"))
        return len({os.stat(link).st_ino for link in links if "memfd" in os.path.realpath(link)})

    stages = {"make": step("make"), "sum": step("total", inputs=READS)}
    gc.collect()
    before = len(references._alive)
    with SyncOrchestrator({"stages": stages, "outputs": ["sum"]}) as omni:
        for _ in range(50):
            omni.generate({"kind": "array", "mib": 1})
        assert 1 <= segments(pids(omni, "make")[0]) <= 4
        eventually(lambda: len(references._alive) - before <= 2)
        fills = [n % 200 for n in range(MAX_SEGMENTS + 50)]
        requests = [{"kind": "array", "mib": 0.25, "fill": fill} for fill in fills]
        held = [omni.generate(request, outputs=["make", "sum"]) for request in requests]
        for results in (held, together(omni, requests)):
            assert [result["sum"].value for result in results] == [f * MIB // 4 for f in fills]
        assert [result["make"].value[0] for result in held] == fills


def test_an_output_that_cannot_be_mapped_fails_its_request_alone(monkeypatch):
    def refuse(loan):
        raise OSError(24, "Too many open files")

    request = {"kind": "array", "mib": 1}
    stages = {"make": step("make"), "sum": step("total", inputs=READS)}
    with SyncOrchestrator({"stages": stages}) as omni:
        monkeypatch.setattr(references, "private_view", refuse)
        with pytest.raises(StageError, match="Too many open files"):
            omni.generate(request)
        with pytest.raises(StageError, match="Too many"), omni.stream(request) as events:
            next(events)
        assert omni.generate(request, outputs=["sum"])["sum"].value == MIB


@pytest.mark.real_processes
def test_a_dead_stages_segment_lasts_only_as_long_as_a_value_in_it():
    stages = {"make": step("make"), "sum": step("total", inputs=READS)}
    before = census.take()
    with SyncOrchestrator({"stages": stages}) as omni:
        result = omni.generate({"kind": "array", "mib": 1})
        omni.restart("make")
        omni.rpc("sum", "jobs")  # its answer brings the segment back
        assert census.take().orphans == before.orphans + 1
        del result
        eventually(lambda: omni.rpc("sum", "jobs") and census.take().orphans == before.orphans)
