"""Attention backends, step caches and offload, each beside step batching."""

import pytest

from omnistage import Request
from tests.families import gap
from tests.gpu.support import SCENES, all_results, largest_batch, mean_gap, painter
from tests.support.diffusion_lora import adapters, through_every_change
from tests.support.lora_files import bench

WITHIN = 4  # of 255; batched float32 kernels sum in another order


@pytest.mark.parametrize(
    "backend",
    [
        "native_math",
        *(
            pytest.param(name, marks=pytest.mark.cuda)
            for name in ("native_flash", "native_efficient", "native_cudnn", "sage")
        ),
    ],
)
def test_an_attention_backend_paints_the_same_picture(device, backend):
    if backend == "sage":
        pytest.importorskip("sageattention")
    dtype = "float32" if backend == "native_math" else "float16"  # the fused kernels need 16 bits
    requests, made = [Request(scene, 1) for scene in SCENES], []
    for attention in (None, {"self": backend, "skip_steps": 0}):
        with painter(device, dtype=dtype, attention=attention) as omni:
            results = all_results(omni, requests)
        assert largest_batch(results) == 3
        made.append([result["p"].images[0] for result in results])
    assert mean_gap(*made) < mean_gap(*made[0][:2]) / 20


@pytest.mark.parametrize(
    "offload", [None, *(pytest.param(o, marks=pytest.mark.cuda) for o in ("model", "layerwise"))]
)
def test_the_options_all_at_once_equal_a_lone_request_on_the_cpu(device, offload):
    cache = {"type": "db", "threshold": float("inf"), "max_continuous_cached_steps": 1}
    options = {"cache": cache, "prompt_cache_memory": "1MB", "attention": {"self": "native_math"}}
    params = {"return_trajectory_decoded": True, "sde_noise_level": 0.5, "num_inference_steps": 9}
    requests = [Request(SCENES[0], seed, {"p": params}) for seed in range(3)]
    with painter("cpu", **options) as omni:
        (alone,) = all_results(omni, requests[-1:])
    with painter(device, offload=offload, **options) as omni:
        *_, batched = all_results(omni, requests)
    stats = batched.stats["p"]
    assert stats.largest_batch == 3 and stats.seconds["denoiser"] > 0
    assert stats.counts["blocks_skipped"] == alone.stats["p"].counts["blocks_skipped"] > 0
    assert gap(*(each["p"].trajectories[0].decoded[-1] for each in (alone, batched))) <= WITHIN


def offloaded(name, kind, pin):
    options = {"device": "cuda", "offload": kind, "pin_memory": pin}
    return bench(name, lambda pipe: pipe.to("cuda"), **options)


def check_only_the_decoder_stays(stage):
    for name, model in stage.models().items():
        assert {weight.is_cuda for weight in model.parameters()} == {name == "vae"}, name


@pytest.mark.cuda
@pytest.mark.parametrize("kind", ["model", "layerwise"])
@pytest.mark.parametrize(
    ("name", "pin"), [("flux", True), ("sdxl", False), ("sd-controlnet", True), ("wan-two", True)]
)
def test_offload_keeps_weights_off_the_gpu_and_steps_merged(name, pin, kind):
    with offloaded(name, kind, pin) as stage:
        requests = [stage.ask(None, i, num_inference_steps=10 + i) for i in range(3)]
        assert max(each.largest_batch for each in stage.check(*requests, within=WITHIN)) > 1
        check_only_the_decoder_stays(stage)
        encoder = stage.pipe.text_encoder
        assert any(weight.is_pinned() for weight in encoder.parameters()) == pin


@pytest.mark.cuda
@pytest.mark.parametrize("pin", [True, False])
@pytest.mark.parametrize("kind", ["model", "layerwise"])
def test_offload_outlasts_adapters_sleep_and_new_weights(kind, pin, tmp_path, monkeypatch):
    files = adapters("flux", tmp_path)
    with offloaded("flux", kind, pin) as stage:
        through_every_change(
            stage, files, monkeypatch, lambda: check_only_the_decoder_stays(stage), WITHIN
        )
