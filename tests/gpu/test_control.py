"""Sleep, new weights and profiling, on the device."""

import gc

import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.gpu.support import SCENES, Writer, painter, serve
from tests.support import distance


def picture(omni):
    return omni.generate(SCENES[0], seed=1)["p"].images[0]


@pytest.mark.parametrize("level", [1, 2])
def test_sleep_frees_the_device_and_changes_no_picture(device, level):
    with painter(device, max_batch_size=1, rows_per_step=None) as omni:
        before, weights = picture(omni), omni.health()["p"][0].ranks[0].weight_bytes
        gc.collect()  # or earlier tests' tensors would count as freed
        awake = torch.cuda.memory_allocated()
        (ack,) = omni.sleep("p", level)
        if device == "cuda":
            assert awake - torch.cuda.memory_allocated() >= weights
            assert ack.freed_bytes > 0
        omni.wake_up("p")
        assert distance(picture(omni), before) <= 1


def test_a_writer_equals_stock_after_sleep_and_after_new_weights(device, tmp_path):
    """Both move or replace tensors whose addresses a CUDA graph has recorded."""
    writer, file = Writer("Qwen3", tmp_path), tmp_path / "model.safetensors"
    with serve("text", tmp_path, device, dtype="float32") as omni:
        rounds = [writer.write(omni)]
        for level in (1, 2):
            omni.sleep("p", level)
            omni.wake_up("p")
            rounds.append(writer.write(omni))
        weights = {name: weight.clone() for name, weight in load_file(file).items()}
        negated = {name: -weight for name, weight in weights.items() if "v_proj" in name}
        omni.update_weights("p", negated)
        updated = writer.write(omni)
    for results in rounds:
        writer.check(results, device, "float32")
    assert updated[1]["p"].token_ids != rounds[0][1]["p"].token_ids
    save_file(weights | negated, file)
    writer.check(updated, device, "float32")


@pytest.mark.cuda
def test_cudas_profiler_starts_and_stops_around_marked_steps(monkeypatch):
    marks, stock = [], torch.cuda.nvtx.range
    monkeypatch.setattr(torch.cuda.nvtx, "range", lambda name: marks.append(name) or stock(name))
    with painter("cuda") as omni:
        omni.start_profile("p", profiler="cuda")
        picture(omni)
        assert omni.stop_profile("p") == [None]
    assert marks[0] == "step 1 (batch of 1)"
