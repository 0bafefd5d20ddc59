"""Keeps a replica's LoRA adapters by name, with at most `max_cpu_loras` of them loaded."""

import itertools
import logging
import textwrap
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ....stages.options.common import ModelOptions
from ....stages.options.lora import AT_START, scales
from ....transport.calls import AddLora, PinLora, RemoveLora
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
    """An adapter that was added to the stage. It may or may not be loaded."""

    name: str
    id: str  # peft's name for it. Ids are never reused, so no cache can confuse two adapters.
    source: Path | str  # The spooled copy or the hub id to load.
    path: str  # What the user gave, for messages.
    load_kwargs: dict[str, Any]
    at_start: bool = False  # Only the stage's `lora_path` may change the model's own weights.
    changes_model: bool = False
    pinned: bool = False
    requests: int = 0  # How many running requests use it.
    unmatched: list[str] = field(default_factory=list)  # Its keys that match no layer.


# A request's adapters with their scales, sorted by name, so that equal choices can share a batch.
Selection = tuple[tuple[Adapter, float], ...]
# Inserts an adapter and returns its keys that match no layer. Raises if no key matches.
Loader = Callable[[Adapter, AdapterLayers], list[str]]


def refuse_unmatched(keys: list[str]) -> InvalidRequest:
    return InvalidRequest(f"its keys match no layer of the model: {listed(keys) or 'it has none'}")


