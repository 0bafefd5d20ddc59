"""Each parallel mode over NCCL. tests/workers runs the same modes on a CPU, over gloo."""

import pytest
import torch

from tests.gpu.support import Writer, serve
from tests.support.ranks import Painter

pytestmark = [
    pytest.mark.cuda,
    pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs"),
]
EXACT = {"dtype": "float32", "env": {"NVIDIA_TF32_OVERRIDE": 0}}


def test_tensor_and_expert_ranks_equal_stock(device, tmp_path):
    writer, parallel = Writer("Qwen3Moe", tmp_path), {"tensor": 2, "expert": 2}
    with serve("text", tmp_path, device, parallel=parallel, inline=False, **EXACT) as omni:
        writer.check(writer.write(omni), device, "float32")


@pytest.mark.parametrize("mode", ["data", "ulysses", "ring", "tensor", "pipeline", "hsdp"])
def test_diffusion_ranks_equal_stock(device, mode, tmp_path):
    painter = Painter("flux", tmp_path)
    with painter.serve({mode: 2}, device=device, **EXACT) as omni:
        painter.check(omni, height=12, width=20)  # 15 tokens, which two ranks share unevenly
