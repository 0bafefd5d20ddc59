"""Applies the `attention` option: a diffusers backend each for self- and cross-attention."""

import copy
import inspect
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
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
from ...model.wrapping import Function, wrap_method
from ..merge import Call
from ..pipeline import Pipeline

_SDPA = torch.nn.functional.scaled_dot_product_attention
_ACTIVATION_DTYPES = (torch.float16, torch.bfloat16, torch.float32)


class Attention:
    """Puts the chosen backends on the denoisers' layers, and switches them off at exempt steps."""

    def __init__(self, options: AttentionOptions, pipeline: Pipeline) -> None:
        self._skip_steps = selection("attention.skip_steps", options.skip_steps)
        self._processors: list[tuple[Any, AttentionBackendName]] = []
        skip_layers, count = selection("attention.skip_layers", options.skip_layers), 0
        for role, name in (("self", options.self_backend), ("cross", options.cross_backend)):
            if name is None:
                continue
            models = [list(_layers(model, role)) for model in pipeline.denoisers.values()]
            count = max([count, *map(len, models)])
            chosen = [x for layers in models for i, x in enumerate(layers) if i not in skip_layers]
            if not chosen:
                why = "skip_layers exempts all" if any(models) else "this model has none"
                raise ConfigError(
                    f"attention.{role}: no softmax {role}-attention layer would use it: {why}"
                )
            backend = _working_backend(role, name, chosen, pipeline.device)
            for layer in chosen:
                self._attach(layer, backend)
        if beyond := [each.start for each in skip_layers.ranges if each.start >= count]:
            raise ConfigError(f"attention.skip_layers: {beyond[0]} is beyond the last, {count - 1}")
        self._switch(True)

    def is_exempt(self, step: int) -> bool:
        return step in self._skip_steps

    @contextmanager
    def scope(self, calls: list[Call]) -> Iterator[None]:
        """Wrap one forward. Its runs are all exempt or none is, as that is in the batch key."""
        if exempt := self.is_exempt(calls[0].run.step):
            self._switch(False)
        try:
            yield
        finally:
            if exempt:
                self._switch(True)

    def _switch(self, enabled: bool) -> None:
        self._enabled = enabled
        for processor, backend in self._processors:
            processor._attention_backend = backend if enabled else None

    def _attach(self, layer: Any, backend: AttentionBackendName) -> None:
        """Give a layer the backend: through its processor, or by redirecting torch's attention."""

        def redirected(stock: Function, /, *args: Any, **kwargs: Any) -> Any:
            with _RedirectSdpa(backend) if self._enabled else nullcontext():
                return stock(*args, **kwargs)

        if hasattr(layer.processor, "_attention_backend"):
            layer.processor = copy.copy(layer.processor)  # Layers may share one processor.
            self._processors.append((layer.processor, backend))
        else:
            wrap_method(layer, "forward", redirected)


class _RedirectSdpa(TorchFunctionMode):
    """Sends torch's attention to a backend, for older processors (as in UNets) that call it."""

    def __init__(self, backend: AttentionBackendName) -> None:
        self._backend = backend

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is not _SDPA:
            return func(*args, **kwargs)
        heads_last = (each.transpose(1, 2) for each in args[:3])
        output = dispatch_attention_fn(*heads_last, *args[3:], **kwargs, backend=self._backend)
        return output.transpose(1, 2)


def _layers(model: Any, role: str) -> Iterator[Any]:
    """Yield a role's softmax attention layers. Joint text and image attention counts as `self`."""
    for name, layer in model.named_modules():
        if (processor := getattr(layer, "processor", None)) is None:
            continue
        named_cross = name.endswith("attn2") or "cross" in name.rpartition(".")[2]
        cross = getattr(layer, "is_cross_attention", named_cross)
        calls_sdpa = _SDPA.__name__ in inspect.unwrap(type(processor).__call__).__code__.co_names
        if cross == (role == "cross") and (calls_sdpa or hasattr(processor, "_attention_backend")):
            yield layer


def _working_backend(role: str, name: str, layers: list[Any], device: torch.device) -> Any:
    """Look a backend up, and try it on this device with these layers' head sizes and dtypes."""
    names = {each.value.lstrip("_"): each for each in AttentionBackendName}
    if (backend := names.get(name.lower().lstrip("_"))) is None:
        raise ConfigError(f"attention.{role}: {unknown('backend', name, names)}")
    for size, dtype in set(map(_head_size_and_dtype, layers)):
        probe = torch.ones(1, 128, 2, size, dtype=dtype, device=device)
        try:
            with attention_backend(backend):  # This checks for its package, or fetches its kernel.
                dispatch_attention_fn(probe, probe, probe)
        except Exception as error:
            problem = f"{name} does not run on {device} in {dtype} with heads of {size}"
            raise ConfigError(f"attention.{role}: {problem}: {error}") from error
    return backend


def _head_size_and_dtype(layer: Any) -> tuple[int, torch.dtype]:
    """Describe a layer's activations. A quantized weight's dtype says nothing about them."""
    heads = getattr(layer, "heads", None)
    size = layer.inner_dim // heads if heads and hasattr(layer, "inner_dim") else 64
    dtypes = {weight.dtype for weight in layer.parameters()}
    return size, next((dtype for dtype in _ACTIVATION_DTYPES if dtype in dtypes), torch.bfloat16)
