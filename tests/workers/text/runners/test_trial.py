"""The trial at load lets honest models share steps, and catches planted faults in any dtype."""

import pytest
import torch

from omnistage.workers.model.packed import attention
from omnistage.workers.text.runners import padded
from omnistage.workers.text.runners.probe import Unservable, probe_packed, probe_padded
from tests.support.text_models import tiny

DTYPES = pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
HONEST = attention.attention


def mixed_rows(*args, **arguments):
    return HONEST(*args, **arguments).roll(1, 0)


def lost_key(query, key, value, mask, **arguments):
    if len(query) > 1:  # only where requests decode together
        mask = mask.index_fill(-1, torch.tensor([1], device=mask.device), -torch.inf)
    return HONEST(query, key, value, mask, **arguments)


def wrong_scale(query, key, value, mask, scaling, **arguments):
    return HONEST(query, key, value, mask, scaling=1.2 * scaling, **arguments)


@DTYPES
@pytest.mark.parametrize("kind", ["llama", "mixtral"])
def test_a_packed_forward_passes_only_without_a_fault(kind, dtype, device, monkeypatch):
    model = tiny(kind).to(device, dtype)
    assert probe_packed(model, 100).logits == 64
    for fault in (mixed_rows, lost_key, wrong_scale):
        monkeypatch.setattr(attention, "attention", fault)
        with pytest.raises(Unservable, match="differs from a stock one"):
            probe_packed(model, 100)


@DTYPES
def test_a_padded_forward_passes_only_if_its_padding_is_masked(dtype, device, monkeypatch):
    model, mask = tiny("t5").to(device, dtype), padded._mask
    assert probe_padded(model)
    monkeypatch.setattr(padded, "_mask", lambda *args: torch.ones_like(mask(*args)))
    with pytest.raises(Unservable, match="differs from a stock one"):
        probe_padded(model)
