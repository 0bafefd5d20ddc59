"""The fast path: one forward of the stock model serves all requests, through our attention."""

import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor
from transformers import AttentionInterface

from ...runtime.device.memory import is_out_of_memory
from ...runtime.engine import ALONE
from ...runtime.scheduler import Need
from ..sequence import STEP_TOKENS, Sequence, check_finite
from .attention import PackedAttention, Span
from .cuda_graphs import Decode, Recorder, Replays
from .slots import Slot, Slots
from .stock import prefill


class PackedRunner:
    """While any request is decoding, a step takes at most `chunk` tokens of prompts. A decoding
    request counts as no rows, so it is in every step. With `record`, steps that only decode are
    replayed."""

    _attention: Callable[..., Tensor]  # of the forward that is under way

    def __init__(
        self,
        model: Any,
        capacity: int,
        prefix_reuse: bool,
        chunk: int = STEP_TOKENS,
        record: Recorder | None = None,
    ) -> None:
        self._model = model
        self._device = model.device
        self._chunk = chunk
        self._slots = Slots(capacity, prefix_reuse)
        self._slot_of: dict[Sequence, Slot] = {}
        self._decoding: set[Sequence] = set()
        self._claims: dict[Sequence, int] = {}  # the rows of each prompt's last need
        # Those of a failed forward step alone until they have caught up, or they could go on
        # wiping one another out.
        self._redoing: set[Sequence] = set()
        self.held_bytes = self._slots.held_bytes
        self.drop_cache, self.reserve_cache = self._slots.drop, self._slots.reserve
        self._stock_attention = attention_of(model)
        name = self._name = f"omnistage{id(model)}"
        runner = weakref.proxy(self)  # the registry must not keep an inline stage's model alive
        AttentionInterface.register(name, lambda *args, **kwargs: runner.attend(*args, **kwargs))
        model.set_attn_implementation(name)
        self._replays = record and Replays(
            lambda *step: runner.decode(*step), self._slots, self._device, record
        )

    def attend(
        self, module: Any, query: Tensor, key: Tensor, value: Tensor, *_: Any, **kwargs: Any
    ) -> tuple[Tensor, None]:
        return self._attention(query, key, value, **kwargs), None

    def rows_per_step(self) -> int:
        return self._chunk if self._decoding else max(self._chunk, STEP_TOKENS)

    def need(self, sequence: Sequence) -> Need:
        slot = self._slot_of.get(sequence)
        key = None if sequence in self._redoing else sequence.adapters
        if slot and len(sequence.tokens) - len(slot.tokens) <= 1:
            return Need(key, 0)
        if self._comes_whole(sequence):
            return ALONE
        known = len(slot.tokens) if slot else self._best_prefix(sequence)[1]
        claim = self._claims[sequence] = min(len(sequence.tokens) - known, self._chunk)
        return Need(key, claim)

    def _comes_whole(self, sequence: Sequence) -> bool:
        return sequence not in self._slot_of and bool(sequence.inputs or sequence.prefilled)

    def _best_prefix(self, sequence: Sequence) -> tuple[Slot | None, int]:
        return self._slots.best_prefix(_reusable(sequence), sequence.cache_key)

    def forward(self, sequences: list[Sequence]) -> list[Tensor | None]:
        arrivals = [s for s in sequences if s not in self._slot_of]
        self._make_room([s.size for s in arrivals])
        known = {s: len(self._slot_of[s].tokens) for s in sequences if s in self._slot_of}
        try:
            logits = {s: self._seat(s) for s in arrivals if self._comes_whole(s)}
            if rest := [s for s in sequences if s not in logits]:
                logits |= self._forward(rest)
        except Exception as error:
            short = is_out_of_memory(error)
            for sequence in sequences:
                if short and sequence in known:  # its KV is sound up to where it was
                    del self._slot_of[sequence].tokens[known[sequence] :]
                elif slot := self._slot_of.pop(sequence, None):  # it starts again from its tokens
                    self._slots.wipe(slot)
            self._redoing.update(() if short else sequences)
            raise
        caught_up = {s for s in sequences if len(self._slot_of[s].tokens) == len(s.tokens)}
        self._redoing -= caught_up
        self._decoding |= caught_up
        for sequence in sequences if self._claims else ():
            self._claims.pop(sequence, None)
        return [logits[s] if s in caught_up else None for s in sequences]

    def _make_room(self, sizes: list[int]) -> None:
        try:
            if sizes:
                self._slots.make_room(sizes)
        except Exception:  # some layers are laid out anew and some are not
            self._slots.clear()
            self._slot_of.clear()
            raise

    def _take_slot(self, sequence: Sequence) -> Slot | None:
        """Returns the donor of its prefix."""
        # Equal tokens do not mean equal KV once an image or another stage has had a part in it.
        kind = sequence.cache_key if sequence.plain else object()
        self._slot_of[sequence], donor = self._slots.take(_reusable(sequence), sequence.size, kind)
        sequence.reused = min(len(self._slot_of[sequence].tokens), sequence.prompt_length)
        return donor

    def _seat(self, sequence: Sequence) -> Tensor:
        """For a handed-over cache, and for a prompt with images: those may bring masks, positions
        and features for inner layers, which only the model's own forward knows how to apply."""
        if (prefilled := sequence.prefilled) is None:
            with self._as_stock():
                prefilled = prefill(self._model, sequence)
        check_finite(prefilled.logits)
        self._take_slot(sequence)
        slot, like = self._slot_of[sequence], (self._device, self._model.dtype)
        self._slots.write(slot, ((k.to(*like), v.to(*like)) for k, v in prefilled.layers))
        slot.tokens = sequence.tokens[: sequence.prompt_length]
        sequence.reused = sequence.prompt_length if sequence.prefilled else 0
        sequence.shift = prefilled.next_position - sequence.prompt_length
        return prefilled.logits.to("cpu", torch.float32, copy=True)

    @contextmanager
    def _as_stock(self) -> Iterator[None]:
        self._model.set_attn_implementation(self._stock_attention)
        try:
            yield
        finally:
            self._model.set_attn_implementation(self._name)

    def _forward(self, sequences: list[Sequence]) -> dict[Sequence, Tensor]:
        decodes, prefills = self._plan(sequences)
        if self._replays and not prefills and (replayed := self._replay(self._replays, decodes)):
            return replayed
        self._attention = PackedAttention(
            self._slots, list(decodes.values()), list(prefills.values()), self._device
        )
        spans = decodes | prefills
        positions = [p + s.shift for s, span in spans.items() for p in range(span.start, span.end)]
        ends = list(accumulate(span.end - span.start for span in spans.values()))
        watched = [s for s in spans if s.layers]
        output = self._model(
            **self._row(spans, ends),
            position_ids=torch.tensor([positions], device=self._device),
            logits_to_keep=torch.tensor([end - 1 for end in ends], device=self._device),
            use_cache=False,
            **({"output_hidden_states": True} if watched else {}),
        )
        logits = output.logits[0].float().cpu()  # the step's one wait for the device
        check_finite(logits)
        for (sequence, span), end in zip(spans.items(), ends, strict=True) if watched else ():
            if sequence.layers:
                rows = slice(end - (span.end - span.start), end)
                sequence.keep_states(output.hidden_states, span.start, rows)
        return dict(zip(spans, logits, strict=True))

    def _replay(self, replays: Replays, spans: dict[Sequence, Span]) -> dict[Sequence, Tensor]:
        """Empty if the step needs more than the model's own weights and token ids."""
        if any(s.adapters or s.layers or s.tokens[-1] < 0 for s in spans):
            return {}
        rows = [
            Decode(at.slot, s.tokens[-1], at.start, at.start + s.shift) for s, at in spans.items()
        ]
        if (logits := replays.logits(rows)) is None:
            return {}
        check_finite(logits := logits.float().cpu())
        return dict(zip(spans, logits, strict=True))

    def decode(self, attention: Callable[..., Tensor], ids: Tensor, positions: Tensor) -> Tensor:
        self._attention = attention
        logits: Tensor = self._model(input_ids=ids, position_ids=positions, use_cache=False).logits
        return logits[0]

    def _row(self, spans: dict[Sequence, Span], ends: list[int]) -> dict[str, Tensor]:
        tokens = [t for sequence, s in spans.items() for t in sequence.tokens[s.start : s.end]]
        ids = torch.tensor([tokens], device=self._device)
        if min(tokens) >= 0:
            return {"input_ids": ids}
        row = self._model.get_input_embeddings()(ids.clamp(min=0))
        for (sequence, span), at in zip(spans.items(), [0, *ends], strict=False):
            if sequence.embeds is not None:
                given = sequence.embeds[span.start : span.end]
                row[0, at : at + len(given)] = given
        return {"inputs_embeds": row}

    def _plan(self, sequences: list[Sequence]) -> tuple[dict[Sequence, Span], dict[Sequence, Span]]:
        """Gives arrivals their slots, and books each request's new tokens into its slot. A prompt
        gets the rows that it claimed, and any that the others left."""
        arrivals = [s for s in sequences if s not in self._slot_of]
        running = [s for s in sequences if s in self._slot_of]
        claims = {s: self._claims[s] for s in sequences if s in self._claims}
        spare = max(0, self.rows_per_step() - sum(claims.values()))
        decodes: dict[Sequence, Span] = {}
        prefills: dict[Sequence, Span] = {}
        for sequence in sorted(running, key=lambda s: self._slot_of[s].index) + arrivals:
            slot = self._slot_of.get(sequence)
            if slot and (start := len(slot.tokens)) == len(sequence.tokens) - 1:
                slot.tokens += sequence.tokens[start:]
                decodes[sequence] = Span(slot.index, start, start + 1)
                continue
            donor = self._catch_up(sequence) if slot else self._take_slot(sequence)
            slot, claim = self._slot_of[sequence], claims.get(sequence, 1)
            start = min(len(slot.tokens), len(sequence.tokens) - 1)  # logits need a token to read
            slot.tokens[start:] = sequence.tokens[start : start + claim + spare]
            end = len(slot.tokens)
            prefills[sequence] = Span(slot.index, start, end, donor.index if donor else None)
            spare -= end - start - claim
        return decodes, prefills

    def _catch_up(self, sequence: Sequence) -> Slot | None:
        """Long prompts that share a start take turns, so another may be further along it by now."""
        slot = self._slot_of[sequence]
        if len(slot.tokens) >= sequence.prompt_length:
            return None
        donor, shared = self._best_prefix(sequence)
        if shared <= len(slot.tokens):
            return None
        sequence.reused += min(shared, sequence.prompt_length) - len(slot.tokens)
        slot.tokens = sequence.tokens[:shared]
        return donor

    def cache_of(self, sequence: Sequence) -> tuple[Tensor, Tensor]:
        return self._slots.read(self._slot_of[sequence])

    def release(self, sequence: Sequence) -> None:
        self._redoing.discard(sequence)
        self._decoding.discard(sequence)
        self._claims.pop(sequence, None)
        if slot := self._slot_of.pop(sequence, None):
            self._slots.free(slot)


def _reusable(sequence: Sequence) -> list[int]:
    """Hidden states are not cached, so a request for them reads all of its prompt."""
    return sequence.tokens if sequence.plain and not sequence.layers else []


def attention_of(model: Any) -> dict[str, Any]:
    """As `set_attn_implementation` takes it. A vision tower may have another than the text."""
    parts = {name: getattr(model.config, name) for name in model.config.sub_configs}
    configs = {"": model.config, **parts}
    chosen = {name: getattr(part, "_attn_implementation", None) for name, part in configs.items()}
    return {name: attention for name, attention in chosen.items() if attention}
