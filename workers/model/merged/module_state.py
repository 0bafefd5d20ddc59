"""Finds the attributes in which a model keeps a request's state, so that requests can swap them.

RecurrentGemma keeps its recurrent state on its layers, Qwen2-VL an image's position offset, and CSM
a request's sampling settings in a generation config. An assignment is noted as it is made, because
no trial takes every path that a request can."""

from collections.abc import Callable
from functools import wraps
from typing import Any
from weakref import WeakValueDictionary

from torch import Tensor
from torch.nn import Module
from transformers import GenerationConfig, PreTrainedConfig

from ..parking import ParkedCall
from .stack import Unstackable

_ABSENT = object()
_CONFIGS = (PreTrainedConfig, GenerationConfig)
_WATCHERS: WeakValueDictionary[int, "ModuleState"] = WeakValueDictionary()  # By an owner's id.


class ModuleState:
    """The attributes and buffers of a model's modules and configs that parked calls assign to.

    A call that has not assigned to one sees the value that the model was loaded with. The exception
    is a flag on a module that keeps no tensor, such as "the hooks are installed", which stays.
    Without a `model`, nothing is swapped."""

    def __init__(self, model: Module | None = None) -> None:
        self.owners: set[Module] = set()  # The modules that keep a tensor.
        self.places: dict[tuple[int, str], tuple[dict[str, Any], str]] = {}
        self._loaded: list[tuple[Any, Any]] = []  # Each place's owner, and its value at load.
        self._initial: list[Any] = []
        self._configs: list[int] = []  # The places that a model's own config has.
        modules = list(model.modules()) if model else []
        held = (value for module in modules for value in vars(module).values())
        self._watched = [*modules, *(each for each in held if isinstance(each, _CONFIGS))]
        # A config's class has copied its parent's `__setattr__`, so each is wrapped by itself.
        for kind in {type(owner) for owner in self._watched if isinstance(owner, _CONFIGS)}:
            if not hasattr(kind.__setattr__, "is_noting"):
                kind.__setattr__ = _noting(kind.__setattr__)
        _WATCHERS.update({id(owner): self for owner in self._watched})

    def save(self) -> list[Any]:
        return [table.get(name, _ABSENT) for table, name in self.places.values()]

    def restore(self, values: list[Any]) -> None:
        """Put back what `save` returned, or with an empty list, the state of a new model."""
        values = values + self._initial[len(values) :]
        for (table, name), value in zip(self.places.values(), values, strict=True):
            if value is _ABSENT:
                table.pop(name, None)
            else:
                table[name] = value

    def has_own_config(self, values: list[Any]) -> bool:
        """Return whether a call has changed a config, as when Whisper picks another attention."""
        return any(values[at] != self._initial[at] for at in self._configs if at < len(values))

    def note(self, owner: Any, name: str, value: Any) -> None:
        """Note an assignment that is about to be made."""
        is_module = isinstance(owner, Module)
        table = owner._buffers if is_module and name in owner._buffers else vars(owner)
        old = table.get(name, _ABSENT)
        if value is old or isinstance(value, Module):
            return
        if getattr(ParkedCall.current(), "members", ()):
            raise Unstackable("it keeps a request's state on a module")
        if (id(owner), name) not in self.places:
            self._configs += [len(self.places)] * isinstance(owner, PreTrainedConfig)
            self.places[id(owner), name] = table, name
            self._loaded.append((owner, old))
            self._initial.append(value if is_module and owner not in self.owners else old)
        if is_module and isinstance(value, Tensor) and owner not in self.owners:
            self.owners.add(owner)
            for at, (each, loaded) in enumerate(self._loaded):
                self._initial[at] = loaded if each is owner else self._initial[at]


def _noting(assign: Callable[..., None]) -> Callable[..., None]:
    @wraps(assign)
    def noted(owner: Any, name: str, *args: Any, **kwargs: Any) -> None:
        if ParkedCall.current() is not None and args and (state := _WATCHERS.get(id(owner))):
            state.note(owner, name, args[0])
        assign(owner, name, *args, **kwargs)

    noted.is_noting = True  # type: ignore[attr-defined]
    return noted


Module.__setattr__ = _noting(Module.__setattr__)  # type: ignore[method-assign]
Module.register_buffer = _noting(Module.register_buffer)  # type: ignore[method-assign]
