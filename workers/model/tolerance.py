"""Compares a fast path's result with the stock library's. Every tolerance is in this module.

A batched forward uses other kernels than a lone one, so the two never agree bit for bit. How far
they drift apart depends on the model, its dtype and its input, and no fixed tolerance suits them
all. So `agrees` runs the reference a second time, with every matrix product rounded differently,
and allows a small multiple of the distance between those two runs.
"""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.overrides import TorchFunctionMode

from ..nested import leaves
from ..ranks.process_group import agreed
from ..runtime.device.memory import is_out_of_memory

# Correct batches measure up to 1.1 times the noise, and the weakest planted faults 6 times.
MARGIN = 3.0
# In float32 on a CPU, pictures must equal stock within 1/255. Rounding that has grown beyond this
# fraction of the peak in a few steps can pass that limit in a whole run.
_MOST_DRIFT = 1e-4
_PRODUCTS = ("linear", "conv", "addmm", "matmul", "bmm", "scaled_dot_product", "_linear_pointwise")


class Mismatch(Exception):
    """A fast path does not give the stock result. The message is a predicate that says how."""


def verified(fast: Callable[[], Any], expected: Any, repeat: Callable[[], Any] | None) -> Any:
    """Return `fast()` if it `agrees` with `expected`, and raise `Mismatch` if it differs or raises.

    Running out of memory says nothing about correctness, so that error is raised as it is."""
    try:
        if agrees(got := fast(), expected, repeat):
            return got
    except Exception as error:
        if is_out_of_memory(error):
            raise
        raise Mismatch(f"raises {error!r}") from error
    raise Mismatch("gives another output")


def agrees(got: Any, expected: Any, repeat: Callable[[], Any] | None) -> bool:
    """Return whether `got` differs from `expected` by no more than the model's rounding noise.

    `repeat` computes `expected` again. It is called under `rounding_noise`, and only if the answer
    depends on it. Without it, only one product's rounding is allowed, and integers must be equal.
    """
    mine, theirs = leaves(got, Tensor), leaves(expected, Tensor)
    if [each.shape for each in mine] != [each.shape for each in theirs]:
        return False
    errors = list(map(distance, mine, theirs))
    floors = [_precision(each) * distance(each, torch.zeros_like(each)) for each in theirs]
    if (close := _within(errors, floors)) or repeat is None:
        return close
    with rounding_noise():
        noises = map(distance, leaves(repeat(), Tensor), theirs)
    return _within(errors, [MARGIN * max(pair) for pair in zip(floors, noises, strict=True)])


def media_agrees(got: Any, expected: Any, repeat: Callable[[], Any] | None) -> bool:
    """Compare the pictures, videos or sound of two whole runs, as `agrees` compares tensors.

    Pass None for `repeat` when the model runs in float32 on a CPU. The fixed limit `_MOST_DRIFT`
    then applies, because the outputs are promised to equal stock however noisy the model is."""
    mine, theirs = _media_tensors(got), _media_tensors(expected)
    if [each.shape for each in mine] != [each.shape for each in theirs]:
        return False
    mine = list(map(_ignoring_one_level, mine, theirs))
    if repeat is None:
        return all(map(_barely_differs, mine, theirs))
    return agrees(mine, theirs, lambda: _media_tensors(repeat()))


def distance(one: Tensor, other: Tensor) -> float:
    """Return the Euclidean distance. Equal infinities, as of banned tokens, count as equal."""
    one, other = one.float(), other.to(one.device).float()
    return float(torch.where(one == other, 0, one - other).norm())


@contextmanager
def rounding_noise() -> Iterator[None]:
    """Move the result of every matrix product by about its rounding error."""
    compiles = "torch._dynamo" in sys.modules  # Importing it just to turn it off takes seconds.
    with torch.compiler.set_stance("force_eager") if compiles else nullcontext(), _Noise():
        yield


class _Noise(TorchFunctionMode):
    """Scales each column of a product's result by a seeded factor within its precision."""

    def __init__(self) -> None:
        super().__init__()
        self._generator = torch.Generator().manual_seed(0)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        output = func(*args, **kwargs or {})
        if type(output) is Tensor and getattr(func, "__name__", "").startswith(_PRODUCTS):
            signs = torch.rand(output.shape[-1:], generator=self._generator) * 2 - 1
            output.addcmul_(output, signs.to(output), value=_precision(output))
        return output


def _within(errors: list[float], limits: list[float]) -> bool:
    """Give all ranks of a replica the same answer, because they must go on in lockstep."""
    within = all(error <= limit for error, limit in zip(errors, limits, strict=True))
    return not agreed(float(not within))


def _precision(tensor: Tensor) -> float:
    """Return one product's relative error. Long float32 sums lose bits, and a GPU may use TF32."""
    if not tensor.is_floating_point():
        return 0
    if tensor.dtype.itemsize < 4:
        return torch.finfo(tensor.dtype).eps / 2
    return 2**-18 if tensor.is_cpu else 2**-11


def _media_tensors(value: Any) -> list[Tensor]:
    found = leaves(value, Tensor | np.ndarray | Image.Image)
    return [
        each if isinstance(each, Tensor) else torch.from_numpy(np.array(each)) for each in found
    ]


def _ignoring_one_level(got: Tensor, expected: Tensor) -> Tensor:
    """Undo differences of one level in an 8-bit picture, which the least noise can cause."""
    levels = expected.float() * 255
    if expected.dtype == torch.uint8:
        level = 1.0
    elif expected.is_floating_point() and torch.allclose(levels, levels.round(), 0, 1e-3):
        level = 1 / 255
    else:
        return got
    return torch.where((got.float() - expected).abs() < 1.5 * level, expected, got)


def _barely_differs(got: Tensor, expected: Tensor) -> bool:
    peak = float(expected.double().abs().max()) if expected.numel() else 0
    return torch.allclose(got.double(), expected.double(), 0, _MOST_DRIFT * peak, equal_nan=True)
