"""A long decode is cut into slices, between which other requests take their steps."""

import math

import pytest
import torch
from diffusers import AutoencoderKL, UNet2DConditionModel
from diffusers.models.resnet import ResnetBlock2D

from omnistage.workers.diffusion import slices
from omnistage.workers.diffusion.pipeline import Pipeline
from omnistage.workers.diffusion.run import Run, intercept
from tests.families import FAMILIES, TOLERANCE, gap
from tests.support import together
from tests.support.diffusion import saved_family, serve


@pytest.fixture(autouse=True)
def a_slice_for_each_layer(monkeypatch):
    monkeypatch.setattr(slices.Slicer, "_slice_seconds", lambda self, now: -math.inf)


def test_another_request_steps_while_one_decodes(no_coder_trial):
    family, order = FAMILIES["sd"], []

    def noting(module, _):
        if isinstance(module, UNet2DConditionModel):
            order.append("s")
        elif isinstance(module, ResnetBlock2D) and module.time_emb_proj is None:
            order.append("d")

    requests = [family.request(0, num_inference_steps=2), family.request(1, num_inference_steps=40)]
    with (
        serve(saved_family("sd"), rows_per_step=8, inline=True) as omni,
        torch.nn.modules.module.register_module_forward_pre_hook(noting),
    ):
        results = together(omni, requests)
    first_decode = "".join(order).rstrip("d")
    assert first_decode.count("d") > 4 and "dd" not in first_decode
    for request, result in zip(requests, results, strict=True):
        assert gap(result["p"].images[0], family.stock(family.build(), request)) <= TOLERANCE
        assert 0 < result.stats["p"].seconds["decoder"] < result.stats["p"].run_s


def test_requests_that_arrive_together_all_encode_before_the_first_step(no_coder_trial):
    family = FAMILIES["sd-img2img"]
    requests = [family.request(i, num_inference_steps=2, strength=1.0) for i in (0, 1, 3)]
    with serve(saved_family("sd-img2img"), rows_per_step=8, inline=True) as omni:
        assert [each.stats["p"].largest_batch for each in together(omni, requests)] == [3, 3, 3]


def in_turns(pipe, family, cancels=False):
    """Advance two runs in turns, so that each is inside the VAE while the other uses it."""
    pipeline = Pipeline(pipe, torch.device("cpu"))
    intercept(pipeline)
    slicer, runs = slices.Slicer(pipeline), []
    pipeline.settle()
    requests = [family.request(i, num_inference_steps=2) for i in (0, 1)]
    for request in requests:
        runs.append(
            Run(pipeline, family.defaults | request.inputs | request.params["p"], request.seed)
        )
        runs[-1].slicer = slicer
    both_inside = 0
    while live := [run for run in runs if not run.over]:
        for run in live:
            run.advance()
        both_inside += all(run.call and run.call.key is slices.BETWEEN_SLICES for run in runs)
        if cancels and both_inside == 5:
            runs[0].cancel()
    assert both_inside >= 5
    return [
        (request, run.result[0][0])
        for request, run in zip(requests, runs, strict=True)
        if run.result
    ]


@pytest.mark.parametrize("cancels", [False, True])
@torch.no_grad()
def test_a_video_vaes_cache_is_each_decodes_own(cancels):
    family = FAMILIES["wan"]
    made = in_turns(family.build(), family, cancels)
    assert len(made) == 2 - cancels
    for request, video in made:
        assert gap(video, family.stock(family.build(), request)) == 0


@pytest.mark.parametrize("cancels", [False, True])
@torch.no_grad()
def test_a_vae_is_upcast_only_for_the_decode_that_asked(cancels):
    family = FAMILIES["sdxl"]
    pipe, dtypes = family.build().to(dtype=torch.float16), set()
    pipe.vae.decoder.conv_out.register_forward_hook(lambda _, __, out: dtypes.add(out.dtype))
    made = in_turns(pipe, family, cancels)
    assert isinstance(pipe.vae, AutoencoderKL) and pipe.vae.dtype == torch.float16
    assert dtypes == {torch.float32}
    for request, image in made:
        assert gap(image, family.stock(family.build().to(dtype=torch.float16), request)) == 0
