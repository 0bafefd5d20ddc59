"""Lets stacked calls attend to their own keys, so that no cache is padded or copied.

This registers functions in place of transformers' `sdpa`. Outside a parked call, they are stock."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import sdpa_mask

from ...nested import map_leaves
from ..native.attention import full_attention, suits
from ..native.weights import QuantizedWeight
from ..parking import ParkedCall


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
        """Join the parts, because a kernel from outside torch is about to read the memory."""
        return self.joined().data_ptr()

    def contiguous(self, *args: Any, **kwargs: Any) -> Tensor:
        return self.joined().contiguous(*args, **kwargs)

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        args, kwargs = map_leaves((args, kwargs or {}), cls.joined, cls)
        return func(*args, **kwargs)


def _attention(module: Any, query: Tensor, *given: Any, **kwargs: Any) -> Any:
    """Attend call by call if the `given` keys, values and mask are still each call's own."""
    if ParkedCall.current() is None or len(given) != 3 or kwargs.get("position_bias") is not None:
        return sdpa_attention_forward(module, query, *given, **kwargs)
    own: list[Any] = [each.parts for each in given if type(each) is Ragged and each.whole is None]
    if len(own) < 2 + (given[2] is not None):
        own = [[each] for each in given]
    keys, values, masks = own[0], own[1], own[2] if len(own) == 3 else [None] * len(own[0])
    if (is_causal := kwargs.get("is_causal")) is None:
        is_causal = getattr(module, "is_causal", True)
    causal = is_causal and query.shape[2] > 1
    hides = causal or not all(mask is None or hasattr(mask, "hides_nothing") for mask in masks)
    if not hides and kwargs.get("softcap") is None and suits(query, keys, values):
        rounds = query.shape[2] > 1 and QuantizedWeight in map(type, module.parameters())
        scale = kwargs.get("scaling")
        return full_attention(query, keys, values, scale=scale, integers=rounds), None
    if len(keys) == 1:
        return sdpa_attention_forward(module, query, *given, **kwargs)
    calls = zip(query.split_with_sizes([*map(len, keys)]), keys, values, masks, strict=True)
    return torch.cat([sdpa_attention_forward(module, *each, **kwargs)[0] for each in calls]), None


def _mask(batch_size: int, q_length: int, kv_length: int, **kwargs: Any) -> Any:
    """transformers leaves out a mask that hides nothing, but a stacked call may need one to pad."""
    mask = sdpa_mask(batch_size, q_length, kv_length, **kwargs)
    is_stacked = getattr(ParkedCall.current(), "stack_key", None) is not None
    if mask is None and q_length == 1 and is_stacked:
        shape = batch_size, 1, 1, kv_length
        mask = torch.ones(shape, dtype=torch.bool, device=kwargs.get("device"))
        mask.hides_nothing = True  # type: ignore[attr-defined]
    return mask


AttentionInterface.register("sdpa", _attention)
AttentionMaskInterface.register("sdpa", _mask)
