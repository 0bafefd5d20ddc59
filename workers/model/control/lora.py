"""A replica's adapters by name, of which only so many are loaded at once."""

import itertools
import logging
import textwrap
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from typing import Any, Protocol

from ....stages.options.common import ModelOptions
from ....stages.options.lora import AT_START, scales
from ....transport.errors import ConfigError, InvalidRequest, listed, unknown
from ...checkpoints import pins
from ...runtime.device.memory import is_out_of_memory
from ...runtime.scheduler import Limits
from ..engine import LOADING
from .adapters import AdapterLayers
from .parameters import ADAPTER_PREFIX, Modules

log = logging.getLogger(__name__)


@dataclass(eq=False)
class Adapter:
    name: str
    id: str  # peft's name for it. Never used again, so no cache can take one for another
    source: str  # a file or a hub id
    path: str  # as the user gave it
    load_kwargs: dict[str, Any]
    at_start: bool = False
    changes_model: bool = False
    pinned: bool = False
    requests: int = 0
    unmatched: list[str] = field(default_factory=list)


Selection = tuple[tuple[Adapter, float], ...]


class Loader(Protocol):
    def load(self, adapter: Adapter, layers: AdapterLayers) -> list[str]:
        """Returns its keys that match no layer. Raises if there are no others."""


def refuse_unmatched(keys: list[str]) -> InvalidRequest:
    return InvalidRequest(f"its keys match no layer of the model: {listed(keys) or 'it has none'}")


