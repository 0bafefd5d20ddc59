"""The diffusion engine gives each request the stock pipeline's picture, however they batch."""

import diffusers
import pytest
import torch
from diffusers import DiffusionPipeline
from transformers import CLIPTextModelWithProjection

from omnistage import ConfigError, InvalidRequest, Progress
from omnistage.workers.diffusion.load.dtypes import checkpoint_dtype
from tests.support import PAINTER, together
from tests.support.diffusion import SMALL, Stock, ask, save_unet_pipeline, serve, tiny_unet

pytestmark = pytest.mark.usefixtures("no_coder_trial")
DDPM = "google/ddpm-cifar10-32"


@pytest.fixture(scope="module")
def stock():
    return Stock(PAINTER, SMALL)


@pytest.fixture(scope="module")
def painter():
    with serve(PAINTER, defaults=SMALL, rows_per_step=4, inline=True) as omni:
        yield omni


def test_the_painter_equals_stock_alone_batched_and_joining_late(painter, stock):
    requests = [
        ask("dawn sky over sea", 1),
        ask("night sky over forest", 2, num_inference_steps=9),
        ask("noon sky over desert", 3, negative_prompt="", true_cfg_scale=2.0),
        ask("sunset sky over mountains", 4, height=32, width=128),  # as many tokens, other ids
    ]
    assert stock.check_together(painter, requests[:1]) == [1]
    assert stock.check_together(painter, requests) == [3, 3, 3, 1]
    stock.check_joining(painter, ask("noon sky over sea", 5, num_inference_steps=30), requests[0])


def test_each_of_n_images_has_a_seed_that_recreates_it(painter, stock):
    brief = {"num_inference_steps": 2}
    stock.check_together(
        painter, [ask("dawn sky over sea", 10, n=6, **brief), ask("noon sky", 3, n=2, **brief)]
    )


def test_rows_per_step_caps_a_batch(painter):
    results = together(painter, [ask("dawn sky over sea", seed) for seed in range(6)])
    assert max(result.stats["p"].largest_batch for result in results) == 4


def test_progress_counts_steps_not_forwards(painter):
    params = {"p": {"n": 6, "negative_prompt": "", "true_cfg_scale": 2.0}}
    with painter.stream("dawn sky over sea", params=params) as events:
        assert list(events)[:-2] == [Progress(step, 4, "p") for step in (1, 2, 3, 4)]


def test_a_short_job_passes_a_long_one_and_an_abort_stops_that(painter, stock):
    with painter.stream("dawn", params={"p": {"num_inference_steps": 100_000}}) as events:
        next(events)
        stock.check_together(painter, [ask("night sky over sea", 1, width=32)])
    assert painter.rpc("p", "jobs") == [0]


@pytest.mark.parametrize(
    ("params", "told"),
    [
        ({"guidance": 3}, "did you mean 'guidance_scale'"),
        ({"generator": 1}, "unknown argument 'generator'"),
        ({"num_images_per_prompt": 2}, "unknown argument"),
        ({"guidance_scale": "high"}, "guidance_scale: expected a number"),
        ({"num_inference_steps": 0}, "num_inference_steps: expected `int` >= 1"),
        ({"n": 1000}, "n: expected `int` <= 256"),
        ({"negative_prompt": "word " * 100_000}, "limit of 50000"),
        ({"max_sequence_length": 9999}, "cannot be greater than 512"),
    ],
)
def test_a_bad_request_fails_alone_and_says_why(painter, stock, params, told):
    fine = ask("noon sky over sea", 1, num_inference_steps=1)
    bad, good = together(painter, [ask("dawn", 0, **params), fine])
    assert isinstance(bad, InvalidRequest) and told in str(bad)
    stock.check(fine, good)


def test_a_forward_that_raises_fails_only_its_request(painter, stock):
    broken = {"prompt_embeds": torch.ones(1, 8, 5), "pooled_prompt_embeds": torch.ones(1, 32)}
    bad, good = together(painter, [ask(broken, 0), fine := ask("noon sky over sea", 1)])
    assert "shapes cannot be multiplied" in str(bad)
    stock.check(fine, good)


def test_a_cut_prompt_and_a_rounded_size_are_warnings_for_that_request(painter):
    long = "sunset sky over sea sea sea sea sea sea forest"
    cut, rounded, clean = together(
        painter, [ask(long, 0), ask("noon", 0, width=70), ask("noon", 0)]
    )
    assert "truncated" in cut.warnings[0]
    assert "stage 'p': width 70 became 64" in rounded.warnings
    assert clean.warnings == []


@pytest.mark.system
def test_step_execution_off_runs_whole_calls(stock):
    with serve(PAINTER, defaults=SMALL, step_execution=False, inline=True) as omni:
        assert omni.health()["p"][0].mode == "exclusive"
        requests = [ask("dawn sky over sea", 1, n=2), ask("night sky over sea", 2)]
        assert stock.check_together(omni, requests) == [1, 1]
        with omni.stream("dawn") as events:
            assert next(events) == Progress(1, 4, "p")


