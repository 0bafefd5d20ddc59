"""Gives self- and cross-attention each a backend of diffusers', except at some steps and layers."""

import copy
import functools
import inspect
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from diffusers.models.attention_dispatch import (
    AttentionBackendName,
    attention_backend,
    dispatch_attention_fn,
)
from torch.overrides import TorchFunctionMode

from ....stages.types.diffusion_acceleration import AttentionOptions, selection
from ....transport.errors import ConfigError, unknown
from ..run import Run

_SDPA = torch.nn.functional.scaled_dot_product_attention


class Attention:
    def __init__(
        self, options: AttentionOptions, denoisers: dict[str, Any], device: torch.device
    ) -> None:
        self._skipped_steps = selection("attention.skip_steps", options.skip_steps)
        self._layers: list[_Layer] = []
        skipped = selection("attention.skip_layers", options.skip_layers)
        most = 0
        for role, name in (("self", options.self_backend), ("cross", options.cross_backend)):
            if name is None:
                continue
            each = [list(_layers(model, role)) for model in denoisers.values()]
            most = max([most, *map(len, each)])
            chosen = [layer for own in each for i, layer in enumerate(own) if i not in skipped]
            if not chosen:
                why = "skip_layers exempts all" if any(each) else "this model has none"
                raise ConfigError(
                    f"attention.{role}: no softmax {role}-attention layer would use it: {why}"
                )
            backend = _usable(role, name, chosen, device)
            self._layers += [_Layer(layer, backend) for layer in chosen]
        if beyond := [each.start for each in skipped.ranges if each.start >= most]:
            raise ConfigError(f"attention.skip_layers: {beyond[0]} is beyond the last, {most - 1}")
        self._use(True)

    def is_exempt(self, step: int) -> bool:
        return step in self._skipped_steps

    @contextmanager
    def scope(self, runs: list[Run]) -> Iterator[None]:
        if exempt := self.is_exempt(runs[0].step):  # for all of them: it is in the batch key
            self._use(False)
        try:
            yield
        finally:
            if exempt:
                self._use(True)

    def _use(self, on: bool) -> None:
        for layer in self._layers:
            layer.use(on)


def _layers(model: Any, role: str) -> Iterator[Any]:
    """Attention over text and image together counts as self-attention."""
    for name, layer in model.named_modules():
        if (processor := getattr(layer, "processor", None)) is None:
            continue
        named_cross = name.endswith("attn2") or "cross" in name.rpartition(".")[2]
        cross = getattr(layer, "is_cross_attention", named_cross)
        calls_sdpa = _SDPA.__name__ in inspect.unwrap(type(processor).__call__).__code__.co_names
        if cross == (role == "cross") and (calls_sdpa or hasattr(processor, "_attention_backend")):
            yield layer


def _usable(role: str, name: str, layers: list[Any], device: torch.device) -> Any:
    """Tries the backend on this device, with these layers' dtypes and head sizes."""
    names = {each.value.lstrip("_"): each for each in AttentionBackendName}
    if (backend := names.get(name.lower().lstrip("_"))) is None:
        raise ConfigError(f"attention.{role}: {unknown('backend', name, names)}")
    for size, dtype in {(_head_size(layer), _dtype(layer)) for layer in layers}:
        probe = torch.ones(1, 128, 2, size, dtype=dtype, device=device)
        try:
            with attention_backend(backend):  # checks for its package, and fetches a hub kernel
                dispatch_attention_fn(probe, probe, probe)
        except Exception as error:
            raise ConfigError(
                f"attention.{role}: {name} does not run on {device} in {dtype} with heads of "
                f"{size}: {error}"
            ) from error
    return backend


def _head_size(layer: Any) -> int:
    heads = getattr(layer, "heads", None)
    return int(layer.inner_dim // heads) if heads and hasattr(layer, "inner_dim") else 64


def _dtype(layer: Any) -> torch.dtype:
    """That of its activations, which a quantized weight does not tell."""
    plain = (torch.float16, torch.bfloat16, torch.float32)
    found = {weight.dtype for weight in layer.parameters()}
    return next((dtype for dtype in plain if dtype in found), torch.bfloat16)


class _Layer:
    def __init__(self, layer: Any, backend: Any) -> None:
        self._backend = backend
        self._rerouted = False
        self._processor = None
        if hasattr(layer.processor, "_attention_backend"):
            self._processor = layer.processor = copy.copy(layer.processor)  # layers may share one
            return
        stock = layer.forward

        def forward(*args: Any, **kwargs: Any) -> Any:
            if not self._rerouted:
                return stock(*args, **kwargs)
            with _Rerouting(backend):
                return stock(*args, **kwargs)

        layer.forward = functools.wraps(stock)(forward)

    def use(self, on: bool) -> None:
        if self._processor is None:
            self._rerouted = on
        else:
            self._processor._attention_backend = self._backend if on else None


class _Rerouting(TorchFunctionMode):
    """For older processors, the UNets' among them, which call torch's attention themselves."""

    def __init__(self, backend: Any) -> None:
        super().__init__()
        self._backend = backend

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is not _SDPA:
            return func(*args, **kwargs or {})
        heads_last = (each.transpose(1, 2) for each in args[:3])
        output = dispatch_attention_fn(
            *heads_last, *args[3:], **kwargs or {}, backend=self._backend
        )
        return output.transpose(1, 2)
