"""The trials at load let honest models share steps, and catch planted faults in any dtype."""

import pytest
import torch

from omnistage.workers.model.merged.stack import Stack
from omnistage.workers.model.packed import attention
from omnistage.workers.text.runners.merged_probe import probe_merged
from omnistage.workers.text.runners.packed_probe import probe_packed
from omnistage.workers.text.runners.trial import Unservable
from tests.support.text_models import tiny

DTYPES = pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
HONEST = attention.attention


def mixed_rows(*args):
    return HONEST(*args).roll(1, 0)


def lost_key(query, key, value, mask, scoring):
    if len(mask) > 1:  # only where requests decode together
        mask = mask.index_fill(-1, torch.tensor([1], device=mask.device), -torch.inf)
    return HONEST(query, key, value, mask, scoring)


def wrong_scale(query, key, value, mask, scoring):
    return HONEST(query, key, value, mask, scoring._replace(scale=1.2 * scoring.scale))


def shared_layers(model):
    """Return how many layers a model's calls share whole."""
    runner, overlaps = probe_merged(model, 100)
    assert overlaps
    return len(runner.merger.stackable.keys() & runner.merger.layers)


@DTYPES
@pytest.mark.parametrize("kind", ["llama", "mixtral"])
def test_a_packed_forward_passes_only_without_a_fault(kind, dtype, device, monkeypatch):
    model = tiny(kind).to(device, dtype)
    assert probe_packed(model, 100).logits == 64
    monkeypatch.setattr(attention, "library", lambda: None)
    monkeypatch.setattr(attention, "_flash", lambda *_: 1 / 0)
    for fault in (mixed_rows, lost_key, wrong_scale):
        monkeypatch.setattr(attention, "attention", fault)
        with pytest.raises(Unservable, match="differs from a stock one"):
            probe_packed(model, 100)


@DTYPES
def test_layers_are_stacked_only_if_their_padding_is_masked(dtype, device, monkeypatch):
    model, honest = tiny().to(device, dtype), Stack._concatenated
    model.set_attn_implementation("eager")  # With sdpa, nothing is padded.
    assert shared_layers(model) == 2

    def unmasked(*args, **kwargs):
        whole = honest(*args, **kwargs)
        return whole.masked_fill(whole == torch.finfo(dtype).min, 0) if whole.ndim == 4 else whole

    monkeypatch.setattr(Stack, "_concatenated", unmasked)
    assert shared_layers(model) == 0


def test_rope_that_changes_at_a_late_position_rules_out_packing_and_chunks():
    rope = {"rope_type": "longrope", "original_max_position_embeddings": 4096, "rope_theta": 1e4}
    rope |= {"short_factor": [1.0] * 4, "long_factor": [4.0] * 4}
    model = tiny(rope_parameters=rope, max_position_embeddings=8192)
    assert probe_packed(model, 4096)
    with pytest.raises(Unservable, match="at late positions"):
        probe_packed(model, 8192)
    assert probe_merged(model, 4096)[0].chunks
    assert not probe_merged(model, 8192)[0].chunks


def test_attention_that_reads_the_caches_length_is_not_packed():
    """Llama 4's attention temperature is 1 below 8,192 tokens."""
    layers = {"layer_types": ["full_attention"] * 2, "no_rope_layers": [0, 1], "head_dim": 8}
    model = tiny("llama4_text", **layers, intermediate_size_mlp=32, num_local_experts=2)
    with pytest.raises(Unservable, match="reads the cache's length"):
        probe_packed(model, 10_000)


def test_a_layer_that_goes_another_way_beside_a_long_request_is_not_stacked():
    """Doge attends to only some keys once there are more than 2,048."""
    model = tiny("doge", max_position_embeddings=4096)
    for max_length, stacked in ((2000, True), (4096, False)):
        merger = probe_merged(model, max_length)[0].merger
        assert (model.model.layers[0] in merger.stackable) == stacked
    assert model.model.layers[0].mlp in merger.stackable
