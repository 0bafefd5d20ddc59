"""The packed forward for plugins: steps a stock transformers decoder on embeddings.

This suits the language model inside a larger model, whose inputs are more than token ids."""

from typing import Any, NamedTuple
from weakref import ref

import torch
from torch import Tensor

from ...runtime.scheduler import Need
from .attention import PACKED, packed_forward
from .batch import Batch, Span
from .cache import KVCache, PageTable

CHUNK = 512  # The most embeddings of one request in a step.


class Context:
    """One request's KV cache, and the embeddings that the decoder reads next.

    `positions` are the prompt's position ids, in one row or in one row for each axis. Later tokens
    count on from the last. Dropping the context frees its pages for other requests."""

    def __init__(self, embeds: Tensor, positions: Tensor) -> None:
        self.unread = embeds  # [tokens, width]
        self.length = 0  # Tokens read so far.
        self._positions = positions

    @property
    def rows(self) -> int:
        return min(len(self.unread), CHUNK)

    @property
    def need(self) -> Need:
        return Need("decoder", self.rows)

    def _next_positions(self) -> Tensor:
        offsets = torch.arange(self.length, self.length + self.rows)
        known = offsets.clamp(max=self._positions.shape[-1] - 1)
        return self._positions[..., known] + offsets - known


class Reading(NamedTuple):
    """One request's result from a step."""

    embeds: Tensor  # The embeddings that were read.
    hidden: Tensor  # Their last hidden states.
    logits: Tensor | None  # For the next token, on the CPU. None while embeddings remain unread.


class Decoder:
    """Takes over the attention of `model`, which maps `inputs_embeds` to hidden states."""

    rows_per_step = 2 * CHUNK  # A long prompt thus leaves room for other requests' tokens.

    def __init__(self, model: Any, head: torch.nn.Module) -> None:
        self._model, self._head = model, head
        self._cache = KVCache()
        self._tables: dict[ref[Context], PageTable] = {}
        model.set_attn_implementation(PACKED)

    def step(self, contexts: list[Context]) -> list[Reading]:
        """Read each context's next `rows` embeddings. A step that raises advances no context."""
        embeds = [context.unread[: context.rows] for context in contexts]
        positions = torch.cat([context._next_positions() for context in contexts], -1)
        spans = self._spans(contexts)
        output = packed_forward(
            self._model,
            Batch.of(self._cache, spans, embeds[0].device),
            inputs_embeds=torch.cat(embeds)[None],
            position_ids=positions.unsqueeze(-2).to(embeds[0].device),
        )
        hidden = output.last_hidden_state[0].split([context.rows for context in contexts])
        logits = self._head(torch.stack([states[-1] for states in hidden])).float().cpu()
        for span in spans:
            span.table.tokens += [0] * (span.end - span.start)
            self._cache.settle(span.table)
        readings = []
        for context, read, states, scores in zip(contexts, embeds, hidden, logits, strict=True):
            context.length += len(read)
            context.unread = context.unread[len(read) :]
            readings.append(Reading(read, states, None if len(context.unread) else scores))
        return readings

    def _spans(self, contexts: list[Context]) -> list[Span]:
        """Free the pages of dropped contexts, and allocate those of the next step."""
        for dropped in [each for each in self._tables if each() is None]:
            self._cache.release(self._tables.pop(dropped))
        spans = []
        for context in contexts:
            table, start = self._tables.setdefault(ref(context), PageTable()), context.length
            self._cache.extend(table, start, start + context.rows)
            spans.append(Span(table, start, start + context.rows, decodes=context.rows == 1))
        return spans
