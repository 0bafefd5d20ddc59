"""Explains a model that runs out of memory as it loads or warms up, and says what would fit."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import psutil
import torch

from ....transport.errors import ConfigError
from ...model.engine import weight_bytes
from ...runtime.device.memory import is_out_of_memory
from ..components import denoisers_of

_FOR_WEIGHTS = 0.85  # The share of the memory that weights may take. Activations need the rest.


@contextmanager
def fitting(models: Callable[[], dict[str, Any]], device: torch.device) -> Iterator[None]:
    """Turn running out of memory into advice. The `models` may be on the meta device."""
    try:
        yield
    except Exception as error:
        if not is_out_of_memory(error):
            raise
        raise ConfigError(advice(models(), device, _capacity(device))) from error


def advice(models: dict[str, Any], device: torch.device, capacity: int) -> str:
    """Describe the models' sizes, and each option with which they would fit in `capacity` bytes."""
    sizes = {name: weight_bytes([model]) for name, model in models.items()}
    total, room = sum(sizes.values()), _FOR_WEIGHTS * capacity
    each = ", ".join(
        f"{name} {_size(sizes[name])}" for name in sorted(sizes, key=lambda n: -sizes[n])
    )
    problem = (
        f"model: does not fit in the {_size(capacity)} that {device} has for it. Its weights take "
        f"{_size(total)} ({each})"
    )
    options = [(o, size) for o, size in _options(models, sizes, device, room) if size < total]
    fits = [f"{option} ({_size(size)})" for option, size in options if size <= room]
    if total <= room:
        fits = ["a smaller picture in `warmup` or `defaults`", "`vae_tiling: true`", *fits]
        return f"{problem}, which leaves too little for the warm-up. Try {', or '.join(fits)}"
    if fits:
        return f"{problem}. They would fit with {', or '.join(fits)}"
    least = ", ".join(f"{option} needs {_size(size)}" for option, size in options)
    return f"{problem}. No one option is enough, so combine them: {least}"


def _options(
    models: dict[str, Any], sizes: dict[str, int], device: torch.device, room: float
) -> Iterator[tuple[str, float]]:
    """Yield each option with the weights that it would leave on one device."""
    total = sum(sizes.values())
    weights = {name: list(model.parameters()) for name, model in models.items()}
    wide = sum(w.nbytes for each in weights.values() for w in each if w.dtype == torch.float32)
    yield "`dtype: bfloat16`", total - wide / 2
    quantized, left = list[str](), total
    for name in sorted(sizes, key=lambda name: -sizes[name]):
        linear = (x.weight for x in models[name].modules() if isinstance(x, torch.nn.Linear))
        saved = sum(w.nbytes - w.numel() for w in linear if type(w) is torch.nn.Parameter)
        if saved > sizes[name] / 4 and (left > room or not quantized):
            quantized.append(f"{name}: int8")
            left -= saved
    yield f"`quantization: {{{', '.join(quantized)}}}`", left
    if device.type == "cpu":
        return
    yield "`offload: model`", max(sizes.values())
    denoisers = denoisers_of(models)
    others = [size for name, size in sizes.items() if name not in denoisers]
    lists = (
        x for n in denoisers for x in models[n].children() if isinstance(x, torch.nn.ModuleList)
    )
    blocks = [2 * weight_bytes([block]) for each in lists for block in each]  # One is prefetched.
    yield "`offload: layerwise`", max([*others, *blocks], default=total)
    if sum(others) < room:
        ranks = max(2, math.ceil((total - sum(others)) / (room - sum(others))))
        share = sum(others) + (total - sum(others)) / ranks
        yield f"`parallel: {{hsdp: {ranks}}}` on {ranks} devices", share


def _capacity(device: torch.device) -> int:
    """Return the device's memory, less what other processes hold on a GPU."""
    if device.type in ("cpu", "mps"):
        return int(psutil.virtual_memory().total)
    free, _ = torch.accelerator.get_memory_info(device)
    return int(free + torch.accelerator.memory_reserved(device))


def _size(count: float) -> str:
    return f"{count / 2**30:.1f} GiB" if count >= 2**30 else f"{count / 2**20:.1f} MiB"
