"""Faster float32 linear layers on an x86 CPU: the weights are laid out once for a matrix kernel.

That is our native kernel or, without a C compiler, one of two operators that are private to torch.
"""

import platform
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from .control.parameters import ADAPTER_PREFIX
from .engine import weight_bytes
from .native.library import library
from .native.weights import PackedWeight, QuantizedWeight

MAX_BYTES = 4 * 2**30  # Larger models are skipped, because the prepacked weights are a second copy.
MIN_NARROW = 2**16  # Smaller weights, counted in elements, stay in 32 bits.
_HAS_FBGEMM = torch.backends.quantized.engine in ("x86", "fbgemm")


def prepack(model: Any) -> None:
    """Replace the forward of each plain linear layer, if the model and the machine suit it."""
    if _suits(model):
        for name, module in model.named_modules():
            plain = type(module) in (nn.Linear, Conv1D) and type(module.weight) is nn.Parameter
            plain = plain and module.weight.dtype == torch.float32
            planned = getattr(module.forward, "__name__", "") == "tp_forward"  # Has collectives.
            if plain and not planned and ADAPTER_PREFIX not in name:
                weight = module.weight if type(module) is nn.Linear else module.weight.T
                module.forward = _packed(weight.contiguous(), module.bias)


def unpack(model: Any) -> None:
    """Restore the stock forwards, which frees the prepacked weights."""
    for module in model.modules():
        if getattr(vars(module).get("forward"), "__module__", None) == __name__:
            del module.forward


def is_native(model: Any) -> bool:
    """Return whether the model's linear layers run on the native kernel."""
    kinds = {type(weight) for weight in model.parameters()} - {nn.Parameter}
    return kinds == {QuantizedWeight} or (not kinds and _suits(model) and library() is not None)


def _suits(model: Any) -> bool:
    return bool(
        model.device.type == "cpu"
        and model.dtype == torch.float32
        and platform.machine() == "x86_64"
        and torch.backends.mkldnn.is_available()
        and weight_bytes([model]) <= MAX_BYTES
    )


def _packed(weight: Tensor, bias: Tensor | None) -> Callable[[Tensor], Tensor]:
    """Return a forward that uses a prepacked copy of the weight.

    A decode step spends its time reading weights. Those from a 16-bit checkpoint are therefore kept
    in 16 bits, and the kernel widens them as it reads. Its arithmetic is still float32."""
    narrow = weight.numel() >= MIN_NARROW and _fits_half(weight)
    if library():
        packed = PackedWeight.of(weight, 16 if narrow else 32)
        return lambda rows: packed.linear(rows, bias)
    if narrow and _HAS_FBGEMM:
        halves = torch.ops.quantized.linear_prepack_fp16(weight, bias)
        widening = torch.ops.quantized.linear_dynamic_fp16.default
        return lambda rows: widening(rows, halves)
    blocked = torch.ops.mkldnn._reorder_linear_weight(weight, 16)
    linear = torch.ops.mkldnn._linear_pointwise.default
    return lambda rows: linear(rows, blocked, bias, "none", [], "")


def _fits_half(weight: Tensor) -> bool:
    """Return whether float16 changes each row by less than one float32 rounding.

    That allows for the tiniest values of a bfloat16 checkpoint, which float16 cannot hold."""
    for rows in weight.detach().split(1024):
        if not ((rows.half() - rows).norm(dim=1) <= 2**-24 * rows.norm(dim=1)).all():
            return False
    return True
