"""Moves weights into pinned memory, without wasting it.

torch rounds each pinned allocation up to a power of two, so weights that were pinned one by one
could take nearly twice their size. Here they share a few buffers, each a power of two long."""

from collections.abc import Callable, Iterable

import torch
from torch import Tensor

_ALIGNMENT = 256  # In bytes.


def _pinned_buffer(size: int) -> Tensor:
    return torch.empty(size, dtype=torch.uint8, pin_memory=True)


def pin(weights: Iterable[Tensor], allocate: Callable[[int], Tensor] = _pinned_buffer) -> None:
    """Pin each plain, contiguous weight in place. A quantized one is left to its own class."""
    plain = (w for w in weights if type(w) in (Tensor, torch.nn.Parameter) and w.is_contiguous())
    wanted = dict.fromkeys(w for w in plain if w.is_cpu and w.numel() and not w.is_pinned())
    left = sum(map(_padded_size, wanted))
    unused: list[Tensor] = []  # The end of each buffer.
    for weight in sorted(wanted, key=_padded_size, reverse=True):
        size = _padded_size(weight)
        index = next((i for i, end in enumerate(unused) if len(end) >= size), len(unused))
        if index == len(unused):
            exponent = max(left.bit_length() - 1, (size - 1).bit_length())
            unused.append(allocate(2**exponent))
        own, unused[index] = unused[index][: weight.nbytes], unused[index][size:]
        weight.data = own.view(weight.dtype).view(weight.shape).copy_(weight.data)
        left -= size


def _padded_size(weight: Tensor) -> int:
    return -(-weight.nbytes // _ALIGNMENT) * _ALIGNMENT
