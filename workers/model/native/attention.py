"""Runs attention without a mask on the native kernel: an encoder's, or that of one new token."""

from collections.abc import Sequence

import torch
from torch import Tensor

from .library import Kernel, encode, library, run

_FEWEST_QUERIES = 128  # With fewer, laying out the keys and values costs more than it gains.
_DIMS = (32, 64, 96, 128)  # These fill the kernel's panels.


def suits(query: Tensor, keys: Sequence[Tensor], values: Sequence[Tensor]) -> bool:
    """Return whether `full_attention` takes these arguments, and is quicker than torch."""
    rows, heads, queries, dim = query.shape
    if 1 < queries < _FEWEST_QUERIES or dim not in _DIMS or sum(map(len, keys)) != rows:
        return False
    tensors, pairs = (query, *keys, *values), zip(keys, values, strict=True)
    return (
        all(
            type(each) is Tensor and each.is_cpu and each.dtype is torch.float32 for each in tensors
        )
        and all(
            k.shape == v.shape and k.shape[3] == dim and not heads % k.shape[1] for k, v in pairs
        )
        and library() is not None
    )


def full_attention(
    query: Tensor,
    keys: Sequence[Tensor],
    values: Sequence[Tensor],
    *,
    scale: float | None,
    integers: bool,
) -> Tensor:
    """Attend to the keys and values of each run of rows. All are [rows, heads, tokens, dim].

    Returns [rows, tokens, heads, dim], as transformers' attention functions do. With `integers`,
    many queries are multiplied in 11 to 14 bits, which is finer than a quantized layer's."""
    rows, heads, queries, dim = query.shape
    output, query = query.new_empty(rows, queries, heads, dim), query.contiguous()
    pairs = [(k.contiguous(), v.contiguous()) for k, v in zip(keys, values, strict=True)]
    scale = float(dim**-0.5 if scale is None else scale)
    code, offset = [], 0
    for key, value in pairs:
        count, kv_heads, length, _ = key.shape
        addresses = output.data_ptr() + offset, False, query.data_ptr() + offset, key, value
        sizes = count, heads, kv_heads, queries, length, dim, integers
        code.append(encode((Kernel.FULL_ATTENTION, *addresses, *sizes, scale)))
        offset += 4 * count * queries * heads * dim
    run(b"".join(code), 0)
    return output
