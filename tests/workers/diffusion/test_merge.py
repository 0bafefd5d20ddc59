"""The merge rule and the trial, on made-up denoisers that have the hazards of real ones."""

from contextlib import nullcontext

import numpy as np
import pytest
import torch
from diffusers import DDPMPipeline, DDPMScheduler, DiffusionPipeline, T2IAdapter, UNet2DModel
from diffusers.models.transformers.transformer_flux2 import Flux2KVLayerCache

from omnistage.workers.diffusion.merge import SharedModel
from omnistage.workers.diffusion.pipeline import Pipeline
from omnistage.workers.diffusion.run import Run, advance_together, intercept
from omnistage.workers.diffusion.verify import find_layout, may_merge
from omnistage.workers.diffusion.warmup.trial import choose_mode, shortened, solo
from tests.families import FAMILIES, TOLERANCE, gap


def forward(sample, timestep, ids, extra):
    return [sample * timestep[:, None] + ids.sum(), extra["rows"] * extra["scale"]], "shared"


def describe(denoiser, rows, time, ids=(1.0, 2.0), scale=1.0):
    extra = {"rows": torch.rand(rows, 3), "scale": scale}
    arguments = {"ids": torch.tensor(ids), "extra": extra}
    return denoiser.describe(
        denoiser.call((torch.rand(rows, 4), torch.full((rows,), time)), arguments)
    )


def test_lengths_that_match_the_batch_by_coincidence_are_not_split():
    denoiser = SharedModel(forward)
    assert find_layout(describe(denoiser, 2, 5))  # as many rows as ids
    for rows in (2, 1):  # as many rows as outputs, in a lone call and then in a merged one
        calls = [describe(denoiser, rows, 7), describe(denoiser, rows, 9)]
        assert calls[0].key == calls[1].key and may_merge(calls, nullcontext)
        for call, (parts, rest) in zip(calls, denoiser.merged(calls), strict=True):
            torch.testing.assert_close(parts, forward(**call.arguments)[0])
            assert rest == "shared"
    key = describe(denoiser, 2, 7).key
    assert describe(denoiser, 2, 7, ids=(1.0, 3.0)).key != key
    assert describe(denoiser, 2, 7, scale=0.3).key != key


def folding_frames(sample, timestep, text):
    return (sample.flatten(0, 1) * text).unflatten(0, sample.shape[:2]) + timestep.view(-1, 1, 1)


def cutting_branches(sample, timestep, text):
    plain, perturbed = (sample * text[:, None] + timestep.view(-1, 1, 1)).chunk(2)
    return torch.cat([plain, -perturbed])


def broadcasting(sample, timestep, text):
    return sample * text[:, None] + timestep.view(-1, 1, 1)


def repeating(sample, timestep, text):
    return sample * text.repeat(len(sample), 1)[:, None] + timestep.view(-1, 1, 1)


@pytest.mark.parametrize(
    ("model", "texts", "merges"),
    [
        (folding_frames, 6, True),
        (cutting_branches, 2, True),
        (broadcasting, 1, True),
        (repeating, 1, False),
    ],
)
def test_a_layout_is_found_by_trying(model, texts, merges):
    def call(time, text):
        return denoiser.describe(denoiser.call((torch.rand(2, 3, 4), torch.tensor(time), text), {}))

    denoiser, text = SharedModel(model), torch.rand(texts, 4)
    assert find_layout(call(1, text))
    assert (call(1, text).key == call(1, text + 1).key) == merges
    calls = [call(time, text + time * merges) for time in range(3)]
    assert may_merge(calls, nullcontext)
    for each, output in zip(calls, denoiser.merged(calls), strict=True):
        torch.testing.assert_close(output, model(**each.arguments))


