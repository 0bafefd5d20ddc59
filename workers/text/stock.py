"""The path for any architecture: each request is the model's own `generate`, on its own cache,
parked in a greenlet between tokens."""

import math
from typing import Any

import torch
from greenlet import getcurrent, greenlet
from torch import Tensor

from ..engine import ALONE
from ..scheduler import Need
from .sequence import Sequence, check_finite


class StockRunner:
    def __init__(self, model: Any) -> None:
        self._model = model
        self._calls: dict[Sequence, greenlet] = {}

    def need(self, sequence: Sequence) -> Need:
        return ALONE

    def forward(self, sequences: list[Sequence]) -> list[Tensor | None]:
        (sequence,) = sequences
        if sequence not in self._calls:
            self._calls[sequence] = greenlet(lambda: self._generate(sequence))
        logits = self._calls[sequence].switch()
        check_finite(logits)
        return [logits]

    def _generate(self, sequence: Sequence) -> None:
        worker = getcurrent().parent
        assert worker is not None

        def our_choice(seen: Tensor, scores: Tensor) -> Tensor:
            position = seen.shape[1]
            if position == len(sequence.tokens):
                worker.switch(scores[0].cpu())
            chosen = torch.full_like(scores, -math.inf)
            chosen[0, sequence.tokens[position]] = 0
            return chosen

        prompt = torch.tensor([sequence.tokens], device=self._model.device)
        self._model.generate(
            prompt,
            attention_mask=torch.ones_like(prompt),
            logits_processor=[our_choice],
            max_new_tokens=sequence.size - len(sequence.tokens),
            do_sample=False,
            num_beams=1,
            repetition_penalty=1.0,  # the sampler applies it
            **({"eos_token_id": torch.iinfo(torch.int32).max} if sequence.ignore_eos else {}),
        )
        raise RuntimeError("the model's generation config ended `generate` early")

    @torch.inference_mode()
    def release(self, sequence: Sequence) -> None:
        if call := self._calls.pop(sequence, None):
            call.throw()

    def held_bytes(self) -> None:
        return None

    def drop_cache(self) -> None:
        """Each request's own has gone with it."""

    reserve_cache = drop_cache


@torch.inference_mode()
def can_take_turns(model: Any) -> bool:
    """False for a model that keeps a request's state on its layers, as RecurrentGemma does."""

    def last_logits(prompts: list[list[int]]) -> Tensor:
        runner = StockRunner(model)
        sequences = [Sequence(prompt, 2, 5, ignore_eos=True) for prompt in prompts]
        for sequence in 2 * sequences:
            (logits,) = runner.forward([sequence])
            sequence.tokens.append(5)
        for sequence in sequences:
            runner.release(sequence)
        assert logits is not None
        return logits

    alone, second = last_logits([[3, 4]]), last_logits([[6, 7], [3, 4]])
    return torch.allclose(alone, second, atol=1e-4 if model.dtype == torch.float32 else 0.05)
