"""The fast path: one forward of the stock model serves all requests, through our attention."""

import weakref
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor
from transformers import AttentionInterface

from ..memory import is_out_of_memory
from ..scheduler import Need
from .attention import PackedAttention, Span
from .sequence import Sequence, check_finite
from .slots import Slot, Slots

STEP_TOKENS = 1024  # bounds a forward's activations; a longer prompt takes several steps


class PackedRunner:
    def __init__(self, model: Any, capacity: int, prefix_reuse: bool) -> None:
        self._model = model
        self._device = model.device
        self._slots = Slots(capacity, prefix_reuse)
        self._slot_of: dict[Sequence, Slot] = {}
        # Those of a failed forward step alone until they have caught up, or they could go on
        # wiping one another out.
        self._redoing: set[Sequence] = set()
        self.held_bytes = self._slots.held_bytes
        self.drop_cache, self.reserve_cache = self._slots.drop, self._slots.reserve
        name = f"omnistage{id(model)}"
        runner = weakref.proxy(self)  # the registry must not keep an inline stage's model alive
        AttentionInterface.register(name, lambda *args, **kwargs: runner.attend(*args, **kwargs))
        model.set_attn_implementation(name)

    def attend(
        self, module: Any, query: Tensor, key: Tensor, value: Tensor, *_: Any, **kwargs: Any
    ) -> tuple[Tensor, None]:
        return self._attention(query, key, value, **kwargs), None

    def need(self, sequence: Sequence) -> Need:
        slot, adapters = self._slot_of.get(sequence), sequence.adapters
        known = len(slot.tokens) if slot else self._slots.best_prefix(sequence.tokens, adapters)[1]
        key = None if sequence in self._redoing else adapters
        return Need(key, min(len(sequence.tokens) - known, STEP_TOKENS))

    def forward(self, sequences: list[Sequence]) -> list[Tensor | None]:
        self._make_room([s.size for s in sequences if s not in self._slot_of])
        known = {s: len(self._slot_of[s].tokens) for s in sequences if s in self._slot_of}
        try:
            logits = self._forward(sequences)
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
        return [logits[s] if s in caught_up else None for s in sequences]

    def _make_room(self, sizes: list[int]) -> None:
        try:
            if sizes:
                self._slots.make_room(sizes)
        except Exception:  # some layers are laid out anew and some are not
            self._slots.clear()
            self._slot_of.clear()
            raise

    def _forward(self, sequences: list[Sequence]) -> dict[Sequence, Tensor]:
        decodes, prefills = self._plan(sequences)
        self._attention = PackedAttention(
            self._slots, list(decodes.values()), list(prefills.values()), self._device
        )
        spans = decodes | prefills
        tokens = [t for sequence, s in spans.items() for t in sequence.tokens[s.start : s.end]]
        positions = [p for span in spans.values() for p in range(span.start, span.end)]
        ends = [end - 1 for end in accumulate(span.end - span.start for span in spans.values())]
        logits = self._model(
            input_ids=torch.tensor([tokens], device=self._device),
            position_ids=torch.tensor([positions], device=self._device),
            logits_to_keep=torch.tensor(ends, device=self._device),
            use_cache=False,
        ).logits[0]
        logits = logits.float().cpu()  # the step's one wait for the device
        check_finite(logits)
        return dict(zip(spans, logits, strict=True))

    def _plan(self, sequences: list[Sequence]) -> tuple[dict[Sequence, Span], dict[Sequence, Span]]:
        """Gives arrivals their slots, and books each request's new tokens into its slot."""
        arrivals = [s for s in sequences if s not in self._slot_of]
        running = [s for s in sequences if s in self._slot_of]
        decodes: dict[Sequence, Span] = {}
        prefills: dict[Sequence, Span] = {}
        for sequence in sorted(running, key=lambda s: self._slot_of[s].index):
            span = self._book(sequence, None)
            (decodes if span.end - span.start == 1 else prefills)[sequence] = span
        for sequence in arrivals:
            slot, donor = self._slots.take(sequence.tokens, sequence.size, sequence.adapters)
            self._slot_of[sequence] = slot
            sequence.reused = min(len(slot.tokens), sequence.prompt_length)
            prefills[sequence] = self._book(sequence, donor)
        return decodes, prefills

    def _book(self, sequence: Sequence, donor: Slot | None) -> Span:
        slot = self._slot_of[sequence]
        start = len(slot.tokens)
        slot.tokens += sequence.tokens[start : start + STEP_TOKENS]
        return Span(slot.index, start, len(slot.tokens), donor.index if donor else None)

    def release(self, sequence: Sequence) -> None:
        self._redoing.discard(sequence)
        if slot := self._slot_of.pop(sequence, None):
            self._slots.free(slot)
