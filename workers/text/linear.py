"""Faster float32 linear layers on an x86 CPU: the weights are laid out once for a matrix library.

The operators are private to torch, and this is the only file that uses them.
"""

import platform
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from ..model.control.parameters import ADAPTER_PREFIX
from ..model.engine import weight_bytes

MAX_BYTES = 4 * 2**30  # Larger models are skipped, because the prepacked weights are a second copy.
MIN_NARROW = 2**16  # Smaller weights, counted in elements, stay in 32 bits.
_HAS_FBGEMM = torch.backends.quantized.engine in ("x86", "fbgemm")


def prepack(model: Any) -> None:
    """Replace the forward of each plain linear layer, if the model and the machine suit it."""
    if (
        model.device.type == "cpu"
        and model.dtype == torch.float32
        and platform.machine() == "x86_64"
        and torch.backends.mkldnn.is_available()
        and weight_bytes([model]) <= MAX_BYTES
    ):
        for name, module in model.named_modules():
            plain = type(module) in (nn.Linear, Conv1D) and type(module.weight) is nn.Parameter
            planned = getattr(module.forward, "__name__", "") == "tp_forward"  # Has collectives.
            if plain and not planned and ADAPTER_PREFIX not in name:
                weight = module.weight if type(module) is nn.Linear else module.weight.T
                module.forward = _packed(weight.contiguous(), module.bias)


def unpack(model: Any) -> None:
    """Restore the stock forwards, which frees the prepacked weights."""
    for module in model.modules():
        if getattr(vars(module).get("forward"), "__module__", None) == __name__:
            del module.forward


def _packed(weight: Tensor, bias: Tensor | None) -> Callable[[Tensor], Tensor]:
    """Return a forward that uses a prepacked copy of the weight.

    A decode step spends its time reading weights. Those from a 16-bit checkpoint are therefore kept
    in 16 bits, and FBGEMM widens them as it reads. Its arithmetic is still float32."""
    if _HAS_FBGEMM and weight.numel() >= MIN_NARROW and _fits_half(weight):
        narrow = torch.ops.quantized.linear_prepack_fp16(weight, bias)
        widening = torch.ops.quantized.linear_dynamic_fp16.default
        return lambda rows: widening(rows, narrow)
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
