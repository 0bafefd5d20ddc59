"""What calls have changed in a stage, kept so that a new process can be given the same state."""

import asyncio
import math
import secrets
import shutil
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

from msgspec import structs

from ...stages.options.common import ModelOptions, StageOptions
from ...stages.options.lora import AT_START
from ...stages.spool import Spool, forget
from ...transport import calls
from .journal import Journal, JournalEntry

TAGS = ("weights", "kv_cache")  # The parts of a stage that can sleep.


class DesiredState:
    """A stage's adapters, weights and sleep. `apply` records each successful control call, and
    `replay` yields the calls that bring a new process to the same state."""

    def __init__(self, options: StageOptions) -> None:
        self.lock = asyncio.Lock()  # Held while a change is made, and while a replica catches up.
        self.holding = False  # The stage is draining for a change, so no request is dispatched.
        self.model_changes = 0  # Counts the changes that would have affected a running request.
        self.spool = Spool()
        self.pins: dict[str, str] = {}  # Identify the weights that the first replica loaded.
        self.journal = Journal()

        self._pipeline: calls.SwapPipeline | None = None
        self._weight_files: dict[str, Path] = {}
        self.version: int | str = 0
        self.updates = 0
        self.edit_mark = ""  # New after each update or swap, for the keys of the result cache.

        # The adapters by name. None stands for the one that the stage loads from `lora_path`.
        self.loras: dict[str, calls.AddLora | None] = {}
        self._starts_with_lora = isinstance(options, ModelOptions) and bool(options.lora_path)
        if self._starts_with_lora:
            self.loras[AT_START] = None
        self.pinned = set(self.loras)
        self._default_removed = False

        self.sleep_tags: tuple[str, ...] = TAGS  # Those that this stage has.
        self.sleep_level = 0
        self.asleep: set[str] = set()  # A subset of TAGS.
        self.refuses_from = math.inf  # Requests with a higher number get StageAsleep.
        self.dozing = False  # It sleeps only because of its `idle_timeout`, so requests are queued.
        self.wanted = asyncio.Event()  # Set when a request is queued meanwhile.

    def apply(self, call: calls.Call) -> None:
        """Record a change that at least one replica has made."""
        if isinstance(
            call, calls.AddLora | calls.RemoveLora | calls.UpdateWeights | calls.SwapPipeline
        ):
            self.journal.on_model_change()
        if isinstance(call, calls.UpdateWeights | calls.SwapPipeline):
            self.edit_mark = secrets.token_hex()
        match call:
            case calls.AddLora(name):
                self._drop_lora(name)
                self.loras[name] = call
                self.apply(calls.PinLora(name, call.pin))
            case calls.RemoveLora(name):
                self._drop_lora(name)
                self._default_removed |= name == AT_START and self._starts_with_lora
            case calls.PinLora(name, pinned):
                (self.pinned.add if pinned else self.pinned.discard)(name)
            case calls.UpdateWeights(files, version):
                for name in files.keys() & self._weight_files.keys():
                    forget(self._weight_files[name])
                self._weight_files |= files
                self.version, self.updates = version, self.updates + 1
            case calls.SwapPipeline():
                self._pipeline = call
            case calls.Sleep(level):
                self.sleep_level, self.asleep = level, set(self.sleep_tags)
            case calls.WakeUp(tags):
                self.asleep.difference_update(tags)
                if not self.asleep:
                    self.refuses_from = math.inf

    def _drop_lora(self, name: str) -> None:
        self.pinned.discard(name)
        if (old := self.loras.pop(name, None)) and isinstance(old.source, Path):
            shutil.rmtree(old.source.parent, ignore_errors=True)

    def replay(self) -> Iterator[calls.Call | JournalEntry]:
        """Yield the calls that take a freshly loaded process to this state."""
        rpcs = iter(self.journal.calls)
        yield from islice(rpcs, self.journal.early)
        if self._pipeline:
            yield self._pipeline
        if self._weight_files:
            yield calls.UpdateWeights(self._weight_files, self.version)
        if self._default_removed:
            yield calls.RemoveLora(AT_START)
        elif self._starts_with_lora and AT_START not in self.pinned:
            yield calls.PinLora(AT_START, False)
        for added in filter(None, self.loras.values()):
            yield structs.replace(added, pin=added.name in self.pinned, proven=True)
        yield from rpcs
        if self.asleep:
            yield calls.Sleep(self.sleep_level if "weights" in self.asleep else 1)
            yield calls.WakeUp([tag for tag in TAGS if tag not in self.asleep])
