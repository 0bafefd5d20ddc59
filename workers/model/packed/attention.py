"""The packed forward: all requests' new tokens lie end to end in a single row.

Only attention mixes tokens, so only attention is replaced. The stock model runs everything else.
Attention reads the paged cache with FlashAttention on a GPU, and with the native kernel when it
decodes on a CPU. Otherwise it gathers the pages, and calls torch's fused attention on them.
"""

from contextlib import AbstractContextManager
from contextvars import ContextVar
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention
from transformers import AttentionInterface

from ..native.library import Kernel, launch, library
from .batch import Batch
from .cache import Layer

PACKED = "omnistage_packed"  # The name to give `set_attn_implementation`.
# Not a keyword argument, because some models do not pass theirs down to attention.
_BATCH: ContextVar[Batch] = ContextVar("packed_forward")


class Scoring(NamedTuple):
    """How a layer turns the products of queries and keys into weights."""

    scale: float
    softcap: float | None
    sinks: Tensor | None  # For each head, the score of a key that has no value.


def packed_forward(model: Any, batch: Batch, **inputs: Any) -> Any:
    """Call a model whose attention is `PACKED`. The row holds the tokens of `batch`, in order."""
    token = _BATCH.set(batch)
    try:
        with without_cudnn_attention():
            return model(**inputs, use_cache=False)
    finally:
        _BATCH.reset(token)


def without_cudnn_attention() -> AbstractContextManager[Any]:
    """Turn cuDNN's attention off. It builds a plan for each new length, and so at every step."""
    others = ("FLASH_ATTENTION", "EFFICIENT_ATTENTION", "MATH", "OVERRIDEABLE")
    return sdpa_kernel([getattr(SDPBackend, name) for name in others])


def _attend(
    module: Any, query: Tensor, key: Tensor, value: Tensor, *mask: Any, **arguments: Any
) -> tuple[Tensor, None]:
    """Attend within each request. The tensors arrive as [1, heads, tokens, dim]."""
    batch = _BATCH.get()
    if batch.inspect:
        batch.inspect({"attention_mask": mask[0] if mask else None, **arguments})
    query, key, value = (tensor[0].transpose(0, 1) for tensor in (query, key, value))
    layer = batch.next_layer(arguments.get("sliding_window") or None, key, value)
    scale = arguments.get("scaling") or query.shape[-1] ** -0.5
    scoring = Scoring(scale, arguments.get("softcap"), arguments.get("s_aux"))
    outputs, done = [], 0
    floats = query.dtype == key.dtype == value.dtype == torch.float32
    if batch.decodes and query.is_cpu and floats and not batch.cache.fused and library():
        done = batch.decodes
        outputs.append(_native(batch, layer, scoring, query[:done], key[:done], value[:done]))
    if done < len(query):
        batch.store(layer, key, value, done)
        if batch.cache.fused and scoring.softcap is None and scoring.sinks is None:
            outputs.append(_flash(batch, layer, scoring, query))
        else:
            groups = (group for group in batch.groups if group.start >= done)
            outputs += [_gathered(batch, layer, scoring, query, group) for group in groups]
    return (torch.cat(outputs) if len(outputs) > 1 else outputs[0].contiguous())[None], None


def _native(batch: Batch, layer: Layer, scoring: Scoring, *new: Tensor) -> Tensor:
    """Store the decoding tokens' keys and values, and attend. `new` has the query first."""
    query, key, value = (tensor.contiguous() for tensor in new)
    (rows, heads, key_dim), (_, kv_heads, value_dim) = query.shape, value.shape
    if [key.shape[1:], value.shape[1:]] != [buffer.shape[1:] for buffer in layer.buffers]:
        raise RuntimeError("the model called its attention layers in another order")
    pages, output = batch.pages[layer.window], query.new_empty(rows, heads, value_dim)
    sinks = None if scoring.sinks is None else scoring.sinks.float().contiguous()
    launch(
        *(Kernel.ATTENTION, output, False, query, key, value, layer.addresses, pages),
        *(batch.lengths, rows, pages.stride(0), batch.cache.page_size, heads, kv_heads, key_dim),
        *(value_dim, layer.window, sinks, float(scoring.scale), float(scoring.softcap or 0)),
    )
    return output


def _flash(batch: Batch, layer: Layer, scoring: Scoring, query: Tensor) -> Any:
    from torch.nn.attention.varlen import varlen_attn

    keys, values = (buffer.unflatten(0, (-1, batch.cache.page_size)) for buffer in layer.buffers)
    return varlen_attn(
        *(query, keys, values, *batch.cumulative_lengths),
        max_q=max(span.end - span.start for span in batch.spans),
        max_k=max(span.end for span in batch.spans),
        scale=scoring.scale,
        window_size=((layer.window or 0) - 1, 0),
        enable_gqa=query.shape[1] != keys.shape[2],
        seqused_k=batch.lengths,
        block_table=batch.pages[layer.window],
    )


def _gathered(batch: Batch, layer: Layer, scoring: Scoring, query: Tensor, group: slice) -> Tensor:
    """Attend for a group of spans. No KV head is repeated, and no kernel needs `enable_gqa`."""
    query = query[batch.bounds[group.start] : batch.bounds[group.stop]]
    slots, mask = batch.visible(layer.window, group, query)
    keys, values = (
        buffer.index_select(0, slots.flatten()).unflatten(0, slots.shape).transpose(1, 2)
        for buffer in layer.buffers
    )
    heads = keys.shape[1], query.shape[1] // keys.shape[1]  # KV heads, and the heads of each.
    sinks = None if scoring.sinks is None else scoring.sinks.view(*heads, 1)
    if len(query) == len(slots):  # The heads that share a KV head act as its queries.
        query = query.unflatten(1, heads)
        return attention(query, keys, values, mask, scoring._replace(sinks=sinks)).flatten(1, 2)
    query = query.unflatten(1, heads).permute(1, 2, 0, 3)
    keys, values = (each[0, :, None].expand(*heads, -1, -1) for each in (keys, values))
    sinks = None if sinks is None else sinks[..., None]
    output = attention(query, keys, values, mask, scoring._replace(sinks=sinks))
    return output.permute(2, 0, 1, 3).flatten(1, 2)


def attention(query: Tensor, key: Tensor, value: Tensor, mask: Tensor, scoring: Scoring) -> Tensor:
    """Compute scaled dot-product attention, by hand if it has a soft cap or sinks."""
    scale, softcap, sinks = scoring
    if softcap is None and sinks is None:
        return scaled_dot_product_attention(query, key, value, mask, scale=scale)
    scores = query @ key.mT * scale
    scores = (torch.tanh(scores / softcap) * softcap if softcap else scores) + mask
    if sinks is not None:
        scores = torch.cat([scores, sinks.expand(*scores.shape[:-1], 1)], -1)
    return scores.softmax(-1, dtype=torch.float32)[..., : key.shape[2]].to(value.dtype) @ value


AttentionInterface.register(PACKED, _attend)
