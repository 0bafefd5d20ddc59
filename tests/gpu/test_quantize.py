"""The quantizations that only a GPU runs."""

import diffusers
import pytest
import torch

from tests.support import together
from tests.support.diffusion_loading import painter
from tests.support.quantize import NF4, check_merged, linear_weights, quantized, torchao
from tests.support.text_models import asking, prompt_of, serving, tiny

pytestmark = pytest.mark.cuda


def test_bitsandbytes_quantizes_a_transformer_whose_checkpoint_then_loads(tmp_path):
    pytest.importorskip("bitsandbytes")
    pipe = quantized("cuda", transformer=diffusers.BitsAndBytesConfig(**NF4))
    pipe.save_pretrained(tmp_path)
    choice = {"transformer": {"backend": "bitsandbytes", **NF4}}
    saved = check_merged(pipe, quantization=choice, device="cuda", within=2)
    assert saved == check_merged(pipe, tmp_path, device="cuda", within=2)
    count = sum(weight.numel() for weight in linear_weights(painter().transformer))
    assert 3.4 * count < saved < 3.5 * count


@pytest.mark.parametrize("kind", ["int8", "int4", "fp8"])
def test_a_quantized_writer_is_packed_and_smaller(kind, tmp_path):
    pytest.importorskip("torchao")
    model = tiny(hidden_size=1024, intermediate_size=1024, num_attention_heads=16)
    with serving(model, tmp_path, device="cuda", dtype="bfloat16", quantization=kind) as omni:
        (replica,) = omni.health()["w"]
        results = together(omni, [asking(prompt_of(9, seed), 8) for seed in range(3)])
    assert replica.mode == "packed", replica.reason  # So it equals stock on the same weights.
    assert replica.ranks[0].weight_bytes < 1.2 * model.num_parameters()
    assert results[0].stats["w"].largest_batch == 3


def test_fp8_activations_merge_steps_with_a_scale_for_each_row():
    if torch.cuda.get_device_capability() < (8, 9):
        pytest.skip("needs a GPU with float8 arithmetic")
    name = "Float8DynamicActivationFloat8WeightConfig"
    library = pytest.importorskip("torchao.quantization")
    pipe = painter(dtype=torch.bfloat16).to("cuda")
    library.quantize_(pipe.transformer, torchao(name, granularity=library.PerRow()).quant_type)
    choice = {"transformer": {"backend": "torchao", "quant_type": name, "granularity": "PerRow"}}
    assert check_merged(pipe, quantization=choice, device="cuda", dtype="bfloat16", within=24) > 0
