"""The control calls of model stages: adapters, sleep and weight updates.

The orchestrator drains the stage before any call that would affect a running request, and it sends
no request to a stage that is asleep."""

from abc import abstractmethod
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import psutil
import torch

from ....transport import calls
from ...checkpoints import pins
from ...runtime.device.memory import free_cached_memory
from ...runtime.engine import State
from ..engine import LOADING, ModelEngine
from .lora import Loras
from .parameters import Modules
from .weights import Weights


class ControlledEngine(ModelEngine[State]):
    """A model engine that handles adapters, sleep and weight updates.

    A subclass says how to release and restore what it derives from the weights."""

    _loras: Loras | None = None  # None if the stage takes no adapters.
    _weights: Weights

    def _take_control(self, modules: Modules) -> None:
        """Register the handlers. Call this once the model, `limits` and `_loras` are all set."""
        self._weights = weights = Weights(modules)
        self._weights_asleep = False
        self.controls = {
            calls.Sleep: self._sleep,
            calls.WakeUp: self._wake_up,
            calls.UpdateWeights: self._update_weights,
            calls.ResolveRevision: lambda call: pins.resolve(call.repository, call.load_kwargs),
            calls.CheckWeights: lambda call: weights.check(call.specs, call.component),
            calls.SpoolTensors: lambda call: weights.spool(call.tensors, call.folder),
            calls.SpoolFiles: weights.spool_files,
        }
        if loras := self._loras:
            loras.bound(self.limits)
            self.controls = self.controls | {
                calls.AddLora: loras.add,
                calls.RemoveLora: loras.remove,
                calls.PinLora: loras.pin,
                calls.ListLoras: lambda _: loras.describe(),
            }

    def rpc_state(self) -> None:
        return None

    @abstractmethod
    def _load_again(self) -> Modules:
        """Load and return a second model, as the first one was when the stage started."""

    @abstractmethod
    def _let_go(self) -> None:
        """Drop every copy of the weights, and all that was computed from them."""

    @abstractmethod
    def _take_up(self) -> None:
        """Make the model ready to run again, after `_let_go`."""

    def _reserve_kv_cache(self) -> None:
        """Allocate the memory that the KV cache had before the stage slept."""

    def changing(self) -> AbstractContextManager[None]:
        self._weights.edited = True
        return self._released()

    @contextmanager
    def _released(self) -> Iterator[None]:
        """Drop all that is derived from the weights while the block changes them."""
        if self._weights_asleep:
            yield
            return
        if self._loras:
            self._loras.activate(())
        self._let_go()
        try:
            yield
        finally:
            self._take_up()

    def _update_weights(self, call: calls.UpdateWeights) -> None:
        with self._released():
            self._weights.load(call.files, call.version)

    def _sleep(self, call: calls.Sleep) -> dict[str, Any]:
        before = self._held_bytes()
        if call.level == 2:
            self._weights.keep_edits()
        if not self._weights_asleep:
            self._let_go()
            self._weights_asleep = True
        if call.level == 2:
            self._weights.discard()
        self._weights.move_to_cpu()
        return self._memory_report(before)

    def _wake_up(self, call: calls.WakeUp) -> dict[str, Any]:
        before = self._held_bytes()
        if "weights" in call.tags and self._weights_asleep:
            with LOADING:
                self._weights.bring_back(self._load_again)
            self._copy_mapped_weights()
            self._take_up()
            self._weights_asleep = False
        if "kv_cache" in call.tags:
            self._reserve_kv_cache()
        return self._memory_report(before)

    def _memory_report(self, before: int) -> dict[str, Any]:
        """Return this rank's fields of a `SleepAck`, given the bytes that it held before."""
        free_cached_memory()
        held = self._held_bytes()
        return {
            "device": str(self.device),
            "freed_bytes": max(0, before - held),
            "held_bytes": held,
            "resident_bytes": psutil.Process().memory_info().rss,
        }

    def _held_bytes(self) -> int:
        if self.device.type in ("cuda", "xpu"):
            return torch.accelerator.memory_reserved(self.device)
        if self.device.type == "mps":
            return torch.mps.driver_allocated_memory()
        return psutil.Process().memory_info().rss
