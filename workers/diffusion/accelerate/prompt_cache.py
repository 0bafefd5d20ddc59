"""Remembers text encoders' outputs. An encoder is a function of its arguments alone, which a
pipeline's `encode_prompt` is not; and a shared negative prompt is found under any prompt."""

import copy
import functools
from collections import OrderedDict
from collections.abc import Callable, Hashable
from typing import Any

import torch
from greenlet import getcurrent

from ...runtime.engine import by_value
from ..merge import digest
from ..run import Run

_ENTRY_BYTES = 2048  # its key, and the objects around its tensors


class PromptCache:
    """The least recently used go first."""

    def __init__(self, limit: int) -> None:
        self.bytes = 0
        self._limit = limit
        self._entries: OrderedDict[Hashable, tuple[Any, int]] = OrderedDict()

    def clear(self) -> None:
        self._entries.clear()
        self.bytes = 0

    def attach(self, encoder: Any, adapts: Callable[[Any], bool]) -> None:
        forward = encoder.forward

        @functools.wraps(forward)
        def cached(*args: Any, **kwargs: Any) -> Any:
            run = getcurrent()
            # Neither an adapter nor its scale is an argument.
            if adapts(encoder) or not isinstance(run, Run) or not run.caches_prompts:
                return forward(*args, **kwargs)
            try:
                key = forward, run.cache_salt, by_value([args, kwargs], _tensor_key)
            except TypeError:  # a KV cache, say: the encoder is generating
                return forward(*args, **kwargs)
            hit = key in self._entries
            run.ledger.counts.update(prompt_cache_hits=int(hit), prompt_cache_misses=1 - hit)
            if hit:
                self._entries.move_to_end(key)
                return copy.deepcopy(self._entries[key][0])  # pipelines change them in place
            output = forward(*args, **kwargs)
            self._keep(key, output)
            return output

        encoder.forward = cached

    def _keep(self, key: Hashable, output: Any) -> None:
        copies: dict[int, Any] = {}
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
