"""What text and diffusion stages do on the orchestrator's word: adapters, sleep and new weights.

The orchestrator has drained the stage before it asks for anything that a running request would
feel, and it sends no request to a stage that sleeps."""

from abc import abstractmethod
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import Any

import psutil
import torch

from ...checkpoints import pins
from ...runtime.device.memory import give_back
from ...runtime.engine import State
from ..engine import LOADING, ModelEngine
from .lora import Loras
from .parameters import Modules
from .weights import Weights


class ControlledEngine(ModelEngine[State]):
    _loras: Loras
    _weights: Weights

    def _take_control(self, modules: Modules) -> None:
        """Once `limits` and `_loras` are set, and the model is whole."""
        self._weights = weights = Weights(modules)
        self._weights_away = False
        self._loras.bound(self.limits)
        self.controls = {
            "add_lora": self._loras.add,
            "remove_lora": self._loras.remove,
            "pin_lora": self._loras.pin,
            "list_loras": self._loras.describe,
            "sleep": self._sleep,
            "wake_up": self._wake_up,
            "update_weights": self._update_weights,
            "_resolve_revision": pins.resolve,
            "_check_weights": weights.check,
            "_spool_tensors": weights.spool,
            "_spool_files": weights.spool_files,
        }

    def rpc_state(self) -> None:
        return None

    @abstractmethod
    def _load_again(self) -> Modules:
        """A second model, as the first was when the stage started."""

    @abstractmethod
    def _let_go(self) -> None:
        """Drops every copy of the weights, and all that was computed from them."""

    @abstractmethod
    def _take_up(self) -> None:
        """Makes the model ready to run again, after `_let_go`."""

    def _reserve_kv_cache(self) -> None:
        """Takes the memory that the KV cache had."""

    def changing(self) -> AbstractContextManager[None]:
        self._weights.edited = True
        return self._without_copies()

    @contextmanager
    def _without_copies(self) -> Iterator[None]:
        if self._weights_away:
            yield
            return
        self._loras.activate(())
        self._let_go()
        try:
            yield
        finally:
            self._take_up()

    def _update_weights(self, files: dict[str, Path], version: int | str) -> None:
        with self._without_copies():
            self._weights.load(files, version)

    def _sleep(self, level: int) -> dict[str, Any]:
        before = self._held_bytes()
        if level == 2:
            self._weights.keep_edits()
        if not self._weights_away:
            self._let_go()
            self._weights_away = True
        if level == 2:
            self._weights.discard()
        self._weights.move_to_cpu()
        return self._measured(before)

    def _wake_up(self, tags: list[str]) -> dict[str, Any]:
        before = self._held_bytes()
        if "weights" in tags and self._weights_away:
            with LOADING:
                self._weights.bring_back(self._load_again)
            self._copy_mapped_weights()
            self._take_up()
            self._weights_away = False
        if "kv_cache" in tags:
            self._reserve_kv_cache()
        return self._measured(before)

    def _measured(self, before: int) -> dict[str, Any]:
        give_back()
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
