"""Recovery from the device's own errors. tests/workers/runtime injects them on a CPU."""

import pytest
import torch
from diffusers import FluxTransformer2DModel

from omnistage import Request, StageDied, SyncOrchestrator
from tests.gpu.support import SCENES, all_results, largest_batch, painter
from tests.support import distance, one

pytestmark = pytest.mark.cuda


def test_a_step_that_runs_out_of_gpu_memory_is_halved(monkeypatch):
    def forward(self, hidden_states, **arguments):
        if len(hidden_states) > 2:
            torch.empty(2**42, device="cuda")
        return stock(self, hidden_states, **arguments)

    stock, requests = FluxTransformer2DModel.forward, [Request(SCENES[0], i) for i in range(4)]
    with painter("cuda", dtype="float32") as omni:
        calm = all_results(omni, requests)
        monkeypatch.setattr(FluxTransformer2DModel, "forward", forward)
        results = all_results(omni, requests)
        allocations_failed = torch.cuda.memory_stats()["num_ooms"]
    assert largest_batch(calm) == 4 and allocations_failed
    for result, expected in zip(results, calm, strict=True):
        assert distance(result["p"].images[0], expected["p"].images[0]) <= 1


def test_a_device_side_assert_fails_its_request_and_a_new_process_serves_the_next():
    with SyncOrchestrator(one("index_on_gpu", retries=0)) as omni:
        with pytest.raises(StageDied, match="device-side assert"):
            omni.generate({"index": 99})
        assert omni.generate({"index": 2})["f"].value == 2
        assert omni.health()["f"][0].restarts == 1
