"""Serves any architecture: each request is a call of the model's own `generate`, on a stock cache.

A step advances each call by one forward, and a `Merger` lets those forwards share layers."""

import logging
import math
from collections.abc import Collection
from itertools import count
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import GenerationMixin

from ...model.engine import global_generators
from ...model.merged.merger import MergedCall, Merger, layers_of
from ...model.merged.module_state import ModuleState
from ...model.merged.verdicts import tensors_in
from ...model.parking import park
from ...runtime.engine import ALONE
from ...runtime.finite import NonFiniteOutput
from ...runtime.scheduler import Need
from ..generation_config import PROCESSORS
from ..sequence import BeamSearch, Sequence
from .runner import FEATURES, KEPT_PREFIXES, Runner, checked_logits, to_model

log = logging.getLogger(__name__)

# These are off in `generate`, because our sampler and answer apply them.
_PLAIN = dict.fromkeys((*PROCESSORS, "stop_strings", "renormalize_logits")) | {
    "do_sample": False,
    "num_beams": 1,
    "min_length": 0,
    "repetition_penalty": 1.0,
    "eos_token_id": torch.iinfo(torch.int32).max,
}
_FREE_PADDING = 128  # In tokens. Padding this much costs less than a second stack.
_MEASURE_EVERY = 32  # In tokens. Walking a cache takes about as long as a small layer.


class _Finished(NamedTuple):
    """The state of a finished request, from which a prompt that extends `tokens` goes on."""

    key: Any
    tokens: list[int]
    cache: Any
    module_state: list[Any]
    size: int


class _Generate(MergedCall):
    """One request's `generate`. It parks after each forward, with the logits if they are wanted."""

    cache: Any = None
    read = 0  # The tokens that are in the cache.
    scans_by_token = False
    decodes = False  # The prompt has been read.
    measured: tuple[int, int] | None = None  # A number of tokens, and the cache's bytes at those.

    def __init__(self, model: Any, sequence: Sequence, first: int, options: dict[str, Any]) -> None:
        """`generate` gets the tokens before `first` as its prompt."""
        search = sequence.search  # Only a beam search samples by itself.
        generators = global_generators(model.device) if search else ()
        super().__init__(None, generators, search.seed if search else 0)
        self.model, self.sequence, self.first, self.options = model, sequence, first, options

    @property
    def length(self) -> int:
        return self.read + self.sequence.source_length

    def run(self) -> Tensor:
        FEATURES.set(self.sequence.features)
        if search := self.sequence.search:
            return self._search(search)
        positions = count(self.first)

        def force_token(seen: Tensor, scores: Tensor) -> Tensor:
            """Park with the logits, then make `generate` take our sampler's token."""
            self.read, self.decodes = next(positions), True
            park(scores[0] if self.read == len(self.sequence.tokens) else None)
            forced = scores.new_zeros(1, self.sequence.tokens[self.read] + 1)
            forced[0, -1] = 1
            return forced

        self._generate(force_token, _PLAIN)
        raise RuntimeError("the model's generation config ended `generate` early")

    def on_forward(self, module: Any, inputs: dict[str, Any], output: Any) -> None:
        """Note the cache, and end the step after each chunk of a prompt but the last."""
        self.cache = getattr(output, "cache", self.cache)
        if self.scans_by_token and self.cache is not None:
            self.cache.get_recurrent_states_to_keep = _all_states
        if module is self.model and "prefill_chunk_size" in self.options and not self.decodes:
            self.read += inputs["input_ids"].shape[1]
            if self.read < self.first:
                park()

    def _search(self, search: BeamSearch) -> Tensor:
        """Run a beam search, parking at each step. The answer goes to `search.found`."""
        starts: list[int] = []

        def pause(seen: Tensor, scores: Tensor) -> Tensor:
            if scores.isnan().any():
                raise NonFiniteOutput("the logits")
            starts.append(seen.shape[1])
            self.read, self.decodes = self.first + len(starts) - 1, True
            park()
            return scores

        endless = {"eos_token_id": _PLAIN["eos_token_id"]} if self.sequence.ignore_eos else {}
        search.found = self._generate(pause, search.arguments | endless)[0, starts[0] :].tolist()
        return torch.empty(0)

    def _generate(self, processor: Any, arguments: dict[str, Any]) -> Any:
        """Call `generate` with `processor` as its last logits processor."""
        sequence = self.sequence
        given = sequence.stock_inputs(self.first)
        prompt = given["input_ids" if "input_ids" in given else "inputs_embeds"]
        given = {"attention_mask": torch.ones(prompt.shape[:2], dtype=torch.long), **given}
        if sequence.shift:
            given["position_ids"] = torch.tensor([sequence.positions(0, self.first)])
        return self.model.generate(
            **to_model(given, self.model),
            logits_processor=[processor],
            max_new_tokens=sequence.size - self.first,
            disable_compile=True,
            **arguments | self.options,
        )


