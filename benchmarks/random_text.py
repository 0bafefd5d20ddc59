"""Language models with random weights, which need no download, and a check of their answers."""

import random
from pathlib import Path
from typing import Any

import torch
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import AutoModelForCausalLM, PreTrainedTokenizerFast

from omnistage.workers.model.tolerance import rounding_noise


def save_random_model(
    config: Any, folder: Path | str, dtype: torch.dtype = torch.float32, device: str = "cpu"
) -> None:
    """Save a model that has no end token, and whose words are `w0`, `w1` and so on."""
    config.bos_token_id = config.eos_token_id = config.pad_token_id = None
    torch.manual_seed(0)
    with torch.device(device):
        AutoModelForCausalLM.from_config(config, dtype=dtype).save_pretrained(folder)
    words = Tokenizer(models.WordLevel({f"w{n}": n for n in range(config.vocab_size)}, "w0"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(folder)


def random_prompts(seed: int, lengths: list[int], vocab_size: int) -> list[list[int]]:
    draws = random.Random(seed)
    return [draws.choices(range(1, vocab_size), k=length) for length in lengths]


@torch.no_grad()
def shortfalls(model: Any, prompt: list[int], answer: list[int]) -> list[float]:
    """Return how far each token's logit in the stock `model` is below the best one.

    A value of 1 is as far as rounding can explain. In 16 bits, two correct greedy answers diverge
    at their first near tie, so they cannot be compared token by token. This function runs the
    answer itself through the model instead.
    """

    def logits() -> torch.Tensor:
        tokens = torch.tensor([prompt + answer[:-1]], device=model.device)
        made: torch.Tensor = model(tokens, logits_to_keep=len(answer)).logits[0].float()
        return made

    expected = logits()
    with rounding_noise():
        noise = (logits() - expected).abs().max()
    chosen = expected[range(len(answer)), answer]
    return ((expected.amax(-1) - chosen) / (3 * noise)).tolist()


def all_greedy(
    model: Any, work: list[tuple[list[int], int]], _baseline: Any, answers: list[list[int]]
) -> bool:
    """Return whether each answer has its full length, and is greedy to within rounding."""
    pairs = zip(work, answers, strict=True)
    return all(len(a) == n and max(shortfalls(model, p, a)) <= 1 for (p, n), a in pairs)


def padded_answers(model: Any, work: list[tuple[list[int], int]]) -> list[list[int]]:
    """Generate one padded batch, which runs until its longest answer is done."""
    longest = max(len(prompt) for prompt, _ in work)
    rows = torch.tensor([[0] * (longest - len(p)) + p for p, _ in work], device=model.device)
    most = max(count for _, count in work)
    made = model.generate(
        rows, attention_mask=(rows != 0).long(), max_new_tokens=most, do_sample=False
    )
    return [row[:n] for row, (_, n) in zip(made[:, longest:].tolist(), work, strict=True)]
