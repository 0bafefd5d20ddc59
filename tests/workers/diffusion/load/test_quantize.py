"""Quantized stages, against the stock pipeline quantized by diffusers' own loaders."""

import shutil
import sys

import diffusers
import pytest
import torch
import transformers
from diffusers import FluxTransformer2DModel, PipelineQuantizationConfig
from safetensors.torch import load_file

from omnistage import ConfigError, SyncOrchestrator
from omnistage.orchestrator.config.schema import load_config
from omnistage.workers.diffusion.load.dtypes import checkpoint_dtype
from tests.support import PAINTER, distance
from tests.support.diffusion_loading import (
    SMALL,
    TRANSFORMER,
    drawn,
    edit_json,
    painter,
    refusal,
    served,
    stage,
)
from tests.support.quantize import NF4, check_merged, linear_weights, quantized, torchao

LATENT = SMALL | {"output_type": "latent"}


@pytest.mark.parametrize(
    ("short", "name"),
    [
        ("int8", "Int8WeightOnlyConfig"),
        pytest.param("fp8", "Float8WeightOnlyConfig", marks=pytest.mark.system),
    ],
)
def test_int8_and_fp8_merge_steps_and_take_a_byte_a_weight(short, name, device):
    pipe = quantized(device, transformer=torchao(name), text_encoder=torchao(name, transformers))
    choices = {"transformer": short, "text_encoder": short}
    saved = check_merged(pipe, quantization=choices, device=device)
    count = sum(w.numel() for name in choices for w in linear_weights(getattr(pipe, name)))
    assert 2.9 * count < saved < 3 * count


def test_a_torchao_config_quantizes_the_layers_that_diffusers_would():
    name, spared = "Int8DynamicActivationInt8WeightConfig", ["proj_out", "transformer_blocks.1"]
    encoder = torchao("Int8WeightOnlyConfig", transformers)
    pipe = quantized(transformer=torchao(name, spared=list(spared)), text_encoder_2=encoder)
    expected = drawn(pipe, LATENT)
    choice = {"backend": "torchao", "quant_type": name, "modules_to_not_convert": spared}
    output, _ = served(ask=LATENT, quantization={"transformer": choice, "text_encoder_2": "int8"})
    assert torch.equal(output.images[0], expected)
    assert not torch.equal(expected, drawn(painter(), LATENT))


def test_dummy_weights_are_quantized_too():
    pytest.importorskip("torchao")
    options = {"quantization": {"transformer": "int8"}}
    (_, dummy), (_, real) = served(load_format="dummy", **options), served(**options)
    assert dummy.ranks[0].weight_bytes == real.ranks[0].weight_bytes < TRANSFORMER.stat().st_size


def test_a_checkpoint_quantized_by_torchao_loads_as_it_is(tmp_path, device):
    pipe = quantized(transformer=torchao("Int8WeightOnlyConfig"))
    pipe.save_pretrained(tmp_path)
    output, replica = served(tmp_path, device=device)
    assert distance(output.images[0], drawn(pipe.to(device))) <= 1
    on_disk = sum(file.stat().st_size for file in tmp_path.glob("*/*.safetensors"))
    assert 0.95 * on_disk < replica.ranks[0].weight_bytes < on_disk
    assert "already quantized" in refusal(tmp_path, quantization={"transformer": "fp8"})


def test_packed_weights_and_their_scales_do_not_decide_the_dtype(tmp_path):
    pipe = quantized(dtype=torch.float16, transformer=torchao("Float8WeightOnlyConfig"))
    pipe.transformer.save_pretrained(tmp_path)
    assert checkpoint_dtype(tmp_path, None) == torch.float16


