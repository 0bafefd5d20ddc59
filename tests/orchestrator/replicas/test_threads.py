"""Busy stages share the CPU threads."""

import pytest
import torch

from omnistage import SyncOrchestrator
from omnistage.orchestrator.replicas import threads
from omnistage.stages.types.function import FunctionOptions
from tests.support import eventually, function

pytestmark = pytest.mark.preloaded_torch


@pytest.fixture
def omni(monkeypatch):
    """Two stages on four cores. A call waits for the file `gate`, and returns its threads."""
    monkeypatch.setenv("OMP_NUM_THREADS", "4")
    stages = {"free": function("Threaded"), "fixed": function("Threaded", threads=3)}
    with SyncOrchestrator({"stages": stages}) as omni:
        yield omni


def backlog(omni, gate, count):
    """The free stage's threads for each of `count` requests that it has all at once."""
    with omni.generate_many([{"gate": str(gate)}] * count, outputs=["free"]) as outcomes:
        eventually(lambda: omni.health()["free"][0].in_flight == count)
        gate.touch()
        return [result["free"].value for _, result in sorted(outcomes)]


def test_a_busy_stage_with_fixed_threads_leaves_the_others_the_rest(omni, tmp_path):
    gate = tmp_path / "gate"
    assert backlog(omni, tmp_path / "before", 1) == [4]
    with omni.generate_many([{"gate": str(gate)}], outputs=["fixed"]) as outcomes:
        eventually(lambda: omni.health()["fixed"][0].in_flight == 1)
        assert backlog(omni, tmp_path / "beside", 1) == [1]
        gate.touch()
        assert next(outcomes)[1]["fixed"].value == 3
    assert backlog(omni, tmp_path / "after", 1) == [4]


def test_the_step_after_an_ending_leaves_room_while_others_have_needed_it(omni, tmp_path):
    gate = tmp_path / "gate"
    assert backlog(omni, tmp_path / "before", 4) == [4, 4, 4, 4]
    with omni.generate_many([{"gate": str(gate)}], outputs=["fixed"]) as outcomes:
        eventually(lambda: omni.health()["fixed"][0].in_flight == 1)
        assert backlog(omni, tmp_path / "beside", 4) == [1, 1, 1, 1]
        gate.touch()
        next(outcomes)
    assert backlog(omni, tmp_path / "alone", 1) == [4]
    assert backlog(omni, tmp_path / "after", 6) == [4, 1, 1, 4, 4, 4]


@pytest.mark.parametrize(("inline", "expected"), [(True, 3), (False, 8)])
def test_only_inline_stages_keep_to_the_callers_threads(monkeypatch, inline, expected):
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    monkeypatch.setattr(threads, "usable_cpus", lambda: 8)
    monkeypatch.setattr(threads, "_callers_threads", threads._callers_threads.__wrapped__)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 3)
    given = []
    shares = threads.ThreadShares()
    shares.add(FunctionOptions(call="a:b", inline=inline))
    shares.set_busy(given.append, True)
    assert given == [expected]
