"""The fast path: one packed forward serves all requests, prompts and next tokens alike."""

from itertools import accumulate, pairwise
from typing import Any

import torch
from torch import Tensor

from ...model.packed.attention import PACKED, Inspector, packed_forward
from ...model.packed.cache import Span
from ...runtime.device.memory import is_out_of_memory
from ...runtime.engine import ALONE
from ...runtime.scheduler import Need
from ..sequence import Prefilled, Sequence
from .cuda_graphs import DecodeGraphs
from .runner import STEP_TOKENS, Runner, checked_logits
from .slots import Slot, Slots
from .stock import prefill


class PackedRunner(Runner):
    """Continuous batching with chunked prefill and prefix caching.

    While any request is decoding, a step takes at most `chunk` prompt tokens. A decoding request
    counts as zero rows, so it is in every step."""

    graphs: DecodeGraphs | None = None
    inspect: Inspector | None = None  # Set by the probe at load.

    def __init__(self, model: Any, slots: Slots, chunk: int = STEP_TOKENS) -> None:
        self._model = model
        self._slots = slots
        self._chunk = chunk
        self._slot_of: dict[Sequence, Slot] = {}
        self._decoding: set[Sequence] = set()
        self._stock_attention = attention_of(model)
        model.set_attn_implementation(PACKED)

    def rows_per_step(self) -> int:
        return self._chunk if self._decoding else max(self._chunk, STEP_TOKENS)

    def need(self, sequence: Sequence) -> Need:
        slot = self._slot_of.get(sequence)
        if not slot and (sequence.inputs or sequence.prefilled):
            return ALONE
        known = len(slot.tokens) if slot else self._slots.best_prefix(sequence)[1]
        unread = len(sequence.tokens) - known
        sequence.prefill_rows = 0 if slot and unread <= 1 else min(unread, self._chunk)
        return Need(None if sequence.recomputing else sequence.adapters, sequence.prefill_rows)

    def forward(self, sequences: list[Sequence]) -> list[Tensor | None]:
        known = {s: len(self._slot_of[s].tokens) for s in sequences if s in self._slot_of}
        if arrivals := [s for s in sequences if s not in known]:
            self._make_room(arrivals)
        try:
            logits = {s: self._load_prefill(s) for s in arrivals if s.inputs or s.prefilled}
            if rest := [s for s in sequences if s not in logits]:
                logits |= self._step(rest)
        except Exception as error:
            out_of_memory = is_out_of_memory(error)
            for sequence in sequences:
                if out_of_memory and sequence in known:  # Its earlier KV is still valid.
                    del self._slot_of[sequence].tokens[known[sequence] :]
                elif slot := self._slot_of.pop(sequence, None):  # It is recomputed from its tokens.
                    self._slots.wipe(slot)
                sequence.recomputing |= not out_of_memory
            raise
        caught_up = {s for s in sequences if len(self._slot_of[s].tokens) == len(s.tokens)}
        self._decoding |= caught_up
        for sequence in caught_up:
            sequence.recomputing = False
        return [logits[s] if s in caught_up else None for s in sequences]

    def release(self, sequence: Sequence) -> None:
        self._decoding.discard(sequence)
        if slot := self._slot_of.pop(sequence, None):
            self._slots.free(slot)

    def read_cache(self, sequence: Sequence, logits: Tensor) -> Prefilled:
        """Return a copy of the sequence's KV, with the `logits` of its next token."""
        keys, values = self._slots.cache.read(self._slot_of[sequence].index, len(sequence.tokens))
        return Prefilled(keys, values, logits, len(sequence.tokens) + sequence.shift)

    def _make_room(self, arrivals: list[Sequence]) -> None:
        try:
            self._slots.make_room([sequence.size for sequence in arrivals])
        except Exception:  # Only some layers were resized, so every sequence starts again.
            self._slots.drop(remember=False)
            self._slot_of.clear()
            raise

    def _load_prefill(self, sequence: Sequence) -> Tensor:
        """Fill a slot from a handed-over cache, or from a stock forward of a prompt with images.

        Images may bring masks, positions and features for inner layers, which only the model's own
        attention applies."""
        model = self._model
        if (prefilled := sequence.prefilled) is None:
            model.set_attn_implementation(self._stock_attention)
            try:
                prefilled = prefill(model, sequence)
            finally:
                model.set_attn_implementation(PACKED)
        logits = checked_logits(prefilled.logits).clone()  # The sampler overwrites its logits.
        self._assign_slot(sequence)
        slot, like = self._slot_of[sequence], (model.device, model.dtype)
        layers = zip(prefilled.keys, prefilled.values, strict=True)
        self._slots.cache.write(slot.index, ((k.to(*like), v.to(*like)) for k, v in layers))
        slot.tokens = sequence.tokens[: sequence.prompt_length]
        sequence.cached_tokens = sequence.prompt_length if sequence.prefilled else 0
        sequence.shift = prefilled.next_position - sequence.prompt_length
        return logits

    def _step(self, sequences: list[Sequence]) -> dict[Sequence, Tensor]:
        """Read the sequences' next tokens in one forward, and return each one's last logits."""
        decodes, prefills = self._plan(sequences)
        spans = decodes | prefills
        logits = self.graphs.replay(decodes) if self.graphs and not prefills else None
        if logits is None:
            logits = self._run_model(spans)
        # Fetching the logits is the step's only wait for the device.
        return dict(zip(spans, checked_logits(logits), strict=True))

    def _run_model(self, spans: dict[Sequence, Span]) -> Tensor:
        """Run the packed forward, and return the logits of each span's last token."""
        device = self._model.device
        positions = [p + s.shift for s, span in spans.items() for p in range(span.start, span.end)]
        bounds = accumulate((span.end - span.start for span in spans.values()), initial=0)
        rows = [slice(*pair) for pair in pairwise(bounds)]
        output = packed_forward(
            self._model,
            self._slots.cache.views(spans.values(), device),
            self.inspect,
            **self._inputs(spans, rows),
            position_ids=torch.tensor([positions], device=device),
            logits_to_keep=torch.tensor([own.stop - 1 for own in rows], device=device),
            **({"output_hidden_states": True} if any(s.hidden_layers for s in spans) else {}),
        )
        for (sequence, span), own in zip(spans.items(), rows, strict=True):
            sequence.keep_states(output, span.start, own)
        logits: Tensor = output.logits[0]
        return logits

    def _inputs(self, spans: dict[Sequence, Span], rows: list[slice]) -> dict[str, Tensor]:
        """Return the packed row as token ids, or as embeddings if any prompt was given as such."""
        tokens = [t for sequence, s in spans.items() for t in sequence.tokens[s.start : s.end]]
        ids = torch.tensor([tokens], device=self._model.device)
        if min(tokens) >= 0:
            return {"input_ids": ids}
        embeds = self._model.get_input_embeddings()(ids.clamp(min=0))
        for (sequence, span), own in zip(spans.items(), rows, strict=True):
            if sequence.embeds is not None:
                given = sequence.embeds[span.start : span.end]
                embeds[0, own][: len(given)] = given
        return {"inputs_embeds": embeds}

    def _plan(self, sequences: list[Sequence]) -> tuple[dict[Sequence, Span], dict[Sequence, Span]]:
        """Give new sequences their slots, and return the step's decodes and prefills.

        A prompt gets its `prefill_rows`, plus any that the others left unused."""
        arrivals = [s for s in sequences if s not in self._slot_of]
        running = [s for s in sequences if s in self._slot_of]
        spare = max(0, self.rows_per_step() - sum(s.prefill_rows for s in sequences))
        decodes: dict[Sequence, Span] = {}
        prefills: dict[Sequence, Span] = {}
        for sequence in sorted(running, key=lambda s: self._slot_of[s].index) + arrivals:
            slot = self._slot_of.get(sequence)
            if slot and (start := len(slot.tokens)) == len(sequence.tokens) - 1:
                slot.tokens += sequence.tokens[start:]
                decodes[sequence] = Span(slot.index, start, start + 1)
                continue
            donor = self._assign_slot(sequence)
            slot, claim = self._slot_of[sequence], sequence.prefill_rows or 1
            start = min(len(slot.tokens), len(sequence.tokens) - 1)  # Logits need a token to read.
            slot.tokens[start:] = sequence.tokens[start : start + claim + spare]
            end = len(slot.tokens)
            prefills[sequence] = Span(slot.index, start, end, donor)
            spare -= end - start - claim
        return decodes, prefills

    def _assign_slot(self, sequence: Sequence) -> int | None:
        """Give the sequence a slot if it has none, and skip as much of it as any slot has read.

        Returns the index of the slot from which that prefix must still be copied."""
        slot = self._slot_of.get(sequence)
        if slot and len(slot.tokens) >= sequence.prompt_length:
            return None
        donor, shared = self._slots.best_prefix(sequence)
        if not slot:
            slot = self._slot_of[sequence] = self._slots.take(sequence, donor, shared)
            sequence.cached_tokens = 0
        if not donor or shared <= len(slot.tokens):
            return None
        sequence.cached_tokens += min(shared, sequence.prompt_length) - len(slot.tokens)
        slot.tokens = sequence.tokens[:shared]
        return None if donor is slot else donor.index


def attention_of(model: Any) -> dict[str, Any]:
    """Return the model's attention for `set_attn_implementation`. Its submodels may differ."""
    parts = {name: getattr(model.config, name) for name in model.config.sub_configs}
    configs = {"": model.config, **parts}
    chosen = {name: getattr(part, "_attn_implementation", None) for name, part in configs.items()}
    return {name: attention for name, attention in chosen.items() if attention}
