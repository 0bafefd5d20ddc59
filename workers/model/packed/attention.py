"""The packed forward: all requests' new tokens lie end to end in a single row.

Only attention mixes tokens, so only attention is replaced. The stock model runs everything else.
"""

from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention
from transformers import AttentionInterface

from .cache import CacheView

PACKED = "omnistage_packed"  # The name to give `set_attn_implementation`.
Inspector = Callable[[dict[str, Any]], None]
# Not a keyword argument, because some models do not pass theirs down to attention.
_FORWARD: ContextVar[tuple[list[CacheView], Inspector | None]] = ContextVar("packed_forward")


def packed_forward(
    model: Any, views: list[CacheView], inspect: Inspector | None = None, **inputs: Any
) -> Any:
    """Call a model whose attention is `PACKED`. The row holds the tokens of `views`, in order.

    `inspect` sees the named arguments of each attention call."""
    token = _FORWARD.set((views, inspect))
    try:
        return model(**inputs, use_cache=False)
    finally:
        _FORWARD.reset(token)


def _attend(
    module: Any, query: Tensor, key: Tensor, value: Tensor, *mask: Any, **arguments: Any
) -> tuple[Tensor, None]:
    """Attend within each request. The tensors arrive as [1, heads, tokens, dim]."""
    views, inspect = _FORWARD.get()
    if inspect:
        inspect({"attention_mask": mask[0] if mask else None, **arguments})
    query, key, value = (tensor[0].transpose(0, 1) for tensor in (query, key, value))
    outputs, start = [], 0
    for view in views:
        slots, tokens = view.offsets.shape
        own = slice(start, start + slots * tokens)
        start = own.stop
        keys, values = view.update(key[own], value[own])
        bias = view.mask(arguments.get("sliding_window"), query)
        if tokens == 1:
            # The heads that share a KV head act as its queries, so the KV is not repeated.
            folded = query[own].reshape(slots, key.shape[1], -1, query.shape[2])
            output = attention(folded, keys, values, bias, **arguments)
            outputs.append(output.reshape(slots, query.shape[1], -1))
        else:
            output = attention(query[own].transpose(0, 1)[None], keys, values, bias, **arguments)
            outputs.append(output[0].transpose(0, 1))
    return (torch.cat(outputs) if len(outputs) > 1 else outputs[0].contiguous())[None], None


def attention(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, /, **arguments: Any
) -> Tensor:
    """Compute scaled dot-product attention, by hand if the scores are soft-capped."""
    scale: float | None = arguments.get("scaling")
    softcap: float | None = arguments.get("softcap")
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


AttentionInterface.register(PACKED, _attend)