class MergedRunner(Runner):
    """Steps `generate` calls together. The probe at load sets what the model allows."""

    chunks = False  # A prompt may be read in several forwards.
    # Mamba's scan of a chunk starts from zero. Asked for each token's state, it uses the cache's.
    scans_by_token = False
    resumes = False  # `generate` can go on from a finished request's cache.
    fixed_bytes = token_bytes = 0  # A cache takes at most the first, and the second for each token.

    def __init__(self, model: Any, state: ModuleState | None = None) -> None:
        super().__init__(model)
        decoder = model.get_decoder() if model.config.is_encoder_decoder else model
        self.merger = Merger(model, layers_of(decoder), state or ModuleState())
        self._budget = math.inf
        self._calls: dict[Sequence, _Generate] = {}
        self._finished: list[_Finished] = []  # The oldest first.
        for module in model.modules():  # Some models pass `generate` on to one inside them.
            if isinstance(module, GenerationMixin) and _hook not in module._forward_hooks.values():
                module.register_forward_hook(_hook, with_kwargs=True)

    def need(self, sequence: Sequence) -> Need:
        if sequence.ended:
            return ALONE
        call = self._calls.get(sequence)
        if sequence.has_media and not (call and call.decodes):
            return self.slice_need(sequence)
        unread = len(sequence.tokens) + sequence.source_length - (call.read if call else 0)
        rows = min(unread, self.chunk) if self._in_chunks(sequence) else unread
        key = None if sequence.recomputing else sequence.adapters
        return Need(key, 0 if call and call.decodes else rows)

    def forward(self, sequences: list[Sequence]) -> list[Tensor | None]:
        if sequences[0].ended:
            self.merger.module_state.restore([])
            return [_read_hidden_states(self.model, sequences[0])]
        calls = [self._calls.get(s) or self._start(s) for s in sequences]
        self._evict()
        _form_stacks(calls)
        demoted = len(self.merger.demoted)
        try:
            sliced = all(call.sequence.has_media and not call.decodes for call in calls)
            rows = self.advance_slice(calls) if sliced else self.merger.advance(calls)
            if logits := [row for row in rows if row is not None and len(row)]:
                checked_logits(torch.stack(logits))
        except Exception as error:
            if len(self.merger.demoted) > demoted and self._budget < math.inf:  # Not in a trial.
                log.warning("some layers are no longer shared whole, after %r", error)
            for call in calls:
                call.cache, call.sequence.recomputing = None, True
                self.release(call.sequence)
            raise
        for call in calls:
            if call.decodes:
                self.decoding.add(call.sequence)
                call.sequence.recomputing = False
                if not call.measured or call.read >= call.measured[0] + _MEASURE_EVERY:
                    call.measured = call.read, self._bytes_of(call)
        return rows

    @torch.inference_mode()
    def release(self, sequence: Sequence) -> None:
        self.decoding.discard(sequence)
        if (call := self._calls.pop(sequence, None)) is None:
            return
        call.cancel()
        self.merger.forget()
        if self._reuses(sequence) and call.cache is not None:
            for tensor in tensors_in((call.cache, call.module_state)):
                tensor.data = tensor.clone()  # A view would keep a whole stack in memory.
            state = call.cache, call.module_state, self._bytes_of(call)
            finished = _Finished(sequence.cache_key, sequence.tokens[: call.read], *state)
            self._finished = [*self._finished[1 - KEPT_PREFIXES :], finished]

    def _start(self, sequence: Sequence) -> _Generate:
        """Make the call, which goes on from a finished request if the prompt extends that."""
        first, options = sequence.prompt_length, {}
        if self.model.config.is_encoder_decoder:
            first = 1
        elif self._in_chunks(sequence):  # Otherwise the tokens so far are forced, one in each step.
            first, options = len(sequence.tokens), {"prefill_chunk_size": self.chunk}
        call = self._calls[sequence] = _Generate(self.model, sequence, first, options)
        call.scans_by_token = self.scans_by_token
        matches = [
            (len(each.tokens), at)
            for at, each in enumerate(self._finished if self._reuses(sequence) else ())
            if each.key == sequence.cache_key and len(each.tokens) < first
            if sequence.tokens[: len(each.tokens)] == each.tokens
        ]
        if matches:
            _, tokens, call.cache, call.module_state, _ = self._finished.pop(max(matches)[1])
            call.read, call.options["cache"] = len(tokens), call.cache
            sequence.count_cached(0, call.read)
        return call

    def _in_chunks(self, sequence: Sequence) -> bool:
        return self.chunks and sequence.plain

    def _reuses(self, sequence: Sequence) -> bool:
        return self.resumes and sequence.cache_key is not None and not sequence.search

    # Memory.

    def set_budget(self, budget: int) -> None:
        self._budget = budget

    def fits(self, sequences: Collection[Sequence]) -> bool:
        return sum(map(self._next_bytes, sequences)) <= self._budget

    def longest(self, whole: bool = False) -> int:
        spare = max(0, self._budget - self.fixed_bytes)
        spare /= 1 + self.model.config.is_encoder_decoder  # The limit applies to each side.
        return int(min(2**31, spare // self.token_bytes if self.token_bytes else spare * 2**31))

    def held_bytes(self) -> int:
        running = sum(map(self._bytes_of, self._calls.values()))
        return running + sum(each.size for each in self._finished)

    def drop(self) -> None:
        self._finished.clear()

    def _next_bytes(self, sequence: Sequence) -> int:
        """Return the most that the sequence's cache takes once its next token is computed."""
        beams = self.model.generation_config.num_beams if sequence.search else 1
        call = self._calls.get(sequence)
        tokens = max(len(sequence.tokens), call.read + 1 if call else 0)
        if call and call.measured:
            return int(call.measured[1] + beams * self.token_bytes * (tokens - call.measured[0]))
        tokens += sequence.source_length
        return int(beams * (self.fixed_bytes + self.token_bytes * tokens))

    def _evict(self) -> None:
        """Drop the oldest finished states that the running requests leave no room for."""
        spare = self._budget - sum(map(self._next_bytes, self._calls)) if self._finished else 0
        while sum(each.size for each in self._finished) > max(spare, 0):
            del self._finished[0]

    def _bytes_of(self, call: _Generate) -> int:
        return sum(tensor.nbytes for tensor in tensors_in((call.cache, call.module_state)))


def _form_stacks(calls: list[_Generate]) -> None:
    """Give decoding calls of similar length one key, so that padding at most doubles a long one."""
    shortest = -math.inf
    for call in sorted(calls, key=lambda call: call.length):
        call.stack_key = None
        if call.decodes and call.cache is not None:
            shortest = shortest if call.length <= 2 * shortest + _FREE_PADDING else call.length
            call.stack_key = shortest


def _hook(module: Any, args: Any, kwargs: dict[str, Any], output: Any) -> None:
    if (call := _Generate.current()) is not None:
        call.on_forward(module, kwargs, output)


def _all_states(layer_idx: int | None = None) -> int:
    return 2**31


def _read_hidden_states(model: Any, sequence: Sequence) -> Tensor:
    """Compute an ended sequence's hidden states, and return empty logits.

    For an encoder-decoder model, the hidden states are the encoder's."""
    given: dict[str, Any] = {"input_ids": torch.tensor([sequence.tokens])}
    reader = model.base_model  # The head's logits for every token would take far more memory.
    if model.config.is_encoder_decoder:
        reader, given = model.get_encoder(), sequence.inputs
    elif sequence.embeds is not None:
        generated = given["input_ids"][0, sequence.prompt_length :].to(model.device)
        rows = model.get_input_embeddings()(generated)
        given = {"inputs_embeds": torch.cat([sequence.embeds.to(rows), rows])[None]}
    sequence.keep_states(reader(**to_model(given, model), output_hidden_states=True))
    return torch.empty(0)
