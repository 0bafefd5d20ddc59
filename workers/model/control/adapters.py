"""Adapters in a model's layers: putting one in or leaving no trace, switching, and taking one out.

This is the only file that knows the insides of peft's layers."""

import copy
import warnings
from collections.abc import Callable, Iterable
from typing import Any

from peft.tuners.tuners_utils import BaseTunerLayer
from peft.utils import ModulesToSaveWrapper
from torch import Tensor, nn

from ....transport.errors import InvalidRequest, listed
from .parameters import ADAPTER_PREFIX, Modules, places


class ChangesTheModel(InvalidRequest):
    def __init__(self, names: list[str]) -> None:
        super().__init__(
            f"it changes the model's own weights, and so every request: {listed(names)}"
        )


class AdapterLayers:
    def __init__(self, modules: Modules) -> None:
        self._modules = modules
        # peft's own switch visits every adapter of every layer, which can take longer than a step.
        # So all layers share this list of the active ones.
        self._active: list[str] = []
        self._scalings: dict[str, list[tuple[dict[str, float], float]]] = {}
        self._replacers: list[Any] = []  # layers that adapters replace whole
        self._foreign: list[str] = []  # adapters that came with the model

    def insert(self, id: str, load: Callable[[], None], *, may_change: bool) -> None:
        """`load` is a stock loader, which may have got half-way when it raises."""
        self.activate(())
        self._foreign = [name for name in self._active_anywhere() if ADAPTER_PREFIX not in name]
        known, own = set(self._layers()), self._own_weights()
        undo = _undo_for([*known, *(getattr(m, "config", m) for m in self._modules.values())])
        flags = [(x, x.requires_grad) for m in self._modules.values() for x in m.parameters()]
        try:
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", "Already found a `peft_config`")
                warnings.filterwarnings("ignore", "Adapter .* was active which is now deleted")
                load()
            now = self._own_weights()
            if not may_change and (new := [n for n in now if now[n] is not own.get(n)]):
                raise ChangesTheModel(new)
        except BaseException:
            undo()
            raise
        finally:
            for weight, flag in flags:  # peft changes them, which outdates every compiled graph
                weight.requires_grad_(flag)
        for layer in self._layers():
            if layer not in known:
                layer.training = False
                vars(layer).pop("forward", None)  # in a copy of a layer, it runs the original
        scalings = (getattr(layer, "scaling", {}) for layer in self._layers(BaseTunerLayer))
        self._scalings[id] = [(each, each[id]) for each in scalings if id in each]
        self._link()

    def remove(self, id: str) -> None:
        """A layer that is left with no adapter is unwrapped, and as fast as it was."""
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
        for module in self._modules.values():
            if getattr(module, "peft_config", {}).pop(id, None) and not module.peft_config:
                del module.peft_config
                module._hf_peft_config_loaded = False
        del self._scalings[id]
        self._link()

    def activate(self, scales: Iterable[tuple[str, float]]) -> None:
        """Every time, and not only on a change: a pipeline's own `scale` multiplies these."""
        self._active[:] = self._foreign
        for id, scale in scales:
            self._active.append(id)
            for scaling, stock in self._scalings[id]:
                scaling[id] = stock * scale
        for layer in self._replacers:
            own = [id for id in self._active if id in layer.modules_to_save]
            if len(own) > 1:
                raise InvalidRequest("lora: two of these adapters each replace the same layer")
            vars(layer)["_active_adapter"] = own

    def adapts(self, module: Any) -> bool:
        """Whether an adapter acts on this model just now."""
        names = getattr(module, "peft_config", ())
        return any(name in self._active or name not in self._scalings for name in names)

    def tensors(self, id: str) -> dict[str, Tensor]:
        named = (x for name, m in self._modules.items() for x in m.named_parameters(prefix=name))
        return {name: weight for name, weight in named if id in name}

    def _link(self) -> None:
        for layer in self._layers(BaseTunerLayer):
            layer._active_adapter = self._active
        self._replacers = self._layers(ModulesToSaveWrapper)
        self.activate(())

    def _active_anywhere(self) -> set[str]:
        return {name for layer in self._layers(BaseTunerLayer) for name in layer.active_adapters}

    def _own_weights(self) -> dict[str, Tensor]:
        found = places(self._modules).items()
        return {name: own for name, place in found if isinstance(own := place.tensor, nn.Parameter)}

    def _layers(self, kind: type = nn.Module) -> list[Any]:
        return [x for m in self._modules.values() for x in m.modules() if isinstance(x, kind)]


def _undo_for(objects: list[Any]) -> Callable[[], None]:
    """Puts their attributes back as they are now, and the dicts and sets among those."""
    attributes = [vars(each) for each in objects]
    inner = [v for each in attributes for v in each.values() if type(v) in (dict, set)]
    saved: list[tuple[Any, Any]] = [(each, copy.copy(each)) for each in (*attributes, *inner)]

    def undo() -> None:
        for container, content in saved:
            container.clear()
            container.update(content)

    return undo
