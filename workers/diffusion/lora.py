"""Reads an adapter through the pipeline's own loader, which knows its family's file formats."""

import os
from collections.abc import Callable, Hashable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ...stages.lora import adapter_file
from ...transport.errors import InvalidRequest
from ..adapters import AdapterLayers, ChangesTheModel
from ..lora import Adapter, refuse_unmatched
from ..weights import places


class DiffusionLoader:
    def __init__(self, pipe: Any) -> None:
        self._pipe = pipe

    def load(self, adapter: Adapter, layers: AdapterLayers) -> list[str]:
        pipe = self._pipe
        if not hasattr(pipe, "load_lora_weights"):
            raise InvalidRequest(f"diffusers has no LoRA loader for {type(pipe).__name__}")
        modules = {n: c for n, c in pipe.components.items() if isinstance(c, torch.nn.Module)}
        before = {name: place.tensor for name, place in places(modules).items()}
        stored: dict[str, Tensor] = {}
        unmatched: list[str] = []

        def on_read(converted: dict[str, Any]) -> None:
            stored.update({k: v for k, v in converted.items() if isinstance(v, Tensor) and v.ndim})
            if overwritten := [key for key in stored if key in before]:  # as Flux Control's norms
                adapter.changes_model = adapter.at_start
                if not adapter.at_start:
                    raise ChangesTheModel(overwritten)

        def load() -> None:
            try:
                read(pipe, adapter, on_read)
            except ValueError as error:
                if "not found in the base model" in str(error) or "No modules" in str(error):
                    raise refuse_unmatched(list(stored)) from error
                raise
            own = layers.tensors(adapter.id)
            if not own:
                raise refuse_unmatched(list(stored))
            if any(tensor.is_meta for tensor in own):
                raise InvalidRequest("it has only half of some layer's pair of weights")
            # The loader renames keys by rules of its own, and reports none of that. Values tell.
            dtypes, taken = {tensor.dtype for tensor in own}, set(map(_start, own))
            unmatched.extend(
                key
                for key, tensor in stored.items()
                if key not in before and taken.isdisjoint(_start(tensor, each) for each in dtypes)
            )

        layers.insert(adapter.id, load, may_change=adapter.at_start)
        now = places(modules).items()
        adapter.changes_model |= any(
            name not in before or place.tensor.shape != before[name].shape for name, place in now
        )
        return unmatched


def read(pipe: Any, adapter: Adapter, on_read: Callable[[dict[str, Any]], None]) -> None:
    """`on_read` sees the file's tensors under diffusers' names, before the model changes."""
    source, kwargs = adapter.source, dict(adapter.load_kwargs)
    if os.path.isabs(source):
        file = adapter_file(Path(source))
        source, kwargs["weight_name"] = str(file.parent), file.name
    stock = pipe.lora_state_dict

    def watched(*args: Any, **kwargs: Any) -> Any:
        answer = stock(*args, **kwargs)
        on_read(answer[0] if isinstance(answer, tuple) else answer)
        return answer

    vars(pipe)["lora_state_dict"] = watched
    try:
        pipe.load_lora_weights(source, adapter_name=adapter.id, **kwargs)
    finally:
        del vars(pipe)["lora_state_dict"]


def _start(tensor: Tensor, dtype: torch.dtype | None = None) -> Hashable:
    return tuple(tensor.flatten()[:8].to(dtype or tensor.dtype).tolist())
