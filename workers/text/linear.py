"""Faster linear layers on a CPU: weights laid out once in oneDNN's blocked format.

The two operators are private to torch, and this is the only file that uses them.
"""

import platform
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from ..model import weight_bytes
from ..weights import ADAPTER_PREFIX

MAX_BYTES = 4 * 2**30  # the packed weights are a second copy


def prepack(model: Any) -> None:
    if (
        model.device.type == "cpu"
        and model.dtype == torch.float32
        and platform.machine() == "x86_64"
        and torch.backends.mkldnn.is_available()
        and weight_bytes([model]) <= MAX_BYTES
    ):
        for name, module in model.named_modules():
            plain = type(module) in (nn.Linear, Conv1D) and type(module.weight) is nn.Parameter
            planned = getattr(module.forward, "__name__", "") == "tp_forward"  # it has collectives
            if plain and not planned and ADAPTER_PREFIX not in name:
                weight = module.weight if type(module) is nn.Linear else module.weight.T
                module.forward = _packed(weight.contiguous(), module.bias)


def unpack(model: Any) -> None:
    for module in model.modules():
        if getattr(vars(module).get("forward"), "__module__", None) == __name__:
            del module.forward


def _packed(weight: Tensor, bias: Tensor | None) -> Callable[[Tensor], Tensor]:
    blocked = torch.ops.mkldnn._reorder_linear_weight(weight, 16)
    linear = torch.ops.mkldnn._linear_pointwise.default
    return lambda rows: linear(rows, blocked, bias, "none", [], "")
