import diffusers
import torch
from diffusers import DiffusionPipeline

from omnistage import Request, SyncOrchestrator
from tests.support import PAINTER, distance, together

SMALL = {"height": 64, "width": 64, "max_sequence_length": 8, "num_inference_steps": 4}


def serve(model, **options):
    stage = {"type": "diffusion", "model": str(model), "device": "cpu", **options}
    return SyncOrchestrator({"stages": {"p": stage}})


class Stock:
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
        results = together(omni, requests)
        for request, result in zip(requests, results, strict=True):
            self.check(request, result)
        return [result.stats["p"].largest_batch for result in results]

    def check_joining(self, omni, long, late):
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
    """A tiny Stable Diffusion with a multistep scheduler, around the painter's text encoder."""
    parts = DiffusionPipeline.from_pretrained(PAINTER)
    unet = tiny_unet(cross_attention_dim=32)
    scheduler = diffusers.DPMSolverMultistepScheduler(steps_offset=1)
    kind(
        parts.vae, parts.text_encoder, parts.tokenizer, unet, scheduler, None, None, None, False
    ).save_pretrained(folder)
    return folder
