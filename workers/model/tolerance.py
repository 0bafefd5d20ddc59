"""Tells a rounding difference from a wrong result, by measuring the model's own rounding noise.

A batched forward uses other kernels than a lone one, so the two never agree bit for bit. How far
they drift apart depends on the model, its dtype and its input, and no fixed tolerance suits them
all. So a check runs the reference a second time, with every matrix product rounded differently,
and allows a small multiple of the distance between those two runs.
"""

import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from ..ranks.process_group import agreed
from .engine import tensors_of

# Honest batches measure up to 1.1 times the noise, and the weakest planted faults 6 times.
MARGIN = 3.0
_PRODUCTS = ("linear", "conv", "addmm", "matmul", "bmm", "scaled_dot_product", "_linear_pointwise")


def agrees(got: Any, expected: Any, repeat: Callable[[], Any]) -> bool:
    """Whether the tensors in `got` differ from those in `expected` by no more than rounding.

    `repeat` computes `expected` again. It is called under `rounding_noise`, and only if the
    answer depends on it."""
    mine, theirs = tensors_of(got), tensors_of(expected)
    if [each.shape for each in mine] != [each.shape for each in theirs]:
        return False
    errors = [distance(*pair) for pair in zip(mine, theirs, strict=True)]
    floors = [_precision(each) * distance(each, torch.zeros_like(each)) for each in theirs]
    if _within(errors, floors):
        return True
    with rounding_noise():
        noisy = tensors_of(repeat())
    noises = [distance(*pair) for pair in zip(noisy, theirs, strict=True)]
    return _within(errors, [MARGIN * max(pair) for pair in zip(floors, noises, strict=True)])


def _within(errors: list[float], limits: list[float]) -> bool:
    """All ranks of a replica get the same answer, since they must go on in step."""
    within = all(error <= limit for error, limit in zip(errors, limits, strict=True))
    return not agreed(float(not within))


def distance(one: Tensor, other: Tensor) -> float:
    """The Euclidean distance. Equal infinities, such as those of banned tokens, count as equal."""
    one, other = one.float(), other.to(one.device).float()
    return float(torch.where(one == other, 0, one - other).norm())


def _precision(tensor: Tensor) -> float:
    """The relative error of one product. Long float32 sums lose bits, and a GPU may use TF32."""
    if not tensor.is_floating_point():
        return 0
    if tensor.dtype.itemsize < 4:
        return torch.finfo(tensor.dtype).eps / 2
    return 2**-18 if tensor.is_cpu else 2**-11


class _Noise(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self._generator = torch.Generator().manual_seed(0)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        output = func(*args, **kwargs or {})
        if type(output) is Tensor and getattr(func, "__name__", "").startswith(_PRODUCTS):
            signs = torch.rand(output.shape[-1:], generator=self._generator) * 2 - 1
            output.addcmul_(output, signs.to(output), value=_precision(output))
        return output


@contextmanager
def rounding_noise() -> Iterator[None]:
    with ExitStack() as stack:
        if "torch._dynamo" in sys.modules:
            stack.enter_context(torch.compiler.set_stance("force_eager"))
        stack.enter_context(_Noise())
        yield
