"""Each stage's profiler."""

import re

import pytest
import torch

from omnistage import InvalidRequest, SyncOrchestrator
from tests.support import one, together
from tests.support.painter import UNBATCHED, painter, picture
from tests.support.text import SMALL_VOCAB, save_tiny
from tests.support.text_lora import tokens, writer
from tests.support.traces import events, inside


def steps(path):
    return [each for each in events(path, ph="X") if re.match(r"step \d+ \(", each["name"])]


def test_a_writers_trace_marks_each_step_around_its_operators(tmp_path):
    with writer(save_tiny("Qwen3", tmp_path / "model", vocab_size=SMALL_VOCAB)) as omni:
        tokens(omni)
        omni.start_profile("w", tmp_path / "new" / "folder", record_shapes=True)
        with pytest.raises(InvalidRequest, match="running already"):
            omni.start_profile("w", tmp_path)
        tokens(omni)
        (path,) = omni.stop_profile("w")
        with pytest.raises(InvalidRequest, match="no profile is running"):
            omni.stop_profile("w")
    assert path.parent == tmp_path / "new" / "folder" and path.name.startswith("w-replica0-rank0-")
    marks, lookups = steps(path), events(path, name="aten::embedding")
    assert sorted(mark["name"] for mark in marks) == sorted(
        f"step {n} (batch of 1)" for n in range(1, 11)
    )
    assert [sum(inside(lookup, mark) for lookup in lookups) for mark in marks] == [1] * 10
    assert "Input Dims" in lookups[0]["args"]


def test_a_painters_profile_changes_no_picture_and_each_gets_a_file_of_its_own(tmp_path):
    with painter(**UNBATCHED) as omni:
        before = picture(omni)
        for _ in range(2):
            omni.rpc("p", "start_profile", tmp_path)
            assert picture(omni) == before
            (path,) = omni.stop_profile("p")
            assert len(steps(path)) >= 4 and events(path, name="aten::conv2d")
        for options, told in [
            ({"profiler": "nsight"}, "unknown profiler"),
            ({"profiler": "cuda", "with_stack": True}, "with_stack: has no effect"),
            ({"folder": path}, "folder: .*exists"),
            *[({"profiler": "cuda"}, "needs a GPU")] * (not torch.cuda.is_available()),
        ]:
            with pytest.raises(InvalidRequest, match=told):
                omni.start_profile("p", **options)
    assert len(list(tmp_path.iterdir())) == 2


@pytest.mark.preloaded_torch
def test_each_replica_writes_its_own_trace_also_when_the_pipeline_closes(tmp_path):
    with SyncOrchestrator(one("echo", replicas=2)) as omni:
        omni.start_profile("f", tmp_path)
        together(omni, ["a"] * 6)
    files = sorted(tmp_path.iterdir())
    assert [file.name[:16] for file in files] == ["f-replica0-rank0", "f-replica1-rank0"]
    assert sum(len(steps(file)) for file in files) == 6
