"""The merge rule and the trial, on made-up denoisers that have the hazards of real ones."""

import pytest
import torch
from diffusers import DDPMPipeline, DDPMScheduler, UNet2DModel

from omnistage.workers.diffusion.intercept import intercept
from omnistage.workers.diffusion.merge import Denoiser, Digests
from omnistage.workers.diffusion.pipeline import Pipeline
from omnistage.workers.diffusion.trial import choose_mode, shortened


def forward(sample, timestep, ids, extra):
    return [sample * timestep[:, None] + ids.sum(), extra["rows"] * extra["scale"]], "shared"


def describe(denoiser, rows, time, ids=(1.0, 2.0), scale=1.0):
    extra = {"rows": torch.rand(rows, 3), "scale": scale}
    arguments = {"ids": torch.tensor(ids), "extra": extra}
    return denoiser.describe((torch.rand(rows, 4), torch.tensor(time)), arguments, Digests())


def test_lengths_that_match_the_batch_by_coincidence_are_not_split():
    denoiser = Denoiser(forward)
    lone = describe(denoiser, 1, 5)
    denoiser.observe(forward(**lone.arguments), 1)
    pairs = [describe(denoiser, 2, 7), describe(denoiser, 2, 9)]  # as many rows as ids
    for calls in (pairs, [lone, describe(denoiser, 1, 3)]):  # as many rows as outputs
        assert calls[0].key == calls[1].key
        for call, (parts, rest) in zip(calls, denoiser.merged(calls), strict=True):
            torch.testing.assert_close(parts, forward(**call.arguments)[0])
            assert rest == "shared"
    assert describe(denoiser, 2, 7, ids=(1.0, 3.0)).key != pairs[0].key
    assert describe(denoiser, 2, 7, scale=0.3).key != pairs[0].key


def mixing_rows(unet):
    unet.conv_in.register_forward_hook(lambda _, __, out: out + 3 * out.mean(0))


def remembering(unet):
    """Like a step cache: state that sits on the shared module, and is reset by a call's start."""
    last = {}

    def note(_, arguments):
        if arguments[0].max() > 600:
            last.clear()

    def blend(_, __, out):
        out = last["out"] = out + 3 * last.get("out", out).mean(0)
        return out

    unet.time_proj.register_forward_pre_hook(note)
    unet.conv_in.register_forward_hook(blend)


@pytest.mark.parametrize(
    ("fault", "mode"), [(None, "merged"), (mixing_rows, "interleaved"), (remembering, "exclusive")]
)
@torch.no_grad()
def test_the_trial_finds_the_fastest_mode_that_is_right(fault, mode):
    torch.manual_seed(0)
    blocks = {"down_block_types": ["DownBlock2D"], "up_block_types": ["UpBlock2D"]}
    unet = UNet2DModel(8, block_out_channels=[32], **blocks)
    if fault:
        fault(unet)
    pipeline = Pipeline(DDPMPipeline(unet, DDPMScheduler()), torch.device("cpu"))
    assert intercept(pipeline)
    assert choose_mode(pipeline, *shortened(pipeline, {})).mode == mode
