"""Loads an adapter through the pipeline's own loader, which knows its family's file formats.

The stock loaders skip keys silently, and fail with errors that name none. So this file looks at the
tensors on their way in, to report the keys that were not used and to explain a failure."""

import os
import re
import textwrap
from collections import Counter
from collections.abc import Callable, Hashable
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
from huggingface_hub import is_offline_mode, snapshot_download
from torch import Tensor

from ....stages.options.lora import adapter_file
from ....transport.errors import InvalidRequest, listed
from ...model.control.adapters import AdapterLayers, ChangesTheModel
from ...model.control.lora import Adapter, refuse_unmatched
from ...model.control.parameters import weight_refs
from ...runtime.device.memory import is_out_of_memory

Tensors = dict[str, Tensor]
Shapes = dict[str, torch.Size]
_MATRIX = re.compile(r"lora.*?(?<=[._])(A|B|down|up)\.weight$")
_FLUX_INPUT = "transformer.x_embedder.lora_A.weight"


def load_adapter(pipe: Any, adapter: Adapter, layers: AdapterLayers) -> list[str]:
    """Insert an adapter into `pipe`'s models, and return its keys that match no layer."""
    if not hasattr(pipe, "load_lora_weights"):
        raise InvalidRequest(f"diffusers has no LoRA loader for {type(pipe).__name__}")
    shapes = _model_shapes(layers)
    # Flux's loader writes these norms over the model's own, and widens layers to fit an adapter.
    norm_names = getattr(pipe, "_control_lora_supported_norm_keys", [])
    stored: Tensors | None = None  # The file's tensors, once the loader has read and renamed them.

    def on_read(converted: dict[str, Any]) -> None:
        nonlocal stored
        stored = {k: v for k, v in converted.items() if isinstance(v, Tensor) and v.ndim}
        _check_pairs(stored)
        norms = [key for key in stored if key in shapes and any(n in key for n in norm_names)]
        if norms and not adapter.at_start:  # They are written in place, which nothing can undo.
            raise ChangesTheModel(norms)
        adapter.changes_model = bool(norms)
        stored = {key: tensor for key, tensor in stored.items() if key not in norms}

    def load() -> None:
        load_with_stock_loader(pipe, adapter, on_read)
        inserted = layers.tensors(adapter.id)
        if not inserted and not adapter.changes_model:
            raise refuse_unmatched(list(stored or ()))
        if any(tensor.is_meta for tensor in inserted.values()):
            raise InvalidRequest("it lacks some of the weights that its layers need")

    try:
        layers.insert(adapter.id, load, may_change=adapter.at_start)
    except Exception as error:
        if is_out_of_memory(error) or type(error) is InvalidRequest:
            raise
        text = f"{type(error).__name__}: {error}".replace(f".{adapter.id}", "")
        text = textwrap.shorten(text, 600)
        if stored is None and isinstance(error, OSError):
            damaged = "Unable to load weights" in text
            reason = InvalidRequest("it is damaged, or not a file of weights" if damaged else text)
        elif stored is None:
            reason = InvalidRequest(f"it is in no format that {type(pipe).__name__} reads: {text}")
        else:
            found = _explain(error, adapter, stored, shapes, widens=bool(norm_names))
            reason = found or InvalidRequest(text)
        if isinstance(reason, ChangesTheModel):
            reason = InvalidRequest(f"{reason}. Give it as the stage's `lora_path` instead")
        raise reason from error
    adapter.changes_model |= not _model_shapes(layers).items() <= shapes.items()
    return _unmatched(stored or {}, layers.tensors(adapter.id))


def load_with_stock_loader(
    pipe: Any, adapter: Adapter, on_read: Callable[[dict[str, Any]], None] = lambda _: None
) -> None:
    """Call `load_lora_weights`. `on_read` gets the renamed tensors before the model changes."""
    source, kwargs = adapter.source, dict(adapter.load_kwargs)
    if os.path.isabs(source):
        file = adapter_file(Path(source))
        source, kwargs["weight_name"] = str(file.parent), file.name
    elif "weight_name" not in kwargs and (is_offline_mode() or kwargs.get("local_files_only")):
        # diffusers would ask the hub for the file's name. The cache has the file that it chose.
        where = {key: kwargs[key] for key in ("revision", "cache_dir") if key in kwargs}
        source = snapshot_download(str(source), allow_patterns=[], local_files_only=True, **where)
    stock = pipe.lora_state_dict

    def lora_state_dict(*args: Any, **kwargs: Any) -> Any:
        result = stock(*args, **kwargs)
        tensors, *others = result if isinstance(result, tuple) else [result]
        if others and isinstance(others[0], dict):
            _equalize_alphas(tensors, others[0])
        on_read(tensors)
        return result

    with patch.object(pipe, "lora_state_dict", lora_state_dict):
        pipe.load_lora_weights(source, adapter_name=adapter.id, **kwargs)