class Loras:
    """An LRU cache of adapters. One that is pinned or in use is never evicted.

    A request calls `select`, then `acquire`, then `activate` before each step, and then `release`.
    """

    def __init__(self, options: ModelOptions, modules: Modules, loader: Loader) -> None:
        self.layers = AdapterLayers(modules)
        # Entered around every change to the layers. Offload takes its hooks off meanwhile.
        self.rewiring: Callable[[], AbstractContextManager[None]] = nullcontext
        self.startup_adapter: Adapter | None = None  # That of the stage's `lora_path`.
        self._options = options
        self._loader = loader
        self._limits = Limits(1)  # `bound` replaces them.
        self._ids = (f"{ADAPTER_PREFIX}{number:09}" for number in itertools.count())
        self._named: dict[str, Adapter] = {}
        self._loaded: dict[Adapter, None] = {}  # The least recently used comes first.
        self._has_default = bool(options.lora_path)
        if path := options.lora_path:
            adapter = Adapter(AT_START, next(self._ids), path, path, pins.pinned(path, {}))
            adapter.at_start = adapter.pinned = True
            try:
                self._load(adapter)
            except InvalidRequest as error:
                raise ConfigError(f"lora_path: {error}") from error
            self.startup_adapter = self._named[AT_START] = adapter

    def bound(self, limits: Limits) -> None:
        """Make the scheduler admit only requests whose adapters can be loaded side by side."""
        self._limits, limits.adapters = limits, self._options.max_cpu_loras
        self._after_change()

    # Requests.

    def select(self, choice: Any) -> Selection:
        """Resolve a request's `lora` parameter. None selects the stage's `lora_path`, if any."""
        if choice is None:
            scale = 1.0 if self._options.lora_scale is None else self._options.lora_scale
            return ((self._named[AT_START], scale),) if self._has_default else ()
        chosen = tuple((self._find(name), scale) for name, scale in sorted(scales(choice).items()))
        if len(self._limits.pinned.union(dict(chosen))) > (limit := self._options.max_cpu_loras):
            raise InvalidRequest(
                f"lora: these and the pinned adapters are more than max_cpu_loras ({limit})"
            )
        return chosen

    def acquire(self, selection: Selection) -> None:
        """Load the adapters, and keep them loaded until `release`."""
        for adapter, _ in selection:
            adapter.requests += 1
        try:
            for adapter, _ in selection:
                if adapter not in self._loaded:
                    if self._is_removed(adapter):
                        raise InvalidRequest(f"lora: {adapter.name!r} has been removed")
                    self._evict(room=1)
                    self._load(adapter)
        except BaseException:
            self.release(selection)
            raise

    def activate(self, selection: Selection) -> None:
        if self._loaded:
            self.layers.activate([(adapter.id, scale) for adapter, scale in selection])

    def by_rows(self, batch: list[tuple[Selection, int]]) -> AbstractContextManager[None]:
        """Activate each selection for its number of rows, during one forward of a batch."""
        groups = [
            ([(adapter.id, scale) for adapter, scale in selection], sum(rows for _, rows in same))
            for selection, same in itertools.groupby(batch, key=lambda each: each[0])
        ]
        if len(groups) > 1:
            return self.layers.by_rows(groups)
        self.activate(batch[0][0])
        return nullcontext()

    def release(self, selection: Selection) -> None:
        for adapter, _ in selection:
            adapter.requests -= 1
            if adapter in self._loaded:  # Now it is the most recently used.
                self._loaded[adapter] = self._loaded.pop(adapter)
        if selection:
            self._evict()

    # Control calls.

    def add(self, call: AddLora) -> dict[str, Any]:
        """Add an adapter, in place of any with that name."""
        if refusal := self._options.lora_refusal:
            raise InvalidRequest(refusal)
        adapter = Adapter(call.name, next(self._ids), call.source, call.path, call.load_kwargs)
        if call.name in self._named:
            self._check_removable(self._named[call.name])
        if call.pin:
            self._check_room_to_pin(call.name)
        if call.pin or not call.proven:
            self._load(adapter)  # Nothing is evicted for it yet, because it may be refused.
        self._named[call.name] = adapter
        return self._set_pinned(adapter, call.pin)

    def remove(self, call: RemoveLora) -> None:
        """Remove an adapter's name. It is unloaded once its running requests have ended."""
        self._check_removable(self._find(call.name))
        del self._named[call.name]
        self._has_default &= call.name != AT_START
        self._after_change()

    def pin(self, call: PinLora) -> dict[str, Any]:
        adapter = self._find(call.name)
        if call.pinned:
            self._check_room_to_pin(call.name)
            if adapter not in self._loaded:
                self._load(adapter)
        else:
            self._check_removable(adapter)
        return self._set_pinned(adapter, call.pinned)

    def _set_pinned(self, adapter: Adapter, pinned: bool) -> dict[str, Any]:
        adapter.pinned = pinned
        self._after_change()
        return self._describe(adapter)

    def describe(self) -> dict[str, dict[str, Any]]:
        return {name: self._describe(adapter) for name, adapter in self._named.items()}

    def _describe(self, adapter: Adapter) -> dict[str, Any]:
        fields = {name: getattr(adapter, name) for name in ("name", "path", "pinned", "requests")}
        return fields | {"loaded": adapter in self._loaded, "unmatched_keys": adapter.unmatched}

    def _find(self, name: str) -> Adapter:
        if name not in self._named:
            raise InvalidRequest(f"lora: {unknown('adapter', name, self._named)}")
        return self._named[name]

    def _is_removed(self, adapter: Adapter) -> bool:
        return self._named.get(adapter.name) is not adapter

    def _check_removable(self, adapter: Adapter) -> None:
        if adapter.changes_model:
            raise InvalidRequest(f"{adapter.name!r} has changed the model's own weights, and stays")

    def _check_room_to_pin(self, name: str) -> None:
        others = [each.name for each in self._named.values() if each.pinned and each.name != name]
        if len(others) >= (limit := self._options.max_cpu_loras):
            raise InvalidRequest(f"max_cpu_loras is {limit}, and {listed(others)} are pinned")

    def _after_change(self) -> None:
        """Tell the scheduler which adapters are pinned, and evict what is no longer wanted."""
        self._limits.pinned = frozenset(each for each in self._named.values() if each.pinned)
        self._evict()

    def _evict(self, room: int = 0) -> None:
        """Unload idle adapters: the removed ones, and then the oldest until `room` more fit."""
        idle = [each for each in self._loaded if not each.requests]
        removed = [each for each in idle if self._is_removed(each)]
        evictable = [each for each in idle if not each.pinned and each not in removed]
        excess = len(self._loaded) - len(removed) + room - self._options.max_cpu_loras
        for adapter in removed + evictable[: max(0, excess)]:
            with self.rewiring():
                self.layers.remove(adapter.id)
            del self._loaded[adapter]

    def _load(self, adapter: Adapter) -> None:
        """Load an adapter. Any failure but out of memory becomes an `InvalidRequest`."""
        try:
            with LOADING, self.rewiring():
                adapter.unmatched = self._loader(adapter, self.layers)
                if adapter.unmatched and not self._options.partial_loras:
                    self.layers.remove(adapter.id)
                    raise InvalidRequest(
                        f"no layer of the model matches {listed(adapter.unmatched)}. It may be "
                        "for another model; the stage's `partial_loras: true` loads the rest"
                    )
        except Exception as error:
            if is_out_of_memory(error):
                raise
            cause = str(error).replace(f".{adapter.id}", "")
            if not isinstance(error, InvalidRequest):  # torch lists every layer that does not fit.
                cause = textwrap.shorten(f"{type(error).__name__}: {cause}", 800)
            raise InvalidRequest(f"{adapter.path} cannot be loaded: {cause}") from error
        self._loaded[adapter] = None
        if adapter.unmatched:
            log.warning("%s: no layer matches %s", adapter.path, listed(adapter.unmatched))
