"""Keeps what a call changes on the shared models from being seen by the calls that overlap it.

A pipeline may swap attention processors for its whole call (PAG), put hooks on the denoiser for one
forward (guiders), or upcast its VAE and fill its caches for one decode. Each change is taken off
the models while the call is parked, and is put back for its own forwards.
"""

import copy
from collections.abc import Callable, Hashable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field
from functools import partial
from itertools import islice
from typing import Any, NamedTuple

from diffusers.guiders.guider_utils import BaseGuidance

from ..runtime.batch_keys import by_value


class GuiderHooks(NamedTuple):
    """The hooks that a guider wants on a denoiser for one forward, such as to skip layers."""

    key: Hashable
    applied: Callable[[], AbstractContextManager[None]]


@dataclass(frozen=True)
class Setup:
    """How a call wants the denoiser for one forward. Calls with equal setups can share it."""

    key: object
    processors: list[Any] | None = field(compare=False)  # None for the model's own.
    hooks: GuiderHooks | None = field(compare=False)


class SharedState:
    """Records the models' present state, which every call must find and leave."""

    def __init__(self, modules: list[Any]) -> None:
        self._dtypes = {m: m.dtype for m in modules if hasattr(m, "dtype")}
        self._layers = {module: list(module.modules()) for module in modules}
        # Where each model keeps its first weight, which shows quickly whether it has been recast.
        self._first_weights = [
            (layer, name, weight.dtype)
            for each in self._layers.values()
            for layer, name, weight in islice(_weights_of(each), 1)
        ]
        layers = [layer for each in self._layers.values() for layer in each]
        self._attention = [layer for layer in layers if hasattr(layer, "set_processor")]
        self.processors = self._present_processors()
        hooks = (x._diffusers_hook.hooks.values() for x in layers if hasattr(x, "_diffusers_hook"))
        self.has_stateful_hooks = any(hook._is_stateful for each in hooks for hook in each)

    def swap_processors(self, processors: list[Any]) -> list[Any]:
        """Give each attention layer its processor from this list, and return those that it had."""
        if (old := self._present_processors()) != processors:
            for layer, had, processor in zip(self._attention, old, processors, strict=True):
                if processor is not had:
                    layer.set_processor(processor)
        return old

    def is_swapped(self) -> bool:
        return self._present_processors() != self.processors

    def setup(self, hooks: GuiderHooks | None) -> Setup | None:
        """Describe what the running call has done to the denoisers, if anything."""
        if not self.is_swapped():
            return hooks and Setup(hooks.key, None, hooks)
        present = self._present_processors()
        # Each call has its own copies of the processors, so they are compared by value.
        swapped = ((i, new) for i, new in enumerate(present) if new is not self.processors[i])
        key = tuple((index, type(new), by_value(vars(new))) for index, new in swapped)
        return Setup((key, hooks and hooks.key), present, hooks)

    @contextmanager
    def applied(self, setup: Setup) -> Iterator[None]:
        others = self.swap_processors(setup.processors or self.processors)
        try:
            with setup.hooks.applied() if setup.hooks else nullcontext():
                yield
        finally:
            self.swap_processors(others)

    def _present_processors(self) -> list[Any]:
        return [layer.processor for layer in self._attention]

    def is_recast(self) -> bool:
        """Return whether a call has changed a model's dtype, as SDXL does to decode."""
        return any(getattr(x, name).dtype != dtype for x, name, dtype in self._first_weights)

    def restore_dtypes(self) -> None:
        for module, dtype in self._dtypes.items():
            if module.dtype != dtype:
                module.to(dtype)

    def attributes(self, module: Any) -> list[dict[str, Any]]:
        """Copy the attributes of each of a model's layers, where a video VAE keeps its cache."""
        return [vars(layer).copy() for layer in self._layers[module]]

    @contextmanager
    def set_aside(self, module: Any, idle: list[dict[str, Any]]) -> Iterator[None]:
        """Give a model that is in the middle of a call the `idle` attributes and its usual dtype.

        After an exception it keeps those, because its call has then been cancelled."""
        own, dtype = self.attributes(module), self.is_recast() and module.dtype
        self._assign(module, idle)
        if dtype:
            self.restore_dtypes()
        yield
        self._assign(module, own)
        if dtype:
            module.to(dtype)

    def _assign(self, module: Any, attributes: list[dict[str, Any]]) -> None:
        for layer, wanted in zip(self._layers[module], attributes, strict=True):
            vars(layer).clear()
            vars(layer).update(wanted)


def _weights_of(layers: list[Any]) -> Iterator[tuple[Any, str, Any]]:
    return ((x, *named) for x in layers for named in x.named_parameters(recurse=False))


def defer_hooks(guider: Any, keep: Callable[[GuiderHooks | None], None]) -> None:
    """Make a run's own guider pass its hooks to `keep`, and not leave them on the shared model."""
    kind = type(guider)
    if kind.prepare_models is BaseGuidance.prepare_models:
        return

    def prepare_models(model: Any) -> None:
        applied = partial(_hooked, copy.copy(guider), model)
        kind.prepare_models(guider, model)
        key = frozenset(_hooks_of(model))
        kind.cleanup_models(guider, model)
        keep(GuiderHooks(key, applied))

    guider.prepare_models, guider.cleanup_models = prepare_models, lambda _: keep(None)


@contextmanager
def _hooked(unprepared: Any, model: Any) -> Iterator[None]:
    guider = copy.copy(unprepared)  # Preparing moves a guider on to its next branch.
    type(guider).prepare_models(guider, model)
    try:
        yield
    finally:
        type(guider).cleanup_models(guider, model)


def _hooks_of(model: Any) -> Iterator[tuple[Any, ...]]:
    for layer in model.modules():
        registry = vars(layer).get("_diffusers_hook")
        for name, hook in registry.hooks.items() if registry else ():
            numbers = {k: v for k, v in vars(hook).items() if isinstance(v, int | float)}
            yield layer, name, type(hook), frozenset(numbers.items())
