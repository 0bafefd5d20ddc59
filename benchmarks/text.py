"""Compares the text stage with transformers' `generate` on a padded batch."""

import copy
import operator
import random
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import pairwise
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from omnistage import Request, SyncOrchestrator, TextDelta
from omnistage.workers.model.linear import prepack
from training.sentences import SENTENCES

from .race import all_at_once, race, text_stage

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def mixed_requests(
    seed: int, count: int, read: tuple[int, int], written: tuple[int, int]
) -> tuple[list[str], list[int]]:
    """Return prompts and their answers' lengths. Both are spaced evenly, and paired at random."""

    def evenly(least: int, most: int) -> list[int]:
        return [round(least + (most - least) * i / (count - 1)) for i in range(count)]

    rng, tokenizer = random.Random(seed), AutoTokenizer.from_pretrained(MODEL)
    counts, prompts = rng.sample(evenly(*written), count), []
    for length in evenly(*read):
        story = ", then ".join(sentence for sentence, _, _ in rng.sample(SENTENCES, len(SENTENCES)))
        prompts.append(tokenizer.decode(tokenizer(story).input_ids[:length]))
    return prompts, counts


def padded_generate(
    model: Any, tokenizer: Any, prompts: list[str], counts: list[int]
) -> list[list[int]]:
    """Generate one batch, which runs until its longest answer is done. No answer ends early."""
    model.generation_config.eos_token_id = None
    batch = tokenizer(prompts, padding=True, return_tensors="pt").to(model.device)
    made = model.generate(**batch, max_new_tokens=max(counts), do_sample=False)
    rows = made[:, batch.input_ids.shape[1] :].tolist()
    return [row[:count] for row, count in zip(rows, counts, strict=True)]


def run(repeats: int, device: str) -> None:
    tokenizer = AutoTokenizer.from_pretrained(MODEL, padding_side="left")
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32).to(device)
    prompts, counts = mixed_requests(0, 16, (40, 200), (8, 64))

    def padded(model: Any, _: int) -> list[list[int]]:
        return padded_generate(model, tokenizer, prompts, counts)

    def served(_: int) -> list[list[int]]:
        pairs = zip(prompts, counts, strict=True)
        requests = [Request(prompt, params={"w": {"max_tokens": count}}) for prompt, count in pairs]
        return [result["w"].token_ids for result in all_at_once(omni, requests)]

    contenders: dict[str, Any] = {"padded generate": partial(padded, model)}
    if device == "cpu":  # shows how much of the gain is our linear layers, and not our batching
        prepack(packed := copy.deepcopy(model))
        contenders["padded generate on our prepacked weights"] = partial(padded, packed)
    with text_stage(MODEL, device, "float32", defaults={"raw": True, "ignore_eos": True}) as omni:
        race("Text, 16 mixed requests", contenders | {"omnistage": served}, operator.eq, repeats)


def run_chunks(repeats: int, device: str) -> None:
    """Measure chunked prefill while a prompt of 1,000 tokens arrives.

    The figures are the longest gap between another stream's tokens, and the time that the long
    prompt waits for its own first token.
    """
    story = ", then ".join(sentence for sentence, _, _ in SENTENCES)
    long = (AutoTokenizer.from_pretrained(MODEL)(story).input_ids * 1000)[:1000]

    def interrupted(omni: SyncOrchestrator, _: int) -> dict[str, Any]:
        def ask() -> tuple[list[int], float]:
            began = time.perf_counter()
            result = omni.generate({"prompt": long}, params={"w": {"max_tokens": 1}})
            return result["w"].token_ids, time.perf_counter() - began

        times, text = [], ""
        with ThreadPoolExecutor(1) as pool, omni.stream("1, 2, 3, 4,") as events:
            for event in events:
                if isinstance(event, TextDelta):
                    times.append(time.perf_counter())
                    text += event.text
                    if len(times) == 4:
                        asked = pool.submit(ask)
        tokens, wait = asked.result()
        return {"made": (text, tokens), "gap": max(b - a for a, b in pairwise(times)), "wait": wait}

    def serve(**options: Any) -> SyncOrchestrator:
        defaults = {"raw": True, "ignore_eos": True, "max_tokens": 32}
        return text_stage(MODEL, device, "float32", defaults=defaults, **options)

    with serve(prefill_chunk=1024) as whole, serve() as chunked:
        contenders: dict[str, Any] = {
            "the prompt in one step": partial(interrupted, whole),
            "the prompt in chunks": partial(interrupted, chunked),
        }
        for work, figure in (("A stream's longest gap", "gap"), ("The long prompt's wait", "wait")):
            measure = operator.itemgetter(figure)
            race(work, contenders, lambda a, b: a["made"] == b["made"], repeats, measure)