class Loras:
    def __init__(self, options: ModelOptions, modules: Modules, loader: Loader) -> None:
        self.layers = AdapterLayers(modules)
        self.limits = Limits(1)  # the engine puts its own here
        self.rewiring: Callable[[], AbstractContextManager[None]] = nullcontext
        self._loader = loader
        self._refusal = options.lora_refusal
        self._most = options.max_cpu_loras
        self._allows_partial = options.partial_loras
        self._scale = 1.0 if options.lora_scale is None else options.lora_scale
        self._ids = (f"{ADAPTER_PREFIX}{number:09}" for number in itertools.count())
        self._named: dict[str, Adapter] = {}
        self._loaded: dict[Adapter, None] = {}  # the least recently used first
        self.first: Adapter | None = None
        if path := options.lora_path:
            where = pins.pinned(path, {})
            self.first = Adapter(AT_START, next(self._ids), path, path, where, True, pinned=True)
            try:
                self._load(self.first)
            except InvalidRequest as error:
                raise ConfigError(f"lora_path: {error}") from error
            self._named[AT_START] = self.first
        self._has_default = self.first is not None

    def bound(self, limits: Limits) -> None:
        """Has the scheduler admit only requests whose adapters fit side by side."""
        self.limits, limits.adapters = limits, self._most
        self._settle()

    # A request's way: select, then acquire, activate for each step, and release.

    def select(self, choice: Any) -> Selection:
        if choice is None:
            return ((self._named[AT_START], self._scale),) if self._has_default else ()
        chosen = tuple((self._find(name), scale) for name, scale in sorted(scales(choice).items()))
        if len(self.limits.pinned.union(dict(chosen))) > self._most:
            raise InvalidRequest(
                f"lora: these and the pinned adapters are more than max_cpu_loras ({self._most})"
            )
        return chosen

    def acquire(self, selection: Selection) -> None:
        for adapter, _ in selection:
            adapter.requests += 1
        try:
            for adapter, _ in selection:
                if adapter not in self._loaded:
                    if self._named.get(adapter.name) is not adapter:
                        raise InvalidRequest(f"lora: {adapter.name!r} has been removed")
                    self._trim(room=1)
                    self._load(adapter)
        except BaseException:
            self.release(selection)
            raise

    def activate(self, selection: Selection) -> None:
        if self._loaded:
            self.layers.activate([(adapter.id, scale) for adapter, scale in selection])

    def release(self, selection: Selection) -> None:
        for adapter, _ in selection:
            adapter.requests -= 1
            if adapter in self._loaded:
                self._loaded[adapter] = self._loaded.pop(adapter)
        if selection:
            self._trim()

    # Controls.

    def add(
        self, name: str, source: str, path: str, load_kwargs: Any, pin: bool, proven: bool
    ) -> dict[str, Any]:
        """In place of any with that name. One that is `proven` to load can wait for its use."""
        if self._refusal:
            raise InvalidRequest(self._refusal)
        adapter = Adapter(name, next(self._ids), source, path, load_kwargs)
        if name in self._named:
            self._check_removable(self._named[name])
        if pin:
            self._check_room_to_pin(name)
        if pin or not proven:
            self._load(adapter)  # before any is evicted for it: it may be refused
        adapter.pinned, self._named[name] = pin, adapter
        self._settle()
        return self._describe(adapter)

    def remove(self, name: str) -> None:
        """It is unloaded once its running requests have ended."""
        self._check_removable(self._find(name))
        del self._named[name]
        self._has_default &= name != AT_START
        self._settle()

    def pin(self, name: str, pinned: bool) -> dict[str, Any]:
        adapter = self._find(name)
        if pinned:
            self._check_room_to_pin(name)
            if adapter not in self._loaded:
                self._load(adapter)
        else:
            self._check_removable(adapter)
        adapter.pinned = pinned
        self._settle()
        return self._describe(adapter)

    def describe(self) -> dict[str, dict[str, Any]]:
        return {name: self._describe(adapter) for name, adapter in self._named.items()}

    def _describe(self, adapter: Adapter) -> dict[str, Any]:
        return {
            "name": adapter.name,
            "path": adapter.path,
            "pinned": adapter.pinned,
            "loaded": adapter in self._loaded,
            "requests": adapter.requests,
            "unmatched_keys": adapter.unmatched,
        }

    def _find(self, name: str) -> Adapter:
        if name not in self._named:
            raise InvalidRequest(f"lora: {unknown('adapter', name, self._named)}")
        return self._named[name]

    def _check_removable(self, adapter: Adapter) -> None:
        if adapter.changes_model:
            raise InvalidRequest(f"{adapter.name!r} has changed the model's own weights, and stays")

    def _check_room_to_pin(self, name: str) -> None:
        others = [each.name for each in self._named.values() if each.pinned and each.name != name]
        if len(others) >= self._most:
            raise InvalidRequest(f"max_cpu_loras is {self._most}, and {listed(others)} are pinned")

    def _settle(self) -> None:
        self.limits.pinned = frozenset(each for each in self._named.values() if each.pinned)
        self._trim()

    def _trim(self, room: int = 0) -> None:
        idle = [each for each in self._loaded if not each.requests]
        removed = [each for each in idle if self._named.get(each.name) is not each]
        spare = [each for each in idle if not each.pinned and each not in removed]
        excess = len(self._loaded) - len(removed) + room - self._most
        for adapter in removed + spare[: max(0, excess)]:
            with self.rewiring():
                self.layers.remove(adapter.id)
            del self._loaded[adapter]

    def _load(self, adapter: Adapter) -> None:
        try:
            with LOADING, self.rewiring():
                adapter.unmatched = self._loader.load(adapter, self.layers)
                if adapter.unmatched and not self._allows_partial:
                    self.layers.remove(adapter.id)
                    raise InvalidRequest(
                        f"no layer of the model matches {listed(adapter.unmatched)}. It may be "
                        "for another model; the stage's `partial_loras: true` loads the rest"
                    )
        except Exception as error:
            if is_out_of_memory(error):
                raise
            cause = str(error).replace(f".{adapter.id}", "")
            if not isinstance(error, InvalidRequest):  # torch lists every layer that does not fit
                cause = textwrap.shorten(f"{type(error).__name__}: {cause}", 800)
            raise InvalidRequest(f"{adapter.path} cannot be loaded: {cause}") from error
        self._loaded[adapter] = None
        if adapter.unmatched:
            log.warning("%s: no layer matches %s", adapter.path, listed(adapter.unmatched))
