"""Starts diffusion stages, and compares their pictures with the stock pipeline's."""

import functools
import tempfile
from unittest import mock

import diffusers
import torch
from diffusers import DiffusionPipeline

from omnistage import Request, SyncOrchestrator
from tests.families import FAMILIES
from tests.support import PAINTER, distance, together

SMALL = {"height": 64, "width": 64, "max_sequence_length": 8, "num_inference_steps": 4}


def serve(model, **options):
    """Return an unstarted pipeline whose only stage, `p`, serves `model` on the CPU."""
    stage = {"type": "diffusion", "model": str(model), "device": "cpu", **options}
    return SyncOrchestrator({"stages": {"p": stage}})


def without_coder_trial():
    """Make inline stages skip the trial of merging their encoders and decoders.

    That trial is about half of a tiny model's warm-up."""
    return mock.patch("omnistage.workers.diffusion.warmup.example._QUICK_AUXILIARY_S", 0)


@functools.cache
def _saved(name):
    folder = tempfile.TemporaryDirectory()  # The cache keeps it until the interpreter exits.
    FAMILIES[name].build().save_pretrained(folder.name)
    return folder


def saved_family(name):
    """Return the folder of a tiny family's checkpoint. Tests share it, and must not change it."""
    return _saved(name).name


class Stock:
    """The stock pipeline, which gives the expected picture for a request to the stage `p`."""

    def __init__(self, model, defaults, **options):
        self.pipe = DiffusionPipeline.from_pretrained(model, **options)
        self.pipe.set_progress_bar_config(disable=True)
        self.defaults = defaults

    def check(self, request, result):
        inputs = {"prompt": request.inputs} if isinstance(request.inputs, str) else request.inputs
        arguments = self.defaults | inputs | request.params["p"]
        seeds = [request.seed + i for i in range(arguments.pop("n", 1))]
        assert result["p"].seeds == seeds
        for image, seed in zip(result["p"].images, seeds, strict=True):
            torch.manual_seed(seed)
            generator = torch.Generator("cpu").manual_seed(seed)
            assert distance(image, self.pipe(**arguments, generator=generator).images[0]) <= 1

    def check_together(self, omni, requests):
        """Submit the requests at once, check each, and return their largest batch sizes."""
        results = together(omni, requests)
        for request, result in zip(requests, results, strict=True):
            self.check(request, result)
        return [result.stats["p"].largest_batch for result in results]

    def check_joining(self, omni, long, late):
        """Submit `late` after the first step of `long`, and check that they share a batch."""
        with omni.stream(long.inputs, seed=long.seed, params=long.params) as events:
            assert next(events).step == 1
            (joined,) = together(omni, [late])
            *_, result = events
        self.check(long, result)
        self.check(late, joined)
        assert joined.stats["p"].largest_batch == result.stats["p"].largest_batch == 2


def ask(inputs, seed, **params):
    return Request(inputs, seed, {"p": params})


def tiny_unet(**options):
    torch.manual_seed(0)
    return diffusers.UNet2DConditionModel(
        sample_size=8,
        in_channels=8,
        out_channels=8,
        block_out_channels=(16, 32),
        down_block_types=("DownBlock2D", "CrossAttnDownBlock2D"),
        up_block_types=("CrossAttnUpBlock2D", "UpBlock2D"),
        layers_per_block=1,
        norm_num_groups=4,
        **options,
    )


def save_unet_pipeline(kind, folder):
    """Save a tiny Stable Diffusion with a multistep scheduler and the painter's text encoder."""
    parts = DiffusionPipeline.from_pretrained(PAINTER)
    unet = tiny_unet(cross_attention_dim=32)
    scheduler = diffusers.DPMSolverMultistepScheduler(steps_offset=1)
    kind(
        parts.vae, parts.text_encoder, parts.tokenizer, unet, scheduler, None, None, None, False
    ).save_pretrained(folder)
    return folder
