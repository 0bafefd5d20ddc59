"""Samples one request's next token on the CPU."""

from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import EpsilonLogitsWarper, EtaLogitsWarper, TopHLogitsWarper, TypicalLogitsWarper

from ....stages.types.text import TextRequest
from ....transport.errors import InvalidRequest
from ..sequence import EMBEDDED, Sequence

# What `generate` uses when neither the request nor the generation config has a value.
_NEUTRAL = {"temperature": 1.0, "top_k": 50, "top_p": 1.0, "min_p": 0.0, "repetition_penalty": 1.0}
# The filters that only a generation config can set, in the order in which `generate` applies them.
_CUTOFFS: dict[str, Any] = {
    "typical_p": TypicalLogitsWarper,
    "epsilon_cutoff": EpsilonLogitsWarper,
    "eta_cutoff": EtaLogitsWarper,
}


class Sampler:
    """Applies penalties and filters, then draws a token.

    Each request has its own random generator, so other requests never change its draws. `settled`
    holds the parameters in effect, after the defaults of the model's generation config."""

    def __init__(self, request: TextRequest, config: Any, vocab_size: int) -> None:
        self.settled: dict[str, Any] = {"seed": request.seed}
        for name, neutral in _NEUTRAL.items():
            sources = (getattr(request, name), getattr(config, name, None), neutral)
            self.settled[name] = next(value for value in sources if value is not None)
        asked = (request.temperature, request.top_k, request.top_p, request.min_p)
        if not config.do_sample and all(value is None for value in asked):
            self.settled["temperature"] = 0.0
        self._random = np.random.default_rng(request.seed)
        self._presence = request.presence_penalty or 0.0
        self._frequency = request.frequency_penalty or 0.0
        bias = {int(token): bias for token, bias in (request.logit_bias or {}).items()}
        if max(bias, default=0) >= vocab_size:
            raise InvalidRequest(f"logit_bias: the model's token ids are below {vocab_size}")
        self._bias = (torch.tensor([*bias]), torch.tensor([*bias.values()])) if bias else None
        self._top_h = config.top_h and TopHLogitsWarper(config.top_h)
        self._cutoffs = [
            warper(value)
            for name, warper in _CUTOFFS.items()
            if 0 < (value := getattr(config, name) or 0) < 1
        ]
        self._seen: set[int] = set()
        self._counted = 0
        self._skipped: list[int | None] = []

    def as_arguments(self) -> dict[str, Any]:
        """Return the settled parameters as `generate` takes them."""
        if not self.settled["temperature"]:
            return {"do_sample": False, "repetition_penalty": self.settled["repetition_penalty"]}
        given = {name: self.settled[name] for name in _NEUTRAL}
        return given | {"do_sample": True, "top_k": max(given["top_k"], 0)}

    def skip(self, allowed: list[int] | None) -> None:
        """Skip the draw of a token that an earlier attempt picked, so that later draws match."""
        if self.settled["temperature"]:
            self._skipped.append(None if allowed is None else len(allowed))

    def pick(self, logits: Tensor, sequence: Sequence, allowed: list[int] | None) -> int:
        """Return the next token, from among `allowed` if that is given. Overwrites `logits`."""
        for count in self._skipped:
            self._random.standard_exponential(count or len(logits))
        self._skipped.clear()
        self._penalise(logits, sequence)
        if allowed is None:
            return self._draw(logits)
        return allowed[self._draw(logits[allowed])]

    def _penalise(self, logits: Tensor, sequence: Sequence) -> None:
        """Apply the penalties and `logit_bias` in place."""
        self._seen.update(sequence.tokens[self._counted :])
        self._counted = len(sequence.tokens)
        if (penalty := self.settled["repetition_penalty"]) != 1:
            self._seen.discard(EMBEDDED)
            # An image's placeholder may have no logit.
            seen = torch.tensor(list(self._seen), dtype=torch.long)
            seen = seen[seen < len(logits)]
            scores = logits[seen]
            logits[seen] = torch.where(scores < 0, scores * penalty, scores / penalty)
        if self._presence or self._frequency:
            generated = torch.tensor(sequence.tokens[sequence.prompt_length :], dtype=torch.long)
            tokens, counts = generated.unique(return_counts=True)
            logits[tokens] -= self._presence + self._frequency * counts
        if self._bias:
            logits.index_add_(0, *self._bias)

    def _draw(self, logits: Tensor) -> int:
        """Apply the temperature and the filters, and return the index of the drawn token."""
        temperature, top_k = self.settled["temperature"], self.settled["top_k"]
        top_p, min_p = self.settled["top_p"], self.settled["min_p"]
        if temperature == 0:
            return int(logits.numpy().argmax())
        # This is an exponential race, with each draw tied to a token id. Unlike a walk along the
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
    """Return a mask of the tokens that one of transformers' warpers bans."""
    scores: Tensor = warper(None, logits[None])[0]
    return scores.isneginf()
