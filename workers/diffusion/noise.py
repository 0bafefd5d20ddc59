"""Lets a pipeline draw noise for an accelerator from a request's generator, which is the CPU's.

Most pipelines do that through diffusers' `randn_tensor`, which draws on the generator's device and
moves the result. A few, such as Helios, call torch directly, and torch refuses the mixture."""

import functools
from typing import Any

import torch

from ..model.wrapping import Function, wrap_method


@functools.cache  # Once is enough for all the stages in a process.
def allow_cpu_generators() -> None:
    """Make torch's samplers act as `randn_tensor` does, where they would otherwise raise."""
    for name in ("rand", "randn", "randint"):
        wrap_method(torch, name, _draw)


def _draw(stock: Function, /, *args: Any, **kwargs: Any) -> Any:
    generator, device = kwargs.get("generator"), kwargs.get("device")
    if generator is None or device is None or generator.device.type != "cpu":
        return stock(*args, **kwargs)
    return stock(*args, **kwargs | {"device": "cpu"}).to(device)
