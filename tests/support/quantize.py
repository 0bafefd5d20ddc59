"""Quantizes the painter with diffusers' own loaders, and compares a stage with the result."""

import diffusers
import pytest
import torch
from diffusers import PipelineQuantizationConfig

from omnistage import Request, SyncOrchestrator
from tests.support import PAINTER, distance, together
from tests.support.diffusion_loading import SMALL, drawn, painter, stage

NF4 = {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4"}


def quantized(device="cpu", dtype=torch.float32, **configs):
    mapping = PipelineQuantizationConfig(quant_mapping=configs)
    return painter(quantization_config=mapping, dtype=dtype).to(device)


def torchao(name, library=diffusers, spared=None, **settings):
    kind = getattr(pytest.importorskip("torchao.quantization"), name)
    return library.TorchAoConfig(kind(set_inductor_config=False, **settings), spared)


def check_merged(pipe, model=PAINTER, within=1, **options):
    """Check that two requests share steps and equal `pipe`. Return the bytes that were saved."""
    config = stage(model, max_batch_size=2, rows_per_step=2, warmup=SMALL, **options)
    with SyncOrchestrator(config) as omni:
        asks = [SMALL | {"prompt": text, "num_inference_steps": 4} for text in ("dawn", "noon sea")]
        results = together(omni, [Request(ask, 1) for ask in asks])
        stored = omni.health()["p"][0].ranks[0].weight_bytes
    for ask, result in zip(asks, results, strict=True):
        assert result.stats["p"].largest_batch == 2
        assert distance(result["p"].images[0], drawn(pipe, ask)) <= within
    whole = painter(dtype=getattr(torch, options.get("dtype", "float32"))).components.values()
    models = (each for each in whole if isinstance(each, torch.nn.Module))
    return sum(weight.nbytes for each in models for weight in each.parameters()) - stored


def linear_weights(model):
    return [layer.weight for layer in model.modules() if isinstance(layer, torch.nn.Linear)]
