"""What calls have changed in a stage, kept so that a new process can be given the same state."""

import asyncio
import math
import shutil
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice, starmap
from pathlib import Path
from typing import Any

from ...stages.options.common import ModelOptions, StageOptions
from ...stages.options.lora import AT_START
from ..control.spool import Spool, forget
from .journal import Journal, Replay

TAGS = ("weights", "kv_cache")


@dataclass
class AddedLora:
    source: str  # our copy, or a hub id
    path: str
    load_kwargs: dict[str, Any]
    copy: Path | None  # the folder of that copy


class DesiredState:
    def __init__(self, options: StageOptions) -> None:
        self.lock = asyncio.Lock()  # held while a change is made, and while a replica catches up
        self.holding = False  # no request is sent: the stage drains for a change
        self.epoch = 0  # counts the changes that a running request would have felt
        self.spool = Spool()

        self.pins: dict[str, str] = {}  # of the weights that its first replica loaded
        self.journal = Journal()
        self.pipeline: list[Any] | None = None
        self.files: dict[str, Path] = {}
        self.version: int | str = 0
        self.updates = 0
        self._starts_with_lora = isinstance(options, ModelOptions) and bool(options.lora_path)
        self.loras: dict[str, AddedLora | None] = {AT_START: None} if self._starts_with_lora else {}
        self.pinned = set(self.loras)
        self._default_removed = False
        self.level = 0  # of its sleep
        self.asleep: set[str] = set()  # of TAGS
        self.refuses_from: float = math.inf  # the number of the first request that sleep turns away

    def set_weights(self, files: dict[str, Path], version: int | str) -> None:
        for name in files.keys() & self.files.keys():
            forget(self.files[name])
        self.files |= files
        self.journal.on_model_change()
        self.version, self.updates = version, self.updates + 1

    def set_pipeline(self, args: list[Any]) -> None:
        self.pipeline = args
        self.journal.on_model_change()

    def set_lora(self, name: str, added: AddedLora | None) -> None:
        """None removes it."""
        self.journal.on_model_change()
        if (old := self.loras.pop(name, None)) and old.copy:
            shutil.rmtree(old.copy, ignore_errors=True)
        if added is not None:
            self.loras[name] = added
        elif name == AT_START and self._starts_with_lora:
            self._default_removed = True
        self.pinned.discard(name)

    def calls(self) -> Iterator[Replay]:
        """The calls that take a freshly loaded replica to this state."""
        rpcs = iter(self.journal.calls)
        yield from islice(rpcs, self.journal.early)
        yield from starmap(Replay, self._model_changes())
        yield from rpcs
        if self.asleep:
            yield Replay("sleep", [self.level if "weights" in self.asleep else 1])
            yield Replay("wake_up", [[tag for tag in TAGS if tag not in self.asleep]])

    def _model_changes(self) -> Iterator[tuple[str, list[Any]]]:
        if self.pipeline:
            yield "swap_pipeline", self.pipeline
        if self.files:
            yield "update_weights", [self.files, self.version]
        if self._default_removed:
            yield "remove_lora", [AT_START]
        elif self._starts_with_lora and AT_START not in self.pinned:
            yield "pin_lora", [AT_START, False]
        for name, added in self.loras.items():
            if added is not None:
                pin = name in self.pinned
                yield "add_lora", [name, added.source, added.path, added.load_kwargs, pin, True]
