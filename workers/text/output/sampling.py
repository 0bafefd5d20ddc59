"""Samples the next token of all of a step's requests in one batch, on the model's device."""

from collections import Counter
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import EpsilonLogitsWarper, EtaLogitsWarper, TopHLogitsWarper, TypicalLogitsWarper

from ....stages.types.text import TextRequest
from ....transport.errors import InvalidRequest
from ..sequence import Sequence

NO_TOKEN = -1  # What `sample` gives for a row in which every token is banned.
# What `generate` uses when neither the request nor the generation config has a value.
_NEUTRAL = {"temperature": 1.0, "top_k": 50, "top_p": 1.0, "min_p": 0.0, "repetition_penalty": 1.0}
# The filters that only a generation config can set, in the order in which `generate` applies them.
_CUTOFFS: dict[str, Any] = {
    "typical_p": TypicalLogitsWarper,
    "epsilon_cutoff": EpsilonLogitsWarper,
    "eta_cutoff": EtaLogitsWarper,
}
_BLOCK = 256  # Tokens in a block of `_race`.


class Sampler:
    """One request's sampling parameters, and the tokens that its penalties apply to.

    `settled` holds the parameters in effect, after the defaults of the generation config."""

    def __init__(
        self, request: TextRequest, sequence: Sequence, config: Any, vocab_size: int
    ) -> None:
        self.settled: dict[str, Any] = {"seed": request.seed}
        for name, neutral in _NEUTRAL.items():
            sources = (getattr(request, name), getattr(config, name, None), neutral)
            self.settled[name] = next(value for value in sources if value is not None)
        asked = (request.temperature, request.top_k, request.top_p, request.min_p)
        if not config.do_sample and all(value is None for value in asked):
            self.settled["temperature"] = 0.0
        self.repetition_penalty = self.settled["repetition_penalty"]
        self._sequence, self._counted = sequence, 0
        self._seen: set[int] = set()
        self._generated = Counter[int]()
        self._presence = request.presence_penalty or 0.0
        self._frequency = request.frequency_penalty or 0.0
        self._bias = {int(token): bias for token, bias in (request.logit_bias or {}).items()}
        if max(self._bias, default=0) >= vocab_size:
            raise InvalidRequest(f"logit_bias: the model's token ids are below {vocab_size}")

    def as_arguments(self) -> dict[str, Any]:
        """Return the settled parameters as `generate` takes them."""
        if not self.settled["temperature"]:
            return {"do_sample": False, "repetition_penalty": self.settled["repetition_penalty"]}
        given = {name: self.settled[name] for name in _NEUTRAL}
        return given | {"do_sample": True, "top_k": max(given["top_k"], 0)}

    @property
    def penalises(self) -> bool:
        return bool(self.repetition_penalty != 1 or self._presence or self._frequency or self._bias)

    def penalties(self, width: int) -> tuple[dict[int, float], dict[int, float]]:
        """Return by token what to divide its logit by, and then what to add to it."""
        tokens, start = self._sequence.tokens, self._sequence.prompt_length
        if self.repetition_penalty != 1:  # An embedding or an image's placeholder has no logit.
            self._seen.update(token for token in tokens[self._counted :] if 0 <= token < width)
        if self._presence or self._frequency:
            self._generated.update(tokens[max(start, self._counted) :])
        self._counted, added = len(tokens), dict(self._bias)
        for token, count in self._generated.items():
            added[token] = added.get(token, 0) - self._presence - self._frequency * count
        return dict.fromkeys(self._seen, self.repetition_penalty), added

    def waits(self, count: int) -> Any:
        """Return exponential draws that depend only on the seed and on the token's position.

        So no neighbour, device, retry or preemption changes them."""
        position = len(self._sequence.tokens) - self._sequence.prompt_length
        random = np.random.default_rng([(self.settled["seed"] or 0) % 2**64, position])
        return random.standard_exponential(count, np.float32) + 1e-30


