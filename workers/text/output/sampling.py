"""Picks one request's next token. Its draws are its own, so its neighbours never change them."""

from collections import Counter
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import EpsilonLogitsWarper, EtaLogitsWarper, TopHLogitsWarper, TypicalLogitsWarper

from ....stages.types.text import TextRequest
from ....transport.errors import InvalidRequest
from ..sequence import EMBEDDED, Sequence

# What `generate` uses when the generation config is silent too.
_NEUTRAL = {"temperature": 1.0, "top_k": 50, "top_p": 1.0, "min_p": 0.0, "repetition_penalty": 1.0}
# A generation config's last filters, in the order of `generate`.
_CUTOFFS: dict[str, Any] = {
    "typical_p": TypicalLogitsWarper,
    "epsilon_cutoff": EpsilonLogitsWarper,
    "eta_cutoff": EtaLogitsWarper,
}


class Sampler:
    def __init__(self, request: TextRequest, generation: Any, vocabulary: int) -> None:
        self.settled: dict[str, Any] = {"seed": request.seed}
        for name, neutral in _NEUTRAL.items():
            sources = (getattr(request, name), getattr(generation, name, None), neutral)
            self.settled[name] = next(value for value in sources if value is not None)
        asked = (request.temperature, request.top_k, request.top_p, request.min_p)
        if not generation.do_sample and all(value is None for value in asked):
            self.settled["temperature"] = 0.0
        self._random = np.random.default_rng(request.seed)
        self._presence = request.presence_penalty or 0.0
        self._frequency = request.frequency_penalty or 0.0
        bias = {int(token): bias for token, bias in (request.logit_bias or {}).items()}
        if max(bias, default=0) >= vocabulary:
            raise InvalidRequest(f"logit_bias: the model's token ids are below {vocabulary}")
        self._bias = (torch.tensor([*bias]), torch.tensor([*bias.values()])) if bias else None
        self._top_h = generation.top_h and TopHLogitsWarper(generation.top_h)
        self._cutoffs = [
            warper(value)
            for name, warper in _CUTOFFS.items()
            if 0 < (value := getattr(generation, name) or 0) < 1
        ]
        self._seen: set[int] = set()
        self._made: Counter[int] = Counter()
        self._counted = 0
        self._skipped: list[int | None] = []

    def as_arguments(self) -> dict[str, Any]:
        """The settled parameters, as `generate` takes them."""
        if not self.settled["temperature"]:
            return {"do_sample": False, "repetition_penalty": self.settled["repetition_penalty"]}
        given = {name: self.settled[name] for name in _NEUTRAL}
        return given | {"do_sample": True, "top_k": max(given["top_k"], 0)}

    def skip(self, allowed: list[int] | None) -> None:
        """For a token that an earlier attempt picked: later ones get the draws they would have."""
        if self.settled["temperature"]:
            self._skipped.append(None if allowed is None else len(allowed))

    def pick(self, logits: Tensor, sequence: Sequence, allowed: list[int] | None) -> int:
        """May overwrite `logits`."""
        for count in self._skipped:
            self._random.standard_exponential(count or len(logits))
        self._skipped.clear()
        self._penalise(logits, sequence)
        if allowed is None:
            return self._draw(logits)
        return allowed[self._draw(logits[allowed])]

    def _penalise(self, logits: Tensor, sequence: Sequence) -> None:
        self._seen.update(sequence.tokens[self._counted :])
        self._made.update(sequence.tokens[max(self._counted, sequence.prompt_length) :])
        self._counted = len(sequence.tokens)
        if (penalty := self.settled["repetition_penalty"]) != 1:
            self._seen.discard(EMBEDDED)
            # An image's placeholder may have no logit.
            seen = torch.tensor(list(self._seen), dtype=torch.long)
            seen = seen[seen < len(logits)]
            scores = logits[seen]
            logits[seen] = torch.where(scores < 0, scores * penalty, scores / penalty)
        if self._made and (self._presence or self._frequency):
            counts = torch.tensor(list(self._made.values()))
            logits[list(self._made)] -= self._presence + self._frequency * counts
        if self._bias:
            logits.index_add_(0, *self._bias)

    def _draw(self, logits: Tensor) -> int:
        temperature, top_k = self.settled["temperature"], self.settled["top_k"]
        top_p, min_p = self.settled["top_p"], self.settled["min_p"]
        if temperature == 0:
            return int(logits.numpy().argmax())
        # An exponential race, with each draw tied to a token's id: unlike a walk along the
        # cumulative distribution, it lets a rounding error change the winner only in a near tie.
        waits = self._random.standard_exponential(len(logits))
        tokens = torch.arange(len(logits))
        if self._top_h:
            logits = logits.masked_fill(_dropped(self._top_h, logits / temperature), -torch.inf)
        if top_k > 0 or top_p < 1:
            logits, tokens = logits.topk(top_k if 0 < top_k < len(logits) else len(logits))
        chances = ((logits.double() - logits.max()) / temperature).softmax(-1)
        if top_p < 1:
            chances[chances.cumsum(-1) - chances >= top_p] = 0
        chances[chances < min_p * chances.max()] = 0
        for cutoff in self._cutoffs:
            chances[_dropped(cutoff, chances.log())] = 0
        return int(tokens[(chances / torch.from_numpy(waits)[tokens]).argmax()])


def _dropped(warper: Any, logits: Tensor) -> Tensor:
    scores: Tensor = warper(None, logits[None])[0]
    return scores.isneginf()
