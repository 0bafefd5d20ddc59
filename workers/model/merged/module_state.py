"""Finds the attributes in which a model keeps a request's state, so that requests can swap them.

RecurrentGemma keeps its recurrent state on its layers, and Qwen2-VL an image's position offset."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch.nn import Module

_ABSENT = object()


class ModuleState:
    """The attributes and buffers that a model's calls assign to."""

    def __init__(self) -> None:
        self._places: list[tuple[dict[str, Any], str]] = []
        self.owners: set[Module] = set()

    @contextmanager
    def discovering(self, model: Module) -> Iterator[None]:
        """Note every attribute that the block assigns to."""
        before = [(m, own, dict(own)) for m in model.modules() for own in (vars(m), m._buffers)]
        yield
        for module, own, old in before:
            for name, value in own.items():
                if value is not old.get(name, _ABSENT):
                    self._places.append((own, name))
                    self.owners.add(module)

    def save(self) -> list[Any]:
        return [own.get(name) for own, name in self._places]

    def restore(self, values: list[Any]) -> None:
        """Put back what `save` returned. An empty list leaves the model as it is."""
        for (own, name), value in zip(self._places, values, strict=False):
            own[name] = value