def sample(logits: Tensor, samplers: list[Sampler], config: Any) -> list[int]:
    """Return a token for each row of float32 `logits`, which this overwrites."""
    penalties = {at: s.penalties(logits.shape[1]) for at, s in enumerate(samplers) if s.penalises}
    if penalties:
        _penalise(logits, penalties)
    # On a CPU, numpy finds the largest value several times as fast as torch.
    tokens = torch.from_numpy(logits.numpy().argmax(-1)) if logits.is_cpu else logits.argmax(-1)
    peaks = logits.gather(1, tokens[:, None])
    if rows := [at for at, sampler in enumerate(samplers) if sampler.settled["temperature"]]:
        drawing = slice(None) if len(rows) == len(samplers) else rows
        own = [samplers[at] for at in rows]
        chances = _chances(logits[drawing].sub_(peaks[drawing]), own, config)
        tokens[drawing] = _race(chances, own)
    return tokens.where(peaks[:, 0].isfinite(), NO_TOKEN).tolist()


def _penalise(logits: Tensor, penalties: Mapping[int, tuple[dict[int, float], ...]]) -> None:
    flat, width = logits.view(-1), logits.shape[1]

    def entries(kind: int) -> tuple[Tensor, Tensor]:
        own = [(row, each[kind]) for row, each in penalties.items()]
        where = np.concatenate([np.fromiter(values, np.int64) + row * width for row, values in own])
        what = np.concatenate([np.fromiter(values.values(), np.float32) for _, values in own])
        return torch.from_numpy(where).to(flat.device), torch.from_numpy(what).to(flat.device)

    seen, factors = entries(0)
    scores = flat[seen]
    flat[seen] = torch.where(scores < 0, scores * factors, scores / factors)
    flat.index_add_(0, *entries(1))


def _chances(scores: Tensor, samplers: list[Sampler], config: Any) -> Tensor:
    """Apply the temperature and the filters to scores that peak at 0. The best token gets 1."""
    width, settings = scores.shape[1], [sampler.settled for sampler in samplers]
    counts = [each["top_k"] if 0 < each["top_k"] < width else width for each in settings]
    columns = [[max(each["temperature"], 1e-30), each["top_p"], each["min_p"]] for each in settings]
    temperature, top_p, least = scores.new_tensor(columns).T[..., None]
    scores.div_(temperature)
    if config.top_h:
        scores = TopHLogitsWarper(config.top_h)(None, scores)
    chances = scores.exp_()
    pairs = zip(counts, settings, strict=True)
    if ranked := max(count if count < width or each["top_p"] < 1 else 0 for count, each in pairs):
        largest = _largest(chances, ranked)
        count = torch.tensor(counts, device=scores.device)[:, None]
        largest.masked_fill_(torch.arange(ranked, device=scores.device) >= count, 0)
        totals = largest.cumsum(-1)
        within_p = (totals - largest < top_p * totals[:, -1:]).sum(-1, keepdim=True)
        kept = torch.where(top_p < 1, within_p, count)
        last = largest.gather(1, kept.clamp(1, ranked) - 1)
        least = least.maximum(last.where(kept < width, 0))
    chances.masked_fill_(chances < least, 0)
    for name, warper in _CUTOFFS.items():
        if 0 < (value := getattr(config, name) or 0) < 1:
            chances = warper(value)(None, chances.log()).exp()
    return chances


def _largest(values: Tensor, count: int) -> Tensor:
    """Return each row's `count` largest values, in falling order."""
    if not values.is_cpu:
        return values.topk(count).values
    rows = values.numpy()  # numpy sorts with vector instructions, and torch does not.
    rows = np.partition(rows, -count)[:, -count:] if count < rows.shape[1] else rows
    return torch.from_numpy(np.sort(rows)).flip(-1)


def _race(chances: Tensor, samplers: list[Sampler]) -> Tensor:
    """Draw a token from each row: by an exponential race among blocks, then within the winner.

    Unlike a walk along the cumulative distribution, a race lets a rounding error change the result
    only in a near tie. Two rounds need far fewer random numbers than one."""
    padded = torch.nn.functional.pad(chances, (0, -chances.shape[1] % _BLOCK))
    blocks = padded.view(len(chances), -1, _BLOCK)
    waits = np.stack([sampler.waits(blocks.shape[1] + _BLOCK) for sampler in samplers])
    outer, inner = torch.from_numpy(waits).to(chances.device).split([blocks.shape[1], _BLOCK], 1)
    winners = (blocks.sum(-1) / outer).argmax(-1)
    within = blocks[torch.arange(len(blocks), device=blocks.device), winners]
    tokens: Tensor = winners * _BLOCK + (within / inner).argmax(-1)
    return tokens
