"""Diffusion and text stages batch their requests, and answer as the stock libraries do."""

from functools import partial

import pytest
import torch
from diffusers import DiffusionPipeline

from omnistage import Request
from tests.families import FAMILIES
from tests.gpu.support import (
    PROMPTS,
    SCENES,
    SMALL,
    Writer,
    all_results,
    check_within_rounding,
    largest_batch,
    painter,
    serve,
)
from tests.support import PAINTER

DTYPES = ["float16", "bfloat16", "float32"]


@pytest.fixture(autouse=True)
def exact_float32():
    """Replaces the plugin's fixture: these tests run with torch's own settings, as users do."""


@pytest.mark.parametrize("dtype", DTYPES)
def test_the_painter_merges_steps_and_equals_stock(device, dtype):
    def stock(request):
        arguments = SMALL | request.inputs | request.params["p"]
        return pipe(**arguments, generator=torch.Generator().manual_seed(request.seed)).images[0]

    requests = [
        Request({"prompt": scene}, seed, {"p": {"num_inference_steps": 4 + seed}})
        for seed, scene in enumerate(SCENES)
    ]
    with painter(device, dtype=dtype) as omni:
        (replica,) = omni.health()["p"]
        assert replica.mode == "merged", replica.reason
        results = all_results(omni, requests)
    assert largest_batch(results) == len(requests)
    pipe = DiffusionPipeline.from_pretrained(PAINTER, dtype=getattr(torch, dtype)).to(device)
    for request, result in zip(requests, results, strict=True):
        check_within_rounding(result["p"].images[0], stock, request)


@pytest.mark.parametrize("dtype", DTYPES)
def test_a_hybrid_writer_shares_its_layers_and_equals_stock(device, dtype, tmp_path):
    writer = Writer("Lfm2", tmp_path)
    with serve("text", tmp_path, device, dtype=dtype) as omni:
        (replica,) = omni.health()["p"]
        assert replica.mode == "layers", replica.reason
        results = writer.write(omni)
    assert largest_batch(results) >= len(PROMPTS) - 1
    writer.check(results, device, dtype)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("name", ["Qwen3", "Gemma2"])
def test_a_writer_packs_its_requests_and_equals_stock(device, name, dtype, tmp_path, monkeypatch):
    replay, replays = torch.cuda.CUDAGraph.replay, []
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda graph: replays.append(replay(graph)))
    writer = Writer(name, tmp_path)
    with serve("text", tmp_path, device, dtype=dtype) as omni:
        (replica,) = omni.health()["p"]
        assert replica.mode == "packed", replica.reason
        first, again = writer.write(omni), writer.write(omni)
    assert largest_batch(first) >= len(PROMPTS) - 1
    assert any(result["p"].usage.cached_tokens for result in again)
    writer.check(first, device, dtype)
    writer.check(again, device, dtype)
    assert bool(replays) == (device == "cuda"), "decode steps run as CUDA graphs"


def test_a_writer_in_its_own_process_equals_stock_without_cuda_graphs(device, tmp_path):
    writer = Writer("Qwen3", tmp_path)
    with serve("text", tmp_path, device, dtype="bfloat16", inline=False, cuda_graphs=False) as omni:
        results = writer.write(omni)
    assert largest_batch(results) > 1
    writer.check(results, device, "bfloat16")


@pytest.mark.parametrize(
    ("name", "dtype"), [("sdxl", "float16"), ("qwen-image", "bfloat16"), ("wan", "bfloat16")]
)
def test_a_family_merges_steps_and_equals_stock_in_its_usual_dtype(device, name, dtype, tmp_path):
    family = FAMILIES[name]
    family.build().save_pretrained(tmp_path)
    requests = [family.request(i) for i in range(3)]
    options = {"dtype": dtype, "defaults": family.defaults, "rows_per_step": 8}
    with serve("diffusion", tmp_path, device, **options) as omni:
        (replica,) = omni.health()["p"]
        assert replica.mode == "merged", replica.reason
        results = all_results(omni, requests)
    assert largest_batch(results) > 1
    pipe = DiffusionPipeline.from_pretrained(tmp_path, dtype=getattr(torch, dtype)).to(device)
    for request, result in zip(requests, results, strict=True):
        (made,) = getattr(result["p"], family.output)
        check_within_rounding(made, partial(family.stock, pipe), request)
