"""Samples a request's tokens exactly as `generate` does, but from the request's own generator."""

from collections.abc import Sequence

import torch
from torch import Tensor
from transformers import (
    RepetitionPenaltyLogitsProcessor,
    SuppressTokensLogitsProcessor,
    TemperatureLogitsWarper,
    TopKLogitsWarper,
    TopPLogitsWarper,
)

from omnistage.plugin import require_finite

from . import TalkerRequest, ThinkerRequest


class Sampler:
    """Picks tokens, and keeps them in `tokens`. `settled` holds the parameters in effect."""

    def __init__(
        self, request: ThinkerRequest | TalkerRequest, prompt: list[int], banned: Sequence[int] = ()
    ) -> None:
        temperature, top_k, top_p = request.temperature, request.top_k, request.top_p
        if temperature is None:
            temperature = 0.0 if top_k is None and top_p is None else 1.0
        top_k, top_p = 50 if top_k is None else top_k, top_p or 1.0
        penalty = request.repetition_penalty
        self.settled = {"temperature": temperature, "top_k": top_k, "top_p": top_p}
        self.settled |= {"repetition_penalty": penalty, "seed": request.seed}
        self.settled["max_tokens"] = request.max_tokens
        self.generator = torch.Generator().manual_seed(request.seed)
        self.tokens: list[int] = []
        self._seen = set(prompt)
        self._greedy = not temperature
        self._filters = [RepetitionPenaltyLogitsProcessor(penalty)] if penalty != 1 else []
        self._filters += [SuppressTokensLogitsProcessor(banned)] if banned else []
        if not self._greedy:
            self._filters.append(TemperatureLogitsWarper(temperature))
            self._filters += [TopKLogitsWarper(top_k)] if top_k else []
            self._filters += [TopPLogitsWarper(top_p)] if top_p < 1 else []

    def pick(self, logits: Tensor) -> int:
        require_finite(logits, "the logits")
        seen, scores = torch.tensor([list(self._seen)]), logits[None]
        for apply in self._filters:
            scores = apply(seen, scores)
        if self._greedy:
            token = int(scores.argmax())
        else:
            token = int(torch.multinomial(scores.softmax(-1), 1, generator=self.generator))
        self.tokens.append(token)
        self._seen.add(token)
        return token
