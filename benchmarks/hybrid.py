"""Times the text stage against `generate` on hybrid models, which cannot be packed."""

import operator
import random
import tempfile
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM

from .race import race, served_answers, text_stage
from .random_text import padded_answers, random_prompts, save_random_model

SHAPE = {
    "vocab_size": 32_000,
    "hidden_size": 768,
    "intermediate_size": 2048,
    "num_hidden_layers": 12,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "tie_word_embeddings": True,
}
DELTA_RULE = {"linear_num_key_heads": 6, "linear_num_value_heads": 6, "head_dim": 128}
CONVOLUTION = {
    "layer_types": ["conv", "conv", "full_attention"] * 4,
    "block_auto_adjust_ff_dim": False,
}


def run(repeats: int, device: str) -> None:
    """Both families keep their published mix of layers, and their size of a recurrent state."""
    _race("Qwen3.5", AutoConfig.for_model("qwen3_5_text", **SHAPE, **DELTA_RULE), repeats, device)
    _race("LFM2", AutoConfig.for_model("lfm2", **SHAPE, **CONVOLUTION), repeats, device)


def _race(family: str, config: Any, repeats: int, device: str) -> None:
    prompts = random_prompts(0, [40 + 160 * i // 15 for i in range(16)], config.vocab_size)
    counts = random.Random(0).sample([8 + 56 * i // 15 for i in range(16)], 16)
    work = list(zip(prompts, counts, strict=True))

    with tempfile.TemporaryDirectory() as folder:
        save_random_model(config, folder, torch.bfloat16)  # as published
        model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32).to(device)
        contenders: dict[str, Any] = {
            "one at a time": lambda _: [padded_answers(model, [each])[0] for each in work],
            "padded generate": lambda _: padded_answers(model, work),
        }
        with text_stage(folder, device, "float32") as omni:
            contenders["omnistage"] = lambda _: served_answers(omni, work)
            title = f"{family} of {model.num_parameters() / 1e6:.0f}M, 16 mixed requests"
            race(title, contenders, operator.eq, repeats)
