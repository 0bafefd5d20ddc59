"""Inserts, switches and removes adapters in a model's layers.

This is the only file that knows the internals of peft's layers."""

import copy
import warnings
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

import torch
from peft.tuners import lora
from peft.tuners.tuners_utils import BaseTunerLayer
from peft.utils import ModulesToSaveWrapper
from torch import Tensor, nn
from torch.nn.functional import linear

from ....transport.errors import InvalidRequest, listed
from ..wrapping import replaced_forwards
from .parameters import ADAPTER_PREFIX, Modules, weight_refs

Scales = list[tuple[str, float]]  # Adapters' ids, each with its scale.


class ChangesTheModel(InvalidRequest):
    """An adapter would overwrite the model's own weights, so it could not be switched off."""

    def __init__(self, names: list[str]) -> None:
        problem = "it changes the model's own weights, and so every request"
        super().__init__(f"{problem}: {listed(names)}")


class AdapterLayers:
    """The peft layers of a stage's models. Adapters are known here by their `Adapter.id`."""

    def __init__(self, modules: Modules) -> None:
        self.modules = modules
        # peft's own switch walks every adapter of every layer, which can take longer than a step.
        # So all layers share this one list of the active adapters.
        self._active: list[str] = []
        # For each adapter: each of its layers, and the value that peft put in its `scaling`.
        self._scalings: dict[str, list[tuple[Any, float]]] = {}
        self._replaced_layers: list[Any] = []  # peft's `modules_to_save`
        self._built_in: list[str] = []  # Adapters that came with the model. They are always on.

    def insert(self, id: str, load: Callable[[], None], *, may_change: bool) -> None:
        """Run `load`, a stock loader, and undo whatever it had done if it raises.

        Unless `may_change` is set, a loader that replaces the model's own weights is undone too."""
        self.activate(())
        active = {name for layer in self._layers(BaseTunerLayer) for name in layer.active_adapters}
        self._built_in = [name for name in active if ADAPTER_PREFIX not in name]
        old_layers, old_weights = set(self._layers()), self._model_weights()
        configs = [getattr(module, "config", module) for module in self.modules.values()]
        snapshot = _snapshot([*old_layers, *configs])
        flags = [(x, x.requires_grad) for m in self.modules.values() for x in m.parameters()]
        try:
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", "Already found a `peft_config`")
                warnings.filterwarnings("ignore", "Adapter .* was active which is now deleted")
                load()
            changed = [n for n, w in self._model_weights().items() if w is not old_weights.get(n)]
            if changed and not may_change:
                raise ChangesTheModel(changed)
        except BaseException:
            for container, content in snapshot:
                container.clear()
                container.update(content)
            raise
        finally:
            for weight, flag in flags:  # peft changes them, which invalidates every compiled graph.
                weight.requires_grad_(flag)
        for layer in set(self._layers()) - old_layers:
            layer.training = False
            vars(layer).pop("forward", None)  # In a copied layer, it would run the original.
        layers = [x for x in self._layers(BaseTunerLayer) if id in getattr(x, "scaling", ())]
        self._scalings[id] = [(layer, layer.scaling[id]) for layer in layers]
        self._share_active_list()

    def remove(self, id: str) -> None:
        """Delete an adapter. A layer left with none is unwrapped, and is as fast as before."""
        self.activate(())
        for parent in reversed(self._layers()):
            for name, layer in list(parent.named_children()):
                if isinstance(layer, BaseTunerLayer):
                    layer.delete_adapter(id)
                    if not layer._all_available_adapter_names():
                        setattr(parent, name, layer.base_layer)
                elif isinstance(layer, ModulesToSaveWrapper):
                    layer.delete_adapter(id, None)
                    if not layer.modules_to_save:
                        setattr(parent, name, layer.original_module)
        module: Any
        for module in self.modules.values():
            if getattr(module, "peft_config", {}).pop(id, None) and not module.peft_config:
                del module.peft_config
                module._hf_peft_config_loaded = False
        del self._scalings[id]
        self._share_active_list()

    def activate(self, scales: Iterable[tuple[str, float]]) -> None:
        """Switch on exactly these adapters, each at its scale.

        The scales are written even if unchanged, as a pipeline's own `scale` multiplies them."""
        self._active[:] = self._built_in
        for id, scale in scales:
            self._active.append(id)
            for layer, stock in self._scalings[id]:
                layer.scaling[id] = stock * scale
        for layer in self._replaced_layers:
            replacing = [id for id in self._active if id in layer.modules_to_save]
            if len(replacing) > 1:
                raise InvalidRequest("lora: two of these adapters each replace the same layer")
            vars(layer)["_active_adapter"] = replacing

    def by_rows(self, groups: list[tuple[Scales, int]]) -> AbstractContextManager[None]:
        """Give each group of a batch's rows its own adapters, in the forwards within the block."""
        ids = list(dict.fromkeys(id for scales, _ in groups for id, _ in scales))
        self.activate((id, 1.0) for id in ids)
        layers = {layer for id in ids for layer, _ in self._scalings[id]}
        return replaced_forwards(
            layers, lambda layer: partial(self._forward_by_rows, layer, layer.forward, groups)
        )

    def _forward_by_rows(
        self,
        layer: Any,
        forward: Callable[..., Tensor],
        groups: list[tuple[Scales, int]],
        x: Tensor,
    ) -> Tensor:
        """Run peft's own forward for each group, so that every kind of adapter works.

        Plain LoRA takes a shorter way, on which all rows share the base layer's product."""
        entries, odd = divmod(len(x), sum(rows for _, rows in groups))
        if odd or (entries > 1 and x.ndim < 3):  # Several are a video's frames, or else tokens.
            raise RuntimeError("the input of a layer with an adapter is not a batch of rows")
        if not self._built_in and _is_plain_lora(layer, self._active, x.dtype):
            return _plain_lora_by_rows(layer, groups, x)
        active, scaling, outputs = self._active.copy(), layer.scaling, []
        parts = x.split([entries * rows for _, rows in groups])
        try:
            for (scales, _), part in zip(groups, parts, strict=True):
                self._active[:] = [*self._built_in, *(id for id, _ in scales)]
                layer.scaling = scaling | {id: scaling[id] * s for id, s in scales if id in scaling}
                outputs.append(forward(part))
        finally:
            self._active[:], layer.scaling = active, scaling
        return torch.cat(outputs)

    def adapts(self, module: Any) -> bool:
        """Whether an active or built-in adapter acts on this model."""
        names = getattr(module, "peft_config", ())
        return any(name in self._active or name not in self._scalings for name in names)

    def tensors(self, id: str) -> dict[str, Tensor]:
        """Return an adapter's weights by name."""
        named = (x for name, m in self.modules.items() for x in m.named_parameters(prefix=name))
        return {name: weight for name, weight in named if id in name}

    def _share_active_list(self) -> None:
        for layer in self._layers(BaseTunerLayer):
            layer._active_adapter = self._active
        self._replaced_layers = self._layers(ModulesToSaveWrapper)
        self.activate(())

    def _model_weights(self) -> dict[str, Tensor]:
        refs = weight_refs(self.modules).items()
        return {name: ref.tensor for name, ref in refs if isinstance(ref.tensor, nn.Parameter)}

    def _layers(self, kind: type = nn.Module) -> list[Any]:
        return [x for m in self.modules.values() for x in m.modules() if isinstance(x, kind)]


