"""Finds the attributes in which a model keeps a request's state, so that requests can swap them.

RecurrentGemma keeps its recurrent state on its layers, and Qwen2-VL an image's position offset."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch import Tensor
from torch.nn import Module

_ABSENT = object()


class ModuleState:
    """The attributes and buffers that a model's calls assign to.

    A module that keeps no tensor is left out: it notes a setting, which holds for all calls."""

    def __init__(self) -> None:
        self._places: list[tuple[dict[str, Any], str]] = []
        self._initial: list[Any] = []
        self.owners: set[Module] = set()

    @contextmanager
    def discovering(self, model: Module) -> Iterator[None]:
        """Note every attribute that the block assigns to."""
        before = {m: [(own, dict(own)) for own in (vars(m), m._buffers)] for m in model.modules()}
        yield
        for module, tables in before.items():
            changes = [
                (own, name, old.get(name, _ABSENT))
                for own, old in tables
                for name, value in own.items()
                if value is not old.get(name, _ABSENT)
            ]
            if any(isinstance(own[name], Tensor) for own, name, _ in changes):
                self._places += [(own, name) for own, name, _ in changes]
                self._initial += [value for _, _, value in changes]
                self.owners.add(module)

    def save(self) -> list[Any]:
        return [own.get(name, _ABSENT) for own, name in self._places]

    def restore(self, values: list[Any]) -> None:
        """Put back what `save` returned, or with an empty list, the state of a new model."""
        for (own, name), value in zip(self._places, values or self._initial, strict=True):
            if value is _ABSENT:
                own.pop(name, None)
            else:
                own[name] = value
