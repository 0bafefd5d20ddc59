"""Reads an adapter through the pipeline's own loader, which knows its family's file formats."""

import os
import re
import textwrap
from collections import Counter
from collections.abc import Callable, Hashable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ....stages.options.lora import adapter_file
from ....transport.errors import InvalidRequest, listed
from ...model.control.adapters import AdapterLayers, ChangesTheModel
from ...model.control.lora import Adapter, refuse_unmatched
from ...model.control.parameters import places
from ...runtime.device.memory import is_out_of_memory

Tensors = dict[str, Tensor]
_HALF = re.compile(r"lora.*?(?<=[._])(A|B|down|up)\.weight$")
_FLUX_INPUT = "transformer.x_embedder.lora_A.weight"


class DiffusionLoader:
    def __init__(self, pipe: Any) -> None:
        self._pipe = pipe
        # Flux's loader writes these over the model's own, and widens layers to fit an adapter.
        self._norms: list[str] = getattr(pipe, "_control_lora_supported_norm_keys", [])

    def load(self, adapter: Adapter, layers: AdapterLayers) -> list[str]:
        pipe = self._pipe
        if not hasattr(pipe, "load_lora_weights"):
            raise InvalidRequest(f"diffusers has no LoRA loader for {type(pipe).__name__}")
        modules = {n: c for n, c in pipe.components.items() if isinstance(c, torch.nn.Module)}
        before = {name: place.tensor for name, place in places(modules).items()}
        stored: Tensors | None = None
        own: Tensors = {}

        def on_read(converted: dict[str, Any]) -> None:
            nonlocal stored
            stored = {k: v for k, v in converted.items() if isinstance(v, Tensor) and v.ndim}
            _check_pairs(stored)
            norms = [key for key in stored if key in before and any(n in key for n in self._norms)]
            if norms and not adapter.at_start:  # they are written in place, which nothing undoes
                raise ChangesTheModel(norms)
            adapter.changes_model = bool(norms)
            stored = {key: tensor for key, tensor in stored.items() if key not in norms}

        def load() -> None:
            read(pipe, adapter, on_read)
            own.update(layers.tensors(adapter.id))
            if not own and not adapter.changes_model:
                raise refuse_unmatched(list(stored or ()))
            if any(tensor.is_meta for tensor in own.values()):
                raise InvalidRequest("it lacks some of the weights that its layers need")

        try:
            layers.insert(adapter.id, load, may_change=adapter.at_start)
        except Exception as error:
            if is_out_of_memory(error) or type(error) is InvalidRequest:
                raise
            reason = self._explain(error, adapter, stored, before)
            if isinstance(reason, ChangesTheModel):
                reason = InvalidRequest(f"{reason}. Give it as the stage's `lora_path` instead")
            raise reason from error
        now = places(modules).items()
        adapter.changes_model |= any(
            name not in before or place.tensor.shape != before[name].shape for name, place in now
        )
        return _unmatched(stored or {}, own)

    def _explain(
        self, error: Exception, adapter: Adapter, stored: Tensors | None, weights: Tensors
    ) -> InvalidRequest:
        """The stock errors often name no key, or come from deep inside a converter."""
        told = f"{type(error).__name__}: {error}".replace(f".{adapter.id}", "")
        told = textwrap.shorten(told, 600)
        if stored is None:
            if not isinstance(error, OSError):
                kind = type(self._pipe).__name__
                return InvalidRequest(f"it is in no format that {kind} reads: {told}")
            damaged = "Unable to load weights" in told
            return InvalidRequest("it is damaged, or not a file of weights" if damaged else told)
        shapes = {_layer(n): w.shape for n, w in weights.items() if n.endswith(".weight")}
        misfits = {
            key: f"{key} is {list(tensor.shape)}, and its layer {list(shape)}"
            for key, tensor in stored.items()
            if (shape := shapes.get(_layer(key))) and not _fits(key, tensor, shape)
        }
        if self._norms and _FLUX_INPUT in misfits:
            del misfits[_FLUX_INPUT]
            wider = stored[_FLUX_INPUT].shape[-1] > shapes[_layer(_FLUX_INPUT)][-1]
            if wider and not misfits and not adapter.at_start:
                return ChangesTheModel(["transformer.x_embedder.weight"])
        if misfits:
            return InvalidRequest(f"its shapes do not fit: {listed([*misfits.values()], '; ')}")
        if isinstance(error, ChangesTheModel):
            return error
        # One component's keys that all miss are enough to stop the loader.
        adapting = (key for key in stored if _layer(key) in shapes and re.search("lora|lokr", key))
        hit = {key.partition(".")[0] for key in adapting}
        strays = [key for key in stored if key.partition(".")[0] not in hit]
        return refuse_unmatched(strays) if strays or not stored else InvalidRequest(told)


