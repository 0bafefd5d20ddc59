"""Lets stacked calls attend to their own keys, so that no cache is padded or copied.

This registers a function in place of transformers' `sdpa`. Outside a parked call, it is stock."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from transformers import AttentionInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward

from ...nested import map_leaves


class Ragged(Tensor):
    """Stands for the batch that `join` would make of `parts`, until an operator needs that."""

    parts: Sequence[Tensor]
    whole: Tensor | None = None
    _join: Callable[[], Tensor]

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    def __new__(
        cls, parts: Sequence[Tensor], shape: Sequence[int], join: Callable[[], Tensor]
    ) -> "Ragged":
        first = parts[0]
        made = Tensor._make_wrapper_subclass(cls, shape, dtype=first.dtype, device=first.device)
        made.parts, made._join = parts, join
        return made

    def joined(self) -> Tensor:
        if self.whole is None:
            self.whole = self._join()
        return self.whole

    def data_ptr(self) -> int:
        """A kernel from outside torch reads memory that must then exist."""
        return self.joined().data_ptr()

    def contiguous(self, *args: Any, **kwargs: Any) -> Tensor:
        return self.joined().contiguous(*args, **kwargs)

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        args, kwargs = map_leaves((args, kwargs or {}), cls.joined, cls)
        return func(*args, **kwargs)


def _attention(module: Any, query: Tensor, *given: Any, **kwargs: Any) -> tuple[Tensor, None]:
    """Attend call by call if `given` keys, values and mask are still each call's own."""
    own = [each.parts for each in given if type(each) is Ragged and each.whole is None]
    plain = len(given) == 3 and kwargs.get("position_bias") is None
    if not plain or len(own) < 2 + (given[2] is not None):
        return sdpa_attention_forward(module, query, *given, **kwargs)
    keys, values, masks = (*own, [None] * len(own[0]))[:3]
    calls = zip(query.split_with_sizes([*map(len, keys)]), keys, values, masks, strict=True)
    return torch.cat([sdpa_attention_forward(module, *each, **kwargs)[0] for each in calls]), None


AttentionInterface.register("sdpa", _attention)
