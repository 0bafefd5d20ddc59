"""Applies the `prompt_cache_memory` option, which caches text encoders' outputs.

The cache wraps each encoder, and not the pipeline's `encode_prompt`. Only the encoder depends on
its arguments alone, and this way a shared negative prompt is found beside any prompt."""

import copy
from collections import OrderedDict
from collections.abc import Hashable
from typing import Any

import torch

from ...model.wrapping import Function
from ...runtime.batch_keys import by_value
from ..merge import digest
from ..run import Run

_ENTRY_BYTES = 2048  # An allowance for an entry's key, and the objects around its tensors.


class PromptCache:
    """An LRU cache of encoder outputs, of at most `limit` bytes."""

    def __init__(self, limit: int) -> None:
        self.bytes = 0
        self._limit = limit
        self._entries: OrderedDict[Hashable, tuple[Any, int]] = OrderedDict()

    def clear(self) -> None:
        self._entries.clear()
        self.bytes = 0

    def call(self, encoder: Any, forward: Function, /, *args: Any, **kwargs: Any) -> Any:
        """Wrap the encoder's `forward`. Only a run's calls use the cache."""
        run = Run.current()
        # An adapter changes the output, and neither it nor its scale is an argument.
        if not run or not run.caches_prompts or run.pipeline.adapts(encoder):
            return forward(*args, **kwargs)
        try:
            key = forward, run.cache_salt, by_value([args, kwargs], _tensor_key)
        except TypeError:  # An argument such as a KV cache: the encoder is generating.
            return forward(*args, **kwargs)
        hit = key in self._entries
        run.timings.counts.update(prompt_cache_hits=int(hit), prompt_cache_misses=1 - hit)
        if hit:
            self._entries.move_to_end(key)
            return copy.deepcopy(self._entries[key][0])  # Pipelines change outputs in place.
        output = forward(*args, **kwargs)
        self._store(key, output)
        return output

    def _store(self, key: Hashable, output: Any) -> None:
        """Keep a copy of `output`, and evict the oldest entries until all fit the limit."""
        copies: dict[int, Any] = {}  # deepcopy's memo, which finds tensors inside any object.
        kept = copy.deepcopy(output, copies)
        storages = (c.untyped_storage() for c in copies.values() if isinstance(c, torch.Tensor))
        size = _ENTRY_BYTES + sum({each.data_ptr(): each.nbytes() for each in storages}.values())
        if size <= self._limit:
            self._entries[key] = kept, size
            self.bytes += size
        while self.bytes > self._limit:
            self.bytes -= self._entries.popitem(last=False)[1][1]


def _tensor_key(value: Any) -> Hashable:
    if not isinstance(value, torch.Tensor):
        raise TypeError
    return digest(value)