def _is_plain_lora(layer: Any, ids: list[str], dtype: torch.dtype) -> bool:
    if type(layer) is not lora.Linear or layer.lora_variant or any(layer.lora_bias.values()):
        return False
    return all(layer.lora_A[id].weight.dtype == dtype for id in ids if id in layer.scaling)


def _plain_lora_by_rows(layer: Any, groups: list[tuple[Scales, int]], x: Tensor) -> Tensor:
    output: Tensor = layer.base_layer(x).contiguous()
    tokens, results = x.flatten(0, -2), output.flatten(0, -2)
    per_row = len(tokens) // sum(rows for _, rows in groups)
    sizes = [per_row * rows for _, rows in groups]
    downs, ups, scaling = layer.lora_A, layer.lora_B, layer.scaling
    for (scales, _), own, result in zip(
        groups, tokens.split(sizes), results.split(sizes), strict=True
    ):
        for id, scale in scales:
            if id in scaling:
                low_rank = linear(own, downs[id].weight)
                result.addmm_(low_rank, ups[id].weight.T, alpha=scaling[id] * scale)
    return output


def _snapshot(objects: list[Any]) -> list[tuple[Any, Any]]:
    """Pair each object's `__dict__`, and each dict or set in that, with a shallow copy."""
    attributes = [vars(each) for each in objects]
    inner = [v for each in attributes for v in each.values() if type(v) in (dict, set)]
    return [(container, copy.copy(container)) for container in (*attributes, *inner)]