@pytest.mark.parametrize("overwrites", [False, True])
def test_a_models_cache_object_is_split_and_joined_unless_the_model_changes_it(overwrites):
    def model(sample, cache=None):
        if cache is None:
            (cache := Flux2KVLayerCache()).store(sample + 1, sample + 2)
            return sample, cache
        if overwrites:
            cache.store(sample, sample)
        return (sample * cache.k_ref + cache.v_ref,)

    def calls_of(*arguments):
        return [denoiser.describe(denoiser.call(each, {})) for each in zip(*arguments, strict=True)]

    denoiser, samples = SharedModel(model), list(torch.rand(3, 1, 4))
    calls = calls_of(samples)
    assert may_merge(calls, nullcontext)
    caches = [cache for _, cache in denoiser.merged(calls)]
    torch.testing.assert_close([cache.get()[0] for cache in caches], [s + 1 for s in samples])
    calls = calls_of(samples, caches)
    assert may_merge(calls, nullcontext) != overwrites
    if not overwrites:
        torch.testing.assert_close(denoiser.merged(calls), [*map(model, samples, caches)])


class Upsampler(DiffusionPipeline):
    def __init__(self, adapter):
        super().__init__()
        self.register_modules(adapter=adapter)

    def __call__(self, generator=None):
        return {"features": self.adapter(torch.randn(1, 3, 8, 8, generator=generator))[0]}


@torch.no_grad()
def test_a_pipeline_without_timesteps_merges_its_main_models_forwards():
    pipeline = Pipeline(
        Upsampler(T2IAdapter(channels=[8], downscale_factor=2)), torch.device("cpu")
    )
    intercept(pipeline)
    assert choose_mode(pipeline, *shortened(pipeline, {})).mode == "merged"


def test_a_call_can_be_repeated_although_the_model_empties_its_lists():
    denoiser = SharedModel(lambda sample, residuals: sample + residuals.pop())
    call = denoiser.describe(denoiser.call((torch.ones(1, 2, 2), [torch.ones(1, 2, 2)]), {}))
    assert [denoiser.merged([call])[0].sum() for _ in range(2)] == [8, 8]


def test_lists_of_numbers_in_another_order_do_not_share_a_forward():
    denoiser = SharedModel(lambda sample, weights: sample)
    calls = (denoiser.call((torch.rand(2, 4), each), {}) for each in ([1, 0.5], [0.5, 1]))
    assert len({denoiser.describe(call).key for call in calls}) == 2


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


def amplifying_rounding(unet):
    """Each forward is right to within its noise, but that noise would show in the picture."""
    unet.conv_in.register_forward_hook(lambda _, __, out: out * (1 + 2e-7 * (len(out) - 1)))
    unet.conv_out.register_forward_hook(lambda _, __, out: torch.sin(300 * out))


@pytest.mark.parametrize(
    ("fault", "mode"),
    [
        (None, "merged"),
        (mixing_rows, "interleaved"),
        (amplifying_rounding, "interleaved"),
        (remembering, "exclusive"),
    ],
)
@torch.no_grad()
def test_the_trial_finds_the_fastest_mode_that_is_right(fault, mode):
    torch.manual_seed(0)
    blocks = {"down_block_types": ["DownBlock2D"], "up_block_types": ["UpBlock2D"]}
    unet = UNet2DModel(8, block_out_channels=[32], **blocks)
    if fault:
        fault(unet)
    pipeline = Pipeline(DDPMPipeline(unet, DDPMScheduler()), torch.device("cpu"))
    intercept(pipeline)
    assert pipeline.shared
    assert choose_mode(pipeline, *shortened(pipeline, {})).mode == mode


def flux(dtype, fault):
    """Return a Flux of two blocks, whose merged forwards get their arguments through `fault`."""
    pipe = FAMILIES["flux"].build().to(dtype=dtype)
    del pipe.transformer.transformer_blocks[1:], pipe.transformer.single_transformer_blocks[1:]
    pipe.transformer.register_forward_pre_hook(
        lambda _, args, kwargs: (args, fault(kwargs) if len(kwargs["timestep"]) > 1 else kwargs),
        with_kwargs=True,
    )
    pipeline = Pipeline(pipe, torch.device("cpu"))
    intercept(pipeline)
    return pipeline


FLUX = {"prompt": "night sky", "height": 16, "width": 16, "max_sequence_length": 8}


def taking_the_first_row_of(name):
    return lambda kwargs: kwargs | {name: kwargs[name][:1].expand_as(kwargs[name])}


