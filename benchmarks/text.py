"""The text stage, against transformers' padded batch `generate`."""

import copy
import operator
import random
from functools import partial
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from omnistage import Request, SyncOrchestrator
from omnistage.workers.text.linear import prepack
from training.sentences import SENTENCES

from .race import all_at_once, race

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def run(repeats: int, device: str) -> None:
    tokenizer = AutoTokenizer.from_pretrained(MODEL, padding_side="left")
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32).to(device)
    model.generation_config.eos_token_id = None  # every request runs to its own length

    # Lengths spread evenly over 40-200 prompt tokens and 8-64 new ones, paired at random.
    rng = random.Random(0)
    counts = rng.sample([round(8 + 56 * i / 15) for i in range(16)], 16)
    prompts = []
    for i in range(16):
        story = ", then ".join(sentence for sentence, _, _ in rng.sample(SENTENCES, len(SENTENCES)))
        prompts.append(tokenizer.decode(tokenizer(story).input_ids[: round(40 + 160 * i / 15)]))

    def padded(model: Any, _: int) -> list[list[int]]:
        batch = tokenizer(prompts, padding=True, return_tensors="pt").to(device)
        made = model.generate(**batch, max_new_tokens=max(counts), do_sample=False)
        rows = made[:, batch.input_ids.shape[1] :].tolist()
        return [row[:count] for row, count in zip(rows, counts, strict=True)]

    def served(_: int) -> list[list[int]]:
        pairs = zip(prompts, counts, strict=True)
        requests = [Request(prompt, params={"w": {"max_tokens": count}}) for prompt, count in pairs]
        return [result["w"].token_ids for result in all_at_once(omni, requests)]

    contenders: dict[str, Any] = {"padded generate": partial(padded, model)}
    if device == "cpu":  # shows how much of the gain is our linear layers, and not our batching
        prepack(packed := copy.deepcopy(model))
        contenders["padded generate on our prepacked weights"] = partial(padded, packed)
    stage = {"type": "text", "model": MODEL, "device": device, "dtype": "float32"}
    options = {"prefix_reuse": False, "defaults": {"raw": True, "ignore_eos": True}}
    with SyncOrchestrator({"stages": {"w": stage | options}}) as omni:
        race("Text, 16 mixed requests", contenders | {"omnistage": served}, operator.eq, repeats)