@pytest.mark.system
def test_ddpm_equals_stock_alone_batched_and_joining_late():
    stock = Stock(DDPM, {}, revision="main")
    requests = [ask({}, seed, num_inference_steps=steps) for seed, steps in enumerate([2, 4, 3])]
    with serve(DDPM, rows_per_step=4, inline=True) as omni:
        (replica,) = omni.health()["p"]
        assert replica.mode == "merged" and len(replica.revision) == 40
        assert stock.check_together(omni, requests[:1]) == [1]
        assert stock.check_together(omni, requests) == [3, 3, 3]
        stock.check_joining(omni, ask({}, 7, num_inference_steps=6), requests[0])


@pytest.mark.system
def test_a_scheduler_that_draws_from_the_global_generator_is_reproducible(tmp_path):
    pipe = DiffusionPipeline.from_pretrained(PAINTER)
    pipe.scheduler.register_to_config(stochastic_sampling=True)
    pipe.save_pretrained(tmp_path)
    with serve(tmp_path, defaults=SMALL, rows_per_step=4, inline=True) as omni:
        requests = [ask("dawn sky over sea", seed) for seed in range(2)]
        assert Stock(tmp_path, SMALL).check_together(omni, requests) == [2, 2]


@pytest.mark.system
def test_sdxl_merges_and_gets_its_tuples_back(tmp_path):
    parts = DiffusionPipeline.from_pretrained(PAINTER)
    unet = tiny_unet(
        cross_attention_dim=64,
        addition_embed_type="text_time",
        addition_time_embed_dim=8,
        projection_class_embeddings_input_dim=80,
    )
    encoders = parts.text_encoder, CLIPTextModelWithProjection(parts.text_encoder.config)
    scheduler = diffusers.EulerAncestralDiscreteScheduler()
    diffusers.StableDiffusionXLPipeline(
        parts.vae, *encoders, parts.tokenizer, parts.tokenizer, unet, scheduler
    ).save_pretrained(tmp_path)
    requests = [
        ask("noon", 1, num_inference_steps=4, original_size=(40, 40)),
        ask("sea sky", 2, num_inference_steps=9, n=2, guidance_scale=2),
        ask("night", 3, num_inference_steps=3, guidance_scale=0),
    ]
    with serve(tmp_path, rows_per_step=8, inline=True) as omni:
        assert Stock(tmp_path, {}).check_together(omni, requests) == [3, 3, 3]


@pytest.mark.system
def test_a_pipeline_that_needs_an_image_learns_from_its_first_request(tmp_path, stock):
    model = save_unet_pipeline(diffusers.StableDiffusionImg2ImgPipeline, tmp_path)
    image = stock.pipe("dawn sky over sea", **SMALL).images[0].resize((32, 32))
    requests = [
        ask({"prompt": "noon", "image": image}, 1, num_inference_steps=5, guidance_scale=2),
        ask({"prompt": "night sky", "image": image}, 2, num_inference_steps=11),
    ]
    with serve(model, rows_per_step=8, inline=True) as omni:
        assert "first request" in omni.health()["p"][0].reason
        assert Stock(model, {}).check_together(omni, requests) == [2, 2]
        assert omni.health()["p"][0].mode == "merged"
    with pytest.raises(ConfigError, match="warmup: "):
        serve(model, warmup="no image", inline=True).start()


@pytest.mark.parametrize("warm_scale", [3, 0])
@pytest.mark.system
def test_a_call_that_changes_the_shared_model_disturbs_nobody(tmp_path, warm_scale):
    model = save_unet_pipeline(diffusers.StableDiffusionPAGPipeline, tmp_path)
    defaults = {"num_inference_steps": 4}
    warmup = {"prompt": "sky", "pag_scale": warm_scale}
    with serve(model, defaults=defaults, warmup=warmup, rows_per_step=8, inline=True) as omni:
        assert omni.health()["p"][0].mode == "merged"
        with omni.stream("dawn", params={"p": {"num_inference_steps": 200}}) as events:
            next(events)  # aborted with its processors swapped in
        requests = [
            ask("noon", 1, pag_scale=0),
            ask("sea", 2, pag_scale=3),
            ask("sky", 3, pag_scale=0),
            ask("dawn", 4, pag_scale=2),
        ]
        assert Stock(model, defaults).check_together(omni, requests) == [2] * 4


def test_the_checkpoints_dtype_is_read_from_its_weights(tmp_path):
    DiffusionPipeline.from_pretrained(PAINTER, dtype=torch.float16).save_pretrained(
        tmp_path, variant="fp16"
    )
    DiffusionPipeline.from_pretrained(PAINTER, dtype=torch.bfloat16).save_pretrained(tmp_path)
    found = [
        checkpoint_dtype(*where)
        for where in ((PAINTER, None), (tmp_path, None), (tmp_path, "fp16"))
    ]
    assert found == [torch.float32, torch.bfloat16, torch.float16]