def read(pipe: Any, adapter: Adapter, on_read: Callable[[dict[str, Any]], None]) -> None:
    """`on_read` sees the file's tensors under diffusers' names, before the model changes."""
    source, kwargs = adapter.source, dict(adapter.load_kwargs)
    if os.path.isabs(source):
        file = adapter_file(Path(source))
        source, kwargs["weight_name"] = str(file.parent), file.name
    stock = pipe.lora_state_dict

    def watched(*args: Any, **kwargs: Any) -> Any:
        answer = stock(*args, **kwargs)
        if isinstance(answer, tuple) and len(answer) > 1 and isinstance(answer[1], dict):
            _equalize_alphas(answer[0], answer[1])
        on_read(answer[0] if isinstance(answer, tuple) else answer)
        return answer

    vars(pipe)["lora_state_dict"] = watched
    try:
        pipe.load_lora_weights(source, adapter_name=adapter.id, **kwargs)
    finally:
        del vars(pipe)["lora_state_dict"]


def _equalize_alphas(tensors: Tensors, alphas: dict[str, Any]) -> None:
    """Gives all layers one alpha, and scales their weights to make up for it.

    The stock loader fails to match most alphas to their layers, and uses the commonest instead."""
    own = {_layer(k.removesuffix(".alpha")): float(v) for k, v in alphas.items() if ".alpha" in k}
    ups = {key: _layer(key) for key in tensors if _is_first(key) is False}
    if not own or not own.keys() <= {*ups.values()}:
        return
    common = Counter(own.values()).most_common(1)[0][0] or 1
    for key, layer in ups.items():
        alpha = own.get(layer, tensors[key].shape[1])  # the default is the layer's rank
        if alpha != common:
            tensors[key] = tensors[key].float() * (alpha / common)
        alphas[f"{layer}.alpha"] = common
    alphas.update(dict.fromkeys(alphas, common))


def _layer(key: str) -> str:
    """The same for a layer's own weight and for its adapters', in old and new spellings."""
    path = re.split(r"[._]lora|\.lokr_|\.weight$", key)[0]
    return re.sub(r"\b(processor\.|text_model\.|to_)|_proj$|(?<=to_out)\.0$", "", path)


def _is_first(key: str) -> bool | None:
    """Whether it is the half of a pair that takes the layer's input. None if it is no half."""
    half = _HALF.search(key)
    return half[1] in ("A", "down") if half else None


def _fits(key: str, tensor: Tensor, layer: torch.Size) -> bool:
    if (first := _is_first(key)) is None:
        return True
    return tensor.shape[1:] == layer[1:] if first else tensor.shape[0] == layer[0]


def _check_pairs(stored: Tensors) -> None:
    """In a text encoder, the stock loader would make up the other half."""
    halves = {(_layer(key), first): key for key in stored if (first := _is_first(key)) is not None}
    if alone := [key for (layer, first), key in halves.items() if (layer, not first) not in halves]:
        raise InvalidRequest(f"it has only half of a layer's pair of weights: {listed(alone)}")


def _unmatched(stored: Tensors, own: Tensors) -> list[str]:
    """Loaders rename and route keys by rules of their own, and report none of that. So values tell
    which tensors were taken, and names decide only among equal ones, such as untrained zeros."""
    dtypes, left = {tensor.dtype for tensor in own.values()}, Counter(map(_start, own.values()))
    adapted, taken = set(map(_layer, own)), set()
    for key in sorted(stored, key=lambda key: _layer(key) not in adapted):
        starts = (_start(stored[key], dtype) for dtype in dtypes)
        if start := next((each for each in starts if left[each]), None):
            left[start] -= 1
            taken.add(key)
    return [key for key in stored if key not in taken]


def _start(tensor: Tensor, dtype: torch.dtype | None = None) -> Hashable:
    return tuple(tensor.flatten()[:8].to(dtype or tensor.dtype).float().nan_to_num().tolist())
