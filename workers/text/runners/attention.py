"""Attention for one packed forward: every request's new tokens lie end to end on one row."""

import math
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from .slots import Slots


@dataclass
class Span:
    """Positions `start` to `end` of the request in `slot`."""

    slot: int
    start: int
    end: int
    donor: int | None = None  # the slot to copy the positions before `start` from


@dataclass
class _Group:
    """Spans that attend in one call: a prompt, or single tokens in neighbouring slots."""

    spans: list[Span]
    masks: dict[int | None, Tensor | None] = field(default_factory=dict)  # by sliding window

    def __post_init__(self) -> None:
        self.slots = slice(self.spans[0].slot, self.spans[-1].slot + 1)
        self.queries = self.spans[0].end - self.spans[0].start
        self.length = max(span.end for span in self.spans)

    def mask(self, window: int | None, like: Tensor) -> Tensor | None:
        if window not in self.masks:
            starts = torch.tensor([span.start for span in self.spans], device=like.device)
            query = (
                starts.view(-1, 1, 1, 1) + torch.arange(self.queries, device=like.device)[:, None]
            )
            key = torch.arange(self.length, device=like.device)
            hidden = key > query
            if window is not None:
                hidden |= key <= query - window
            open_to_all = self.queries == len(self.spans) == 1 and window is None
            bias = like.new_zeros(hidden.shape).masked_fill_(hidden, -math.inf)
            self.masks[window] = None if open_to_all else bias
        return self.masks[window]


class PackedAttention:
    """The row holds `decodes` (one token each, in slot order), then `prefills`."""

    def __init__(
        self, slots: Slots, decodes: list[Span], prefills: list[Span], device: torch.device
    ) -> None:
        self._slots = slots
        self._layer = 0
        self._count = len(decodes)
        self._slot_ids = torch.tensor([span.slot for span in decodes], device=device)
        self._positions = torch.tensor([span.start for span in decodes], device=device)
        runs: list[list[Span]] = []
        for span in decodes:
            if runs and runs[-1][-1].slot + 1 == span.slot:
                runs[-1].append(span)
            else:
                runs.append([span])
        self._decodes = [_Group(run) for run in runs]
        self._prefills = [_Group([span]) for span in prefills]

    def __call__(
        self,
        query: Tensor,  # [1, heads, tokens, dim]
        key: Tensor,
        value: Tensor,
        scaling: float | None = None,
        sliding_window: int | None = None,
        softcap: float | None = None,
        **_: Any,
    ) -> Tensor:
        keys, values = self._slots.layer(self._layer, key, value)
        self._layer += 1
        heads, kv_heads, dim = query.shape[1], key.shape[1], query.shape[3]
        query, key, value = (x[0].transpose(0, 1) for x in (query, key, value))  # tokens first

        def attend(group: _Group, queries: Tensor) -> Tensor:
            seen = (group.slots, slice(None), slice(group.length))
            mask = group.mask(sliding_window, queries)
            return attention(queries, keys[seen], values[seen], mask, scaling, softcap)

        outputs, at = [], 0
        if self._count:
            keys[self._slot_ids, :, self._positions] = key[: self._count]
            values[self._slot_ids, :, self._positions] = value[: self._count]
        for group in self._decodes:
            rows = len(group.spans)
            # The heads that share a KV head stand in as its queries, so KV is not repeated.
            folded = query[at : at + rows].reshape(rows, kv_heads, -1, dim)
            outputs.append(attend(group, folded).reshape(rows, heads, -1))
            at += rows
        for group in self._prefills:  # in order: a donor may have been filled just above
            (span,), here = group.spans, slice(at, at + group.queries)
            for cache, new in ((keys, key), (values, value)):
                if span.donor is not None:
                    cache[span.slot, :, : span.start] = cache[span.donor, :, : span.start]
                cache[span.slot, :, span.start : span.end] = new[here].transpose(0, 1)
            outputs.append(attend(group, query[here].transpose(0, 1)[None])[0].transpose(0, 1))
            at += group.queries
        return (torch.cat(outputs) if len(outputs) > 1 else outputs[0].contiguous())[None]


def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    scale: float | None,
    softcap: float | None,
) -> Tensor:
    repeats = query.shape[1] // key.shape[1]
    if softcap is None:
        return scaled_dot_product_attention(
            query, key, value, mask, scale=scale, enable_gqa=repeats > 1
        )
    if repeats > 1:
        key, value = key.repeat_interleave(repeats, 1), value.repeat_interleave(repeats, 1)
    scores = torch.tanh(query @ key.mT * (scale or query.shape[-1] ** -0.5) / softcap) * softcap
    scores = scores if mask is None else scores + mask
    return scores.softmax(-1, dtype=torch.float32).to(value.dtype) @ value