@pytest.mark.system
def test_a_gguf_transformer_stays_packed_and_merges_steps(tmp_path, device):
    gguf = pytest.importorskip("gguf")
    file, q8 = str(tmp_path / "transformer.gguf"), gguf.GGMLQuantizationType.Q8_0
    writer = gguf.GGUFWriter(file, "flux")
    for name, weight in load_file(TRANSFORMER).items():
        if weight.ndim == 2:
            writer.add_tensor(name, gguf.quantize(weight.float().numpy(), q8), raw_dtype=q8)
        else:
            writer.add_tensor(name, weight.float().numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    transformer = FluxTransformer2DModel.from_single_file(
        file,
        config=str(PAINTER / "transformer"),
        quantization_config=diffusers.GGUFQuantizationConfig(torch.float32),
        dtype=torch.float32,
    )
    pipe = painter(transformer=transformer).to(device)
    saved = check_merged(pipe, components={"transformer": {"model": file}}, device=device)
    count = sum(weight.numel() for weight in linear_weights(painter().transformer))
    assert saved == count * (4 - 34 / 32)  # a block of 32 weights has a two-byte scale


@pytest.mark.system
def test_bitsandbytes_quantizes_a_text_encoder_whose_checkpoint_then_loads(tmp_path, device):
    pytest.importorskip("bitsandbytes")
    # On a CPU with AVX512-BF16, bitsandbytes needs layers that are at least 64 wide.
    torch.manual_seed(0)
    toy, whole, small = painter(), tmp_path / "whole", tmp_path / "small"
    text = transformers.T5Config.from_dict(toy.text_encoder_2.config.to_dict(), d_model=64, d_kv=32)
    wide = painter(
        text_encoder_2=transformers.T5EncoderModel(text),
        transformer=toy.transformer.from_config(toy.transformer.config, joint_attention_dim=64),
    )
    wide.save_pretrained(whole)
    mapping = {"text_encoder_2": transformers.BitsAndBytesConfig(**NF4)}
    config = PipelineQuantizationConfig(quant_mapping=mapping)
    pipe = wide.from_pretrained(whole, quantization_config=config, dtype=torch.float32).to(device)
    pipe.save_pretrained(small)
    choice = {"text_encoder_2": {"backend": "bitsandbytes", **NF4}}
    expected = drawn(pipe, LATENT).cpu()
    for model, options in ((whole, {"quantization": choice}), (small, {})):
        with SyncOrchestrator(stage(model, device=device, dtype="float32", **options)) as omni:
            assert torch.equal(omni.generate(LATENT, seed=1)["p"].images[0], expected)
            omni.sleep("p", level=2)
            omni.wake_up("p")
            assert torch.equal(omni.generate(LATENT, seed=1)["p"].images[0], expected)
    assert not torch.equal(expected, drawn(wide.to(device), LATENT).cpu())


@pytest.mark.system
def test_modelopt_quantizes_a_transformer_that_merges_steps(device):
    pytest.importorskip("modelopt.torch.opt").enable_huggingface_checkpointing()
    pipe = quantized(transformer=diffusers.NVIDIAModelOptConfig("FP8"))
    choice = {"backend": "modelopt", "quant_type": "FP8"}
    saved = check_merged(pipe.to(device), quantization={"transformer": choice}, device=device)
    assert saved > TRANSFORMER.stat().st_size / 2
    assert "valid: FP8" in refusal(quantization={"transformer": choice | {"quant_type": "Q9"}})


@pytest.mark.skipif(torch.accelerator.is_available(), reason="there is a GPU")
@pytest.mark.parametrize(
    ("choice", "told"),
    [
        ({"backend": "bitsandbytes", **NF4}, "only on a GPU"),
        (
            {"backend": "torchao", "quant_type": "Float8DynamicActivationFloat8WeightConfig"},
            "requires CUDA",
        ),
    ],
)
def test_what_needs_a_gpu_is_refused_without_one(choice, told):
    pytest.importorskip(choice["backend"])
    assert told in refusal(quantization={"transformer": choice})


def test_a_missing_library_is_named(monkeypatch, tmp_path):
    for library in ("torchao", "modelopt", "bitsandbytes"):
        monkeypatch.setitem(sys.modules, library, None)
    assert "pip install torchao" in refusal(quantization={"transformer": "int8"})
    choice = {"backend": "modelopt", "quant_type": "FP8"}
    assert "nvidia-modelopt" in refusal(quantization={"transformer": choice})
    model = shutil.copytree(PAINTER, tmp_path / "model")
    edit_json(model / "vae/config.json", quantization_config={"quant_method": "bitsandbytes"})
    assert "vae is pre-quantized, and needs bitsandbytes" in refusal(model)


INT8 = {"backend": "torchao", "quant_type": "Int8WeightOnlyConfig"}


@pytest.mark.parametrize(
    ("choices", "told"),
    [
        ({"transfomer": "int8"}, "did you mean 'transformer'"),
        ({"tokenizer": "int8"}, "unknown model component"),
        ({"vae": "int8"}, "has no effect"),
        ({"vae": INT8 | {"quant_type": "Int8WeightOnly"}}, "'Int8WeightOnlyConfig'"),
        ({"vae": INT8 | {"groupsize": 32}}, "did you mean 'group_size'"),
        ({"transformer": INT8 | {"modules_to_not_convert": ["head"]}}, "no linear layer is in"),
        ({"vae": {"backend": "bitsandbytes", "load_in_4bits": True}}, "mean 'load_in_4bit'"),
        ({"vae": {"backend": "bitsandbytes"}}, "set `load_in_4bit` or"),
    ],
)
def test_a_choice_that_does_not_fit_the_model_is_refused_at_the_start(choices, told):
    pytest.importorskip("torchao")
    pytest.importorskip("bitsandbytes")
    assert told in refusal(quantization=choices)


@pytest.mark.parametrize(
    ("choice", "options", "told"),
    [
        ("int9", {}, "did you mean 'int8'"),
        ({"backend": "bitsnbytes"}, {}, "did you mean 'bitsandbytes'"),
        ({"backend": "torchao"}, {}, "needs the name of a `quant_type`"),
        ({"backend": "gguf"}, {}, "gguf only reads"),
        ({"backend": "bitsandbytes"}, {"load_format": "dummy"}, "only torchao"),
        ("int8", {"load_kwargs": {"device_map": "balanced"}}, "needs one `device`"),
    ],
)
def test_a_wrong_choice_is_refused_before_anything_loads(choice, options, told):
    with pytest.raises(ConfigError, match=f"stages.p.quantization.vae.*{told}"):
        load_config(stage(quantization={"vae": choice}, **options))
