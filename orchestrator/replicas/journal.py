"""The RPCs that changed a stage's state, kept so that a new process can make them again."""

import os
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import PurePath
from typing import Any

from ...transport.values.copying import size_of, snapshot

MAX_CALLS = 10_000
MAX_BYTES = 2**30


@dataclass(eq=False)
class Replay:
    """One call that takes a new process towards the stage's state."""

    method: str
    args: list[Any]
    kwargs: dict[str, Any] = field(default_factory=dict)
    how: dict[str, Any] = field(default_factory=lambda: {"control": True})  # as in `Call`


@dataclass(eq=False)
class Rpc(Replay):
    drains: bool = False  # it may change the model
    recorded: bool = False
    raised: bool = False  # it failed, having changed the state all the same
    stamps: dict[str, tuple[int, int]] = field(default_factory=dict)

    @classmethod
    def of(cls, method: str, args: list[Any], kwargs: Any, how: Any, *, drains: bool) -> "Rpc":
        """Copies the arguments, which the caller may go on to change."""
        return cls(method, snapshot(args), snapshot(kwargs), how, drains)

    def changed_file(self) -> str | None:
        """A file that the arguments name, and that has changed since the call."""
        now = file_stamps([*self.args, *self.kwargs.values()])
        return next((path for path in self.stamps if self.stamps[path] != now.get(path)), None)


class Journal:
    def __init__(self) -> None:
        self.calls: list[Rpc] = []
        self.lost = ""  # why a new process cannot be given the state, if it cannot
        # How many calls came before any change to the weights, the adapters or the pipeline.
        self.early: int | None = None
        self._bytes = 0

    def add(self, call: Rpc, raised: bool) -> None:
        """Records a call when the first replica reports that it changed something."""
        call.raised |= raised
        if call.recorded or self.lost:
            return
        call.recorded, call.stamps = True, file_stamps([*call.args, *call.kwargs.values()])
        self.calls.append(call)
        self._bytes += size_of([call.args, call.kwargs])
        if len(self.calls) > MAX_CALLS or self._bytes > MAX_BYTES:
            self.lose(f"they came to over {MAX_CALLS} calls or {MAX_BYTES >> 20} MiB")

    def on_model_change(self) -> None:
        """Only the newest weights and adapters are kept, so an edit that came between two
        changes to them has no place in a replay."""
        if self.early is None:
            self.early = len(self.calls)
        elif edit := next((call for call in self.calls[self.early :] if call.drains), None):
            self.lose(f"{edit.method!r} was called between two other changes to the model")

    def lose(self, why: str) -> None:
        self.calls.clear()
        self.lost = self.lost or why
        self.early, self._bytes = self.early and 0, 0


def file_stamps(values: Iterable[Any]) -> dict[str, tuple[int, int]]:
    """The size and time of each file that a value names, or that lies in a folder that it names."""
    stamps = {}
    for value in values:
        if isinstance(value, str | PurePath):
            with suppress(OSError, ValueError):
                inner = os.listdir(value) if os.path.isdir(value) else []
                for path in filter(os.path.isfile, [value, *(PurePath(value, n) for n in inner)]):
                    stat = os.stat(path)
                    stamps[str(path)] = stat.st_size, stat.st_mtime_ns
    return stamps