def _model_shapes(layers: AdapterLayers) -> Shapes:
    return {name: ref.tensor.shape for name, ref in weight_refs(layers.modules).items()}


def _explain(
    error: Exception, adapter: Adapter, stored: Tensors, shapes: Shapes, *, widens: bool
) -> InvalidRequest | None:
    """Name the keys that made the loader fail on a file that it had read, if any can be found.

    `widens` says that the loader fits the input layer to the adapter, as Flux's does."""
    layers = {_layer(name): shape for name, shape in shapes.items() if name.endswith(".weight")}
    misfits = {
        key: f"{key} is {list(tensor.shape)}, and its layer {list(shape)}"
        for key, tensor in stored.items()
        if (shape := layers.get(_layer(key))) and not _fits(key, tensor, shape)
    }
    if widens and misfits.pop(_FLUX_INPUT, ""):
        wider = stored[_FLUX_INPUT].shape[-1] > layers[_layer(_FLUX_INPUT)][-1]
        if wider and not misfits and not adapter.at_start:
            return ChangesTheModel(["transformer.x_embedder.weight"])
    if misfits:
        return InvalidRequest(f"its shapes do not fit: {listed([*misfits.values()], '; ')}")
    if isinstance(error, ChangesTheModel):
        return error
    # The loader also stops if none of the keys for one component matches a layer.
    matching = (key for key in stored if _layer(key) in layers and re.search("lora|lokr", key))
    components = {key.partition(".")[0] for key in matching}
    unmatched = [key for key in stored if key.partition(".")[0] not in components]
    return refuse_unmatched(unmatched) if unmatched or not stored else None


def _equalize_alphas(tensors: Tensors, alphas: dict[str, Any]) -> None:
    """Give all layers the same alpha, and scale their weights to make up for it.

    The stock loader fails to match most alphas to their layers, and uses the commonest instead."""
    given = {_layer(k.removesuffix(".alpha")): float(v) for k, v in alphas.items() if ".alpha" in k}
    ups = {key: _layer(key) for key in tensors if _is_down(key) is False}
    if not given or not given.keys() <= {*ups.values()}:
        return
    common = Counter(given.values()).most_common(1)[0][0] or 1
    for key, layer in ups.items():
        alpha = given.get(layer, tensors[key].shape[1])  # The default is the layer's rank.
        if alpha != common:
            tensors[key] = tensors[key].float() * (alpha / common)
        alphas[f"{layer}.alpha"] = common
    alphas.update(dict.fromkeys(alphas, common))


def _layer(key: str) -> str:
    """Return a name shared by a layer's weight and its adapters', in old and new spellings."""
    path = re.split(r"[._]lora|\.lokr_|\.weight$", key)[0]
    return re.sub(r"\b(processor\.|text_model\.|to_)|_proj$|(?<=to_out)\.0$", "", path)


def _is_down(key: str) -> bool | None:
    """Whether a key is LoRA's down matrix (A) and not its up matrix (B). None if it is neither."""
    matrix = _MATRIX.search(key)
    return matrix[1] in ("A", "down") if matrix else None


def _fits(key: str, tensor: Tensor, layer: torch.Size) -> bool:
    if (down := _is_down(key)) is None:
        return True
    return tensor.shape[1:] == layer[1:] if down else tensor.shape[0] == layer[0]


def _check_pairs(stored: Tensors) -> None:
    """Refuse a matrix without its partner, which the loader would make up in a text encoder."""
    halves = {(_layer(key), down): key for key in stored if (down := _is_down(key)) is not None}
    if alone := [key for (layer, down), key in halves.items() if (layer, not down) not in halves]:
        raise InvalidRequest(f"it has only half of a layer's pair of weights: {listed(alone)}")


def _unmatched(stored: Tensors, inserted: Tensors) -> list[str]:
    """Return the keys of the file's tensors that did not reach the model.

    Loaders rename and route keys by rules of their own, and report none of that. So tensors are
    matched by value. Names decide only among equal values, such as untrained zeros."""
    dtypes = {tensor.dtype for tensor in inserted.values()}
    left = Counter(_first_values(tensor, tensor.dtype) for tensor in inserted.values())
    adapted, matched = set(map(_layer, inserted)), set()
    for key in sorted(stored, key=lambda key: _layer(key) not in adapted):
        candidates = (_first_values(stored[key], dtype) for dtype in dtypes)
        if values := next((each for each in candidates if left[each]), None):
            left[values] -= 1
            matched.add(key)
    return [key for key in stored if key not in matched]


def _first_values(tensor: Tensor, dtype: torch.dtype) -> Hashable:
    return tuple(tensor.flatten()[:8].to(dtype).float().nan_to_num().tolist())