def leaking_a_quarter_of_the_text(kwargs):
    text = kwargs["encoder_hidden_states"]
    return kwargs | {"encoder_hidden_states": text.lerp(text.flip(0), 0.25)}


def split_product(layer, given, _):
    """Rounds as another kernel might: each half of a sum is rounded by itself."""
    (values,) = given
    if len(values) == 1:
        return None
    halves = zip(values.chunk(2, -1), layer.weight.chunk(2, -1), strict=True)
    return sum(part @ weight.T for part, weight in halves) + layer.bias


@pytest.mark.parametrize(
    "dtype",
    [
        torch.float32,
        pytest.param(torch.bfloat16, marks=pytest.mark.system),
        pytest.param(torch.float16, marks=pytest.mark.system),
    ],
)
@torch.no_grad()
def test_the_trial_tells_rounding_from_a_mixed_up_row(dtype):
    honest = flux(dtype, lambda kwargs: kwargs)
    for layer in honest.pipe.transformer.modules():
        if isinstance(layer, torch.nn.Linear):
            layer.register_forward_hook(split_product)
    assert choose_mode(honest, *shortened(honest, FLUX)).mode == "merged"

    names = ("timestep", "encoder_hidden_states", "pooled_projections")
    faults = [(name, taking_the_first_row_of(name)) for name in names]
    for name, fault in [*faults, (names[1], leaking_a_quarter_of_the_text)]:
        faulty = flux(dtype, fault)
        verdict = choose_mode(faulty, *shortened(faulty, FLUX))
        assert f"only if they have equal `{name}`" in verdict.reason
        assert verdict.mode == ("merged" if name == "timestep" else "interleaved")


def in_step(pipeline, requests):
    """Returns each request's picture, and how many steps had equal keys."""
    runs, shared = [Run(pipeline, each, 0) for each in requests], 0
    while live := [run for run in runs if not run.over]:
        keys = {run.call and run.call.key for run in runs}
        if len(keys) == 1 and None not in keys:
            advance_together(runs)
            shared += 1
        else:
            for run in live:
                run.advance()
    return runs, shared


@torch.no_grad()
def test_a_mix_up_that_the_trial_cannot_show_is_caught_on_the_first_real_batch():
    pipeline = flux(torch.float32, taking_the_first_row_of("pooled_projections"))
    text = {"prompt_embeds": torch.randn(1, 8, 32), "prompt": None}
    one, other = (
        FLUX | text | {"pooled_prompt_embeds": torch.full((1, 32), value), "num_inference_steps": 3}
        for value in (1.0, -1.0)
    )
    assert choose_mode(pipeline, *shortened(pipeline, one)).mode == "merged"
    runs, shared = in_step(pipeline, [one, other])
    assert shared == 1
    (denoiser,) = (model for model in pipeline.shared if model.part == "denoiser")
    assert denoiser.layout.tied == {"pooled_projections"}
    assert in_step(pipeline, [one, one])[1] == 3
    for run in runs:
        assert (
            gap(run.result.images[0], solo(pipeline, run.arguments).result.images[0]) <= TOLERANCE
        )


@torch.no_grad()
def test_one_requests_overflow_neither_spreads_nor_ends_merging():
    pipeline = flux(torch.float32, lambda kwargs: kwargs)
    good = FLUX | {"num_inference_steps": 3}
    bad = good | {"latents": torch.full((1, 16, 16), np.nan)}
    (first, second), _ = in_step(pipeline, [good, bad])
    assert gap(first.result.images[0], solo(pipeline, good).result.images[0]) == 0
    assert "NaN or infinity" in str(second.failure)
    assert in_step(pipeline, [good, good])[1] == 3


def test_one_odd_call_does_not_make_an_argument_shared():
    denoiser = SharedModel(forward)
    odd = describe(denoiser, 1, 5).arguments | {"sample": torch.rand(3, 4)}
    denoiser.describe(denoiser.call((), odd))
    assert describe(denoiser, 1, 5).key == describe(denoiser, 1, 7).key
