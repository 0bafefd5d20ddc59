"""Models that need no download, and comparisons with stock that hold in 16 bits."""

import numpy as np
import torch
import transformers

from benchmarks.random_text import random_prompts, save_random_model, shortfalls
from omnistage import Request, SyncOrchestrator
from omnistage.workers.model.tolerance import rounding_noise
from tests.families import levels
from tests.support import PAINTER, together

SMALL = {"height": 32, "width": 32, "max_sequence_length": 8, "num_inference_steps": 4}
SCENES = ["dawn sky over sea", "night sky over forest", "noon sky over desert"]
# A head has 64 channels, as in real models, so that the same attention kernels are chosen.
SHAPE = {
    "vocab_size": 512,
    "hidden_size": 128,
    "intermediate_size": 256,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 64,
    "initializer_range": 0.08,
    "tie_word_embeddings": False,
}
ARCHITECTURES = {
    "Qwen3": SHAPE,
    "Gemma2": SHAPE | {"sliding_window": 16, "attn_logit_softcapping": 2.0},
    "Lfm2": SHAPE | {"num_hidden_layers": 2, "layer_types": ["conv", "full_attention"]},
    "Qwen3Moe": SHAPE | {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 64},
}
PROMPTS = random_prompts(0, [3, 40, 9, 150, 1], SHAPE["vocab_size"])
COUNTS = [12, 20, 6, 16, 12]


def serve(kind, model, device, **options):
    """A pipeline whose only stage is `p`."""
    stage = {"type": kind, "model": str(model), "device": device, "inline": True} | options
    return SyncOrchestrator({"stages": {"p": stage}})


def painter(device, **options):
    return serve("diffusion", PAINTER, device, **{"defaults": SMALL, "rows_per_step": 8} | options)


def all_results(omni, requests):
    results = together(omni, requests)
    for result in results:
        if isinstance(result, Exception):
            raise result
    return results


def largest_batch(results):
    return max(result.stats["p"].largest_batch for result in results)


def mean_gap(a, b):
    return np.abs(levels(a) - levels(b)).mean()


def check_within_rounding(made, stock, request):
    """`made` is no farther from `stock(request)` than rounding moves that, and the bound is tight
    enough to tell it from the answer to another prompt."""
    expected = stock(request)
    with rounding_noise():
        bound = 3 * mean_gap(stock(request), expected) + 0.05
    inputs = request.inputs | {"prompt": "sunset sky over mountains"}
    other = stock(Request(inputs, request.seed, request.params))
    assert mean_gap(made, expected) <= bound < mean_gap(other, expected)


class Writer:
    """A tiny language model with random weights, in `folder`."""

    def __init__(self, name, folder):
        self.folder = folder
        save_random_model(getattr(transformers, f"{name}Config")(**ARCHITECTURES[name]), folder)

    def write(self, omni):
        pairs = zip(PROMPTS, COUNTS, strict=True)
        requests = [Request({"prompt": p}, params={"p": {"max_tokens": n}}) for p, n in pairs]
        return all_results(omni, requests)

    def check(self, results, device, dtype):
        self.check_tokens([result["p"].token_ids for result in results], device, dtype)

    def check_tokens(self, answers, device, dtype):
        """Each token is stock's greedy choice, or ties with it within rounding. The same test
        rejects the answer to another prompt."""
        load = transformers.AutoModelForCausalLM.from_pretrained
        model = load(self.folder, dtype=getattr(torch, dtype)).to(device)
        assert [*map(len, answers)] == COUNTS
        for number, prompt in enumerate(PROMPTS):
            assert max(shortfalls(model, prompt, answers[number])) <= 1
            assert max(shortfalls(model, prompt, answers[number - 1])) > 1
