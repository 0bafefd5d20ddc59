"""Prepacked layers compute what the stock ones do, in whichever width their weights are kept."""

import platform

import pytest
import torch

from omnistage.workers.model import linear


@pytest.mark.skipif(platform.machine() != "x86_64", reason="only x86 is prepacked")
@pytest.mark.parametrize(
    ("weights", "narrow"),
    [
        (lambda w: w.bfloat16().float(), True),
        (lambda w: w.half().float(), True),
        (lambda w: w, False),
        (lambda w: (w * 2**20).bfloat16().float(), False),  # beyond float16's range
        (lambda w: (w * 2**-20).bfloat16().float(), False),
        (lambda w: torch.cat([w[:-1], w[-1:] * 2**-20]).bfloat16().float(), False),
    ],
)
@pytest.mark.parametrize("compiler", [True, False])
@torch.inference_mode()
def test_only_weights_that_lose_nothing_are_kept_in_16_bits(weights, narrow, compiler, monkeypatch):
    if not compiler:
        monkeypatch.setattr(linear, "library", lambda: None)
    torch.manual_seed(0)
    weight, rows = weights(torch.randn(1100, 256)), torch.randn(1, 7, 256)
    bias = torch.randn(1100) * weight.abs().mean(1)
    assert linear._fits_half(weight) == narrow
    exact = torch.nn.functional.linear(rows.double(), weight.double(), bias.double())
    error = (linear._packed(weight, bias)(rows) - exact).abs() / weight.norm(dim=1)
    assert error.max() < 1e-5  # 16-bit arithmetic, or a rounded weight, would be off by 1e-3
