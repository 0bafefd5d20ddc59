"""Lays out a linear layer's weights for the native kernel, as floats or as integers.

The outputs are cut into panels, and a panel is stored input by input, so the kernel reads memory in
order. Integers have a float16 scale for every 32 inputs, as in llama.cpp's Q8_0 and Q4_0. Floats of
8 bits have one for each output.
"""

import ctypes
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import handle_torch_function, has_torch_function_unary

from ...nested import map_leaves
from .library import Kernel, launch, library

GROUP = 32
_FLOATS = {32: torch.float32, 16: torch.float16, 8: torch.float8_e4m3fn}
_ROWS_AT_ONCE = 512  # Keeps the temporary tensors of packing within the CPU's cache.


class PackedWeight(NamedTuple):
    """A matrix of `outputs` rows and `inputs` columns in the kernel's layout."""

    words: Tensor  # [panel, input, output], or for integers, [panel, group, step, output, pair]
    scales: Tensor | None  # [panel, group, output]. Floats of 8 bits have one group.
    outputs: int
    inputs: int
    bits: int
    integers: bool

    @classmethod
    def of(cls, weight: Tensor, bits: int, integers: bool = False) -> Self:
        panel = ctypes.c_int64.in_dll(library(), "panel").value
        words, scales = [], []
        for rows in weight.detach().split(_ROWS_AT_ONCE):
            rows = functional.pad(rows.float(), (0, 0, 0, -len(rows) % panel))
            panels = rows.reshape(-1, panel, rows.shape[1])
            if bits == 8 and not integers:  # The kernel reads each value as 1/256 of itself.
                scale = (panels.abs().amax(-1, keepdim=True) * 256 / 448).half()
                panels = (panels * 256 / scale).nan_to_num_(0).clamp_(-448, 448)
                scales.append(scale.mT)
            if not integers:
                words.append(panels.to(_FLOATS[bits]).mT)
                continue
            levels, scale = _quantized(panels.unflatten(-1, (-1, GROUP)), bits)
            # A 16-bit word holds every other input of a step, so that the kernel multiplies pairs.
            joined, *others = (levels & 2**bits - 1).unflatten(-1, (bits, -1, 2)).unbind(-2)
            for index, field in enumerate(others, 1):
                joined |= field << bits * index
            words.append(joined.permute(0, 2, 3, 1, 4))
            scales.append(scale[..., 0].mT)
        all_scales = torch.cat(scales).contiguous() if scales else None
        return cls(
            torch.cat(words).contiguous(), all_scales, len(weight), weight.shape[1], bits, integers
        )

    def linear(self, x: Tensor, bias: Tensor | None) -> Tensor:
        if has_torch_function_unary(x):  # `rounding_noise` looks for matrix products in this way.
            output: Tensor = handle_torch_function(PackedWeight.linear, (x,), self, x, bias)
            return output
        words, scales, outputs, inputs, bits, integers = self
        if x.shape[-1] != inputs or x.dtype != torch.float32 or not x.is_cpu:
            raise RuntimeError(
                f"a linear layer expected {inputs} float32 values in each row, on the CPU; "
                f"got {tuple(x.shape)} of {x.dtype} on {x.device}"
            )
        y, rows = x.new_empty((*x.shape[:-1], outputs)), x.numel() // inputs
        if bias is not None and (bias.dtype, bias.stride()) != (torch.float32, (1,)):
            bias = bias.float().contiguous()
        x = x.contiguous()
        launch(
            Kernel.LINEAR, y, False, x, rows, inputs, outputs, bits, integers, words, scales, bias
        )
        return y

    def dequantized(self) -> Tensor:
        assert self.scales is not None
        if not self.integers:
            values = self.words.float() * self.scales.float() / 256
            return values.mT.reshape(-1, self.inputs)[: self.outputs]
        shifts = range(16 - self.bits, -1, -self.bits)
        levels = torch.stack([self.words << above >> 16 - self.bits for above in shifts], -2)
        values = levels.permute(0, 3, 1, 2, 4, 5).flatten(3) * self.scales.mT[..., None].float()
        return values.reshape(-1, self.inputs)[: self.outputs]


def _quantized(groups: Tensor, bits: int) -> tuple[Tensor, Tensor]:
    """Return signed levels and their scales. A group's extreme value gets the lowest level."""
    lowest, highest = groups.amin(-1, keepdim=True), groups.amax(-1, keepdim=True)
    limit = 2 ** (bits - 1)
    scale = (torch.where(highest > -lowest, highest, lowest) / -limit).half()
    levels = (groups / scale).nan_to_num_(0).round_().clamp_(-limit, limit - 1)
    return levels.to(torch.int16), scale


class QuantizedWeight(Tensor):
    """A layer's quantized weight. To all but `linear` it is a float32 tensor that is read-only.

    As with torchao's tensors, a model that reads the weight itself thus needs no change."""

    packed: PackedWeight

    def __new__(cls, packed: PackedWeight) -> Self:
        weight = Tensor._make_wrapper_subclass(
            cls, (packed.outputs, packed.inputs), dtype=torch.float32
        )
        weight.packed = packed
        return weight

    @property
    def nbytes(self) -> int:  # type: ignore[override]
        return sum(part.nbytes for part in self.packed if isinstance(part, Tensor))

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is functional.linear and len(args) == 3 and type(args[1]) is cls:
            return args[1].packed.linear(args[0], args[2])
        with torch._C.DisableTorchFunctionSubclass():
            return func(*args, **kwargs or {})

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        if func is torch.ops.aten.detach.default:
            return cls(args[0].packed)
        if func._schema.is_mutable and type(args[0]) is cls:
            raise RuntimeError("a quantized weight cannot be changed")
        args, kwargs = map_leaves((args, kwargs or {}), lambda w: w.packed.dequantized(), cls)
        return func(*args, **kwargs)
