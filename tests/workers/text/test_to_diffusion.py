"""A text stage's tensors as a diffusion stage's inputs, against stock runs of both models."""

import pytest
import torch

from omnistage import Request, SyncOrchestrator
from tests.families import FAMILIES
from tests.support import ROOT, distance, together
from tests.support.cache_pipeline import QUERIES
from tests.support.text import save_tiny
from tests.support.text_tensors import Reference

STEPS = {"num_inference_steps": 12}
PROMPTS = ["a red door", "the blue sea", "a harbour in the early morning"]  # 3, 3 and 6 tokens


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    writer = save_tiny("Qwen3", tmp_path_factory.mktemp("writer"))
    stock, pipe = Reference(writer), FAMILIES["sd"].build()
    pipe.register_modules(text_encoder=stock.model.model)
    pipe.save_pretrained(painter := tmp_path_factory.mktemp("painter"))
    return writer, stock, str(painter), pipe


def text(model, source, **defaults):
    defaults |= {"raw": True, "max_tokens": 0}
    options = {"inputs": {"prompt": source}, "defaults": defaults}
    return {"type": "text", "model": model, "device": "cpu", **options}


def diffusion(model, inputs, **options):
    options = {"defaults": STEPS, "rows_per_step": 8, "inline": True} | options
    return {"type": "diffusion", "model": model, "device": "cpu", "inputs": inputs, **options}


def painted(pipe, seed, **arguments):
    return pipe(**arguments, **STEPS, generator=torch.Generator().manual_seed(seed)).images[0]


@pytest.mark.parametrize("first_is_the_example", [False, True])
def test_hidden_states_are_a_stock_pipelines_prompt_embeds(models, first_is_the_example):
    writer, stock, painter, pipe = models
    options = {"defaults": STEPS | {"guidance_scale": 1}}
    if first_is_the_example:
        options["components"] = {"text_encoder": None, "tokenizer": None}
    stages = {
        "w": text(writer, "request.prompt", hidden_states=[-1]) | {"inline": True},
        "p": diffusion(painter, {"prompt_embeds": "w.hidden_states.0"}, **options),
    }
    with SyncOrchestrator({"stages": stages}) as omni:
        assert omni.health()["p"][0].mode == ("exclusive" if first_is_the_example else "merged")
        results = together(omni, [Request(prompt, 1) for prompt in PROMPTS])
        assert omni.health()["p"][0].mode == "merged"
    assert [result.stats["p"].largest_batch for result in results] == [2, 2, 1]
    for prompt, result in zip(PROMPTS, results, strict=True):
        embeds = stock.read(stock.tokenizer(prompt).input_ids).hidden_states[-1]
        expected = painted(pipe, 1, prompt_embeds=embeds, guidance_scale=1)
        assert distance(result["p"].images[0], expected) <= 1
    assert distance(results[0]["p"].images[0], results[1]["p"].images[0]) > 8


def guided(writer, painter, inline, **options):
    caches = {"kv_cache": "for.kv_cache", "negative_kv_cache": "against.kv_cache"}
    own = f"{ROOT}/tests/support/cache_pipeline.py:CachePipeline"
    stages = {
        "for": text(writer, "request.prompt", return_kv_cache=True),
        "against": text(writer, "request.negative_prompt", return_kv_cache=True),
        "p": diffusion(painter, caches, pipeline_class=own, **options),
    }
    stages = {name: stage | {"inline": inline} for name, stage in stages.items()}
    return SyncOrchestrator({"stages": stages, "outputs": ["p"]})


@pytest.mark.parametrize("inline", [True, pytest.param(False, marks=pytest.mark.system)])
def test_a_custom_pipeline_takes_a_cache_for_each_branch_of_guidance(models, inline):
    writer, stock, painter, pipe = models
    long = "a dark sea and " * 600  # large enough for shared memory
    pairs = [(PROMPTS[0], PROMPTS[2]), (PROMPTS[2], PROMPTS[0]), (long, "fog")]
    with guided(writer, painter, inline) as omni:
        requests = [Request({"prompt": a, "negative_prompt": b}, 2) for a, b in pairs]
        results = together(omni, requests)

    def read(prompt):
        tokens = stock.tokenizer(prompt).input_ids + QUERIES[0]
        return stock.read(tokens, logits_to_keep=1).hidden_states[-1][:, -4:]

    for (wanted, unwanted), result in zip(pairs, results, strict=True):
        embeds = {"prompt_embeds": read(wanted), "negative_prompt_embeds": read(unwanted)}
        assert distance(result["p"].images[0], painted(pipe, 2, **embeds)) <= 1
    assert distance(results[0]["p"].images[0], results[1]["p"].images[0]) > 8
    assert max(result.stats["p"].largest_batch for result in results) > 1


def test_a_cache_arrives_in_the_pipelines_dtype(models):
    """Attention raises if its keys are float32 and its queries are not."""
    options = {"dtype": "bfloat16", "max_batch_size": 1, "rows_per_step": None}
    with guided(models[0], models[2], inline=True, **options) as omni:
        result = omni.generate({"prompt": "a door", "negative_prompt": "fog"})
    assert len(result["p"].images) == 1
