"""The fast path: one packed forward serves all requests, prompts and next tokens alike."""

import math
from bisect import bisect
from collections.abc import Callable, Collection
from itertools import chain, pairwise
from typing import Any

import torch
from torch import Tensor

from ...model.merged.merger import Merger
from ...model.merged.module_state import ModuleState
from ...model.packed.attention import PACKED, packed_forward
from ...model.packed.batch import Batch, Span, length_class
from ...model.packed.cache import KVCache, PageTable
from ...runtime.device.memory import is_out_of_memory
from ...runtime.engine import ALONE
from ...runtime.scheduler import Need
from ..sequence import Prefilled, Sequence
from .graphs import DecodeGraphs
from .runner import KEPT_PREFIXES, STEP_TOKENS, Runner, checked_logits, shared_length
from .stock_prefill import StockPrefill, attention_of


class PackedRunner(Runner):
    """Continuous batching on a paged KV cache, with chunked prefill and prefix caching.

    A finished request's page table is kept until its pages are needed: that is the prefix cache."""

    graphs: DecodeGraphs | None = None
    inspect: Callable[[dict[str, Any]], None] | None = None  # Set by the probe at load.

    def __init__(self, model: Any, cache: KVCache) -> None:
        super().__init__(model)
        self.cache = cache
        self.merger = Merger(model, [], ModuleState())
        self._prefills: dict[Sequence, StockPrefill] = {}
        self._tables: dict[Sequence, PageTable] = {}
        self._finished: list[PageTable] = []  # The oldest first.
        self._intact: dict[Sequence, int] = {}  # The tokens that outlive a failure of this step.
        self._stock_attention = attention_of(model)
        model.set_attn_implementation(PACKED)

    def need(self, sequence: Sequence) -> Need:
        table = self._tables.get(sequence)
        if not table and (sequence.inputs or sequence.prefilled):
            return ALONE if sequence.prefilled else self.slice_need(sequence)
        known = len(table.tokens) if table else self._best_prefix(sequence)[1]
        unread = len(sequence.tokens) - known
        sequence.prefill_rows = 0 if table and unread <= 1 else min(unread, self.chunk)
        return Need(None if sequence.recomputing else sequence.adapters, sequence.prefill_rows)

    def forward(self, sequences: list[Sequence]) -> list[Tensor | None]:
        self._intact = {s: len(self._tables[s].tokens) for s in sequences if s in self._tables}
        try:
            new = [s for s in sequences if s not in self._tables and (s.inputs or s.prefilled)]
            logits = self._load_prefills(new) if new else {}
            if rest := [s for s in sequences if s not in new]:
                logits |= self._step(rest)
        except Exception as error:
            self._roll_back(sequences, is_out_of_memory(error))
            raise
        for sequence in list(logits):
            self.cache.settle(table := self._tables[sequence])
            if len(table.tokens) < len(sequence.tokens):
                del logits[sequence]
            else:
                self.decoding.add(sequence)
                sequence.recomputing = False
        return [logits.get(sequence) for sequence in sequences]

    def release(self, sequence: Sequence) -> None:
        self.decoding.discard(sequence)
        if prefill := self._prefills.pop(sequence, None):
            prefill.cancel()
        if (table := self._tables.pop(sequence, None)) is None:
            return
        if table.key is None:
            self.cache.release(table)
            return
        self._finished.append(table)
        if len(self._finished) > KEPT_PREFIXES:
            self.cache.release(self._finished.pop(0))

    def advance_slice(self, calls: list[Any]) -> list[Any]:
        self.model.set_attn_implementation(self._stock_attention)
        try:
            return super().advance_slice(calls)
        finally:
            self.model.set_attn_implementation(PACKED)

    def read_cache(self, sequence: Sequence, logits: Tensor) -> Prefilled:
        """Return a copy of the sequence's KV, with the `logits` of its next token."""
        keys, values = self.cache.read(self._tables[sequence])
        logits = logits.to("cpu", torch.float32, copy=True)
        return Prefilled(keys, values, logits, len(sequence.tokens) + sequence.shift)

    # Memory.

    def set_budget(self, budget: int) -> None:
        self.cache.budget = budget

    def fits(self, sequences: Collection[Sequence]) -> bool:
        cache = self.cache
        span = self._longest_span()
        total = sum(
            cache.bytes_for(len(s.tokens), math.inf if s.needs_whole_cache else span)
            for s in sequences
        )
        # While a shared page is copied, its source may have no other user left.
        total += cache.bytes_for(1) * sum(s not in self.decoding for s in sequences)
        if total > cache.budget and None in cache.pools:  # Count each shared page once.
            pages = [page for sequence in sequences for page in self._read_pages(sequence)]
            total -= cache.pools[None].page_bytes * (len(pages) - len(set(pages)))
        return total <= cache.budget

    def longest(self, whole: bool = False) -> int:
        span = math.inf if whole else self._longest_span()
        return bisect(
            range(1, 2**31), self.cache.budget, key=lambda n: self.cache.bytes_for(n, span)
        )

    def held_bytes(self) -> int:
        return self.cache.held_bytes()

    def drop(self) -> None:
        while self._finished:
            self.cache.release(self._finished.pop())
        self.cache.drop()
        if self.graphs:
            self.graphs.clear()

    def reserve(self) -> None:
        self.cache.reserve()

    def _longest_span(self) -> int:
        """Return the most tokens that one sequence reads in a step.

        A sliding window frees its pages only between steps, so a small budget needs short ones."""
        most = max(self.chunk, STEP_TOKENS)
        is_small = any(self.cache.pools) and 4 * self.cache.bytes_for(most) > self.cache.budget
        return self.chunk if is_small else most

    def _read_pages(self, sequence: Sequence) -> list[Any]:
        """Return the full pages that the sequence has, or will borrow, for full attention."""
        table, count = self._tables.get(sequence), 0
        if table:
            count = len(table.tokens)
        if count < sequence.prompt_length and (best := self._best_prefix(sequence))[1] > count:
            table, count = best
        return table.pages[None][: count // self.cache.page_size] if table else []

    def _extend(self, table: PageTable, tokens: list[int]) -> Span:
        """Allocate pages for more tokens, at the cost of the oldest prefixes."""
        start = len(table.tokens)
        while self._finished and not self.cache.has_room(table, start + len(tokens)):
            self.cache.release(self._finished.pop(0))
        self.cache.extend(table, start, start + len(tokens))
        table.tokens += tokens
        return Span(table, start, len(table.tokens))

    def _roll_back(self, sequences: list[Sequence], out_of_memory: bool) -> None:
        """Undo a failed step. After any other error than memory, the KV may hold a NaN."""
        for sequence in sequences:
            sequence.recomputing |= not out_of_memory
            if out_of_memory and sequence in self._intact:
                self.cache.release(self._tables[sequence], keep=self._intact[sequence])
            elif table := self._tables.pop(sequence, None):
                self.decoding.discard(sequence)
                self.cache.release(table)

    # A step.

    def _step(self, sequences: list[Sequence]) -> dict[Sequence, Tensor]:
        """Read the sequences' next tokens in one forward, and return each one's last logits."""
        spans = self._plan(sequences)
        logits = self.graphs.replay(spans) if self.graphs else None
        if logits is None:
            logits = self._run_model(spans)
        return dict(zip(spans, checked_logits(logits), strict=True))

    def _plan(self, sequences: list[Sequence]) -> dict[Sequence, Span]:
        """Return the step's spans. A prompt gets its `prefill_rows`, and any that are spare."""
        spans: dict[Sequence, Span] = {}
        for sequence in sorted(sequences, key=lambda each: length_class(len(each.tokens))):
            table = self._tables.get(sequence)
            if table and len(table.tokens) == len(sequence.tokens) - 1:
                spans[sequence] = self._extend(table, sequence.tokens[-1:])._replace(decodes=True)
        spare = max(0, self.rows_per_step() - sum(s.prefill_rows for s in sequences))
        prefills = [sequence for sequence in sequences if sequence not in spans]
        for sequence in sorted(prefills, key=lambda each: each not in self._tables):
            table, claim = self._table_with_prefix(sequence), sequence.prefill_rows or 1
            start, count = len(table.tokens), min(claim + spare, self._longest_span())
            span = spans[sequence] = self._extend(table, sequence.tokens[start : start + count])
            spare -= span.end - span.start - claim
        return spans

    def _table_with_prefix(self, sequence: Sequence) -> PageTable:
        """Return the sequence's table, with as much of its prompt as any table has read."""
        if (table := self._tables.get(sequence)) is None:
            table = self._tables[sequence] = PageTable(sequence.cache_key, sequence.returns_cache)
        if (own := len(table.tokens)) < sequence.prompt_length:
            donor, shared = self._best_prefix(sequence)
            if donor and shared > own:
                self._intact.pop(sequence, None)
                self.cache.borrow(table, donor, shared)
                sequence.count_cached(own, shared)
        return table

    def _best_prefix(self, sequence: Sequence) -> tuple[PageTable | None, int]:
        """Return the table that shares the longest prefix with the sequence, and that length.

        The last token is never shared, because its logits are needed. The cache has no hidden
        states."""
        key, best, most = sequence.cache_key, None, 0
        tables = chain(self._tables.values(), self._finished)
        for table in () if key is None or sequence.hidden_layers else tables:
            if table.key == key:
                shared = min(shared_length(table.tokens, sequence.tokens), len(sequence.tokens) - 1)
                if shared > most and self.cache.can_lend(table, shared, sequence.returns_cache):
                    best, most = table, shared
        return best, most

    def _run_model(self, spans: dict[Sequence, Span]) -> Tensor:
        """Run the packed forward, and return the logits of each span's last token."""
        device = self.model.device
        batch = Batch.of(self.cache, list(spans.values()), device)
        batch.inspect = self.inspect
        positions = [p for s, span in spans.items() for p in s.positions(span.start, span.end)]
        rows = [slice(*pair) for pair in pairwise(batch.bounds)]
        output = packed_forward(
            self.model,
            batch,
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
        ids = torch.tensor([tokens], device=self.model.device)
        if min(tokens) >= 0:
            return {"input_ids": ids}
        embeds = self.model.get_input_embeddings()(ids.clamp(min=0))
        for (sequence, span), own in zip(spans.items(), rows, strict=True):
            if sequence.embeds is not None:
                given = sequence.embeds[span.start : span.end]
                embeds[0, own][: len(given)] = given
        return {"inputs_embeds": embeds}

    def _load_prefills(self, sequences: list[Sequence]) -> dict[Sequence, Tensor]:
        """Fill tables from handed-over caches, and from stock forwards that end in this step."""
        read = {s: s.prefilled for s in sequences}
        stock = [s for s in sequences if not s.prefilled]
        if calls := [self._prefills.get(s) or StockPrefill(self.model, s) for s in stock]:
            read |= zip(stock, self.advance_slice(calls), strict=True)
            known = self._prefills | dict(zip(stock, calls, strict=True))
            self._prefills = {s: call for s, call in known.items() if call}  # Those still parked.
        return {s: self._load(s, prefilled) for s, prefilled in read.items() if prefilled}

    def _load(self, sequence: Sequence, prefilled: Prefilled) -> Tensor:
        logits = checked_logits(prefilled.logits.to(self.model.device))
        table = self._tables[sequence] = PageTable(keeps_all=sequence.returns_cache)
        self._extend(table, sequence.tokens[: sequence.prompt_length])
        self.cache.write(table, zip(prefilled.keys, prefilled.values, strict=True))
        sequence.cached_tokens = sequence.prompt_length if sequence.prefilled else 0
        sequence.shift = prefilled.next_position - sequence.prompt_length
        return logits
