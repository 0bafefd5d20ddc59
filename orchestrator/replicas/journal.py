"""The RPCs that changed a stage's state, kept so that a new process can repeat them."""

import secrets
from dataclasses import dataclass
from typing import Self

from msgspec import structs

from ...stages.sources import file_stamps
from ...transport.calls import Rpc
from ...transport.values.copying import size_of, snapshot

MAX_CALLS = 10_000
MAX_BYTES = 2**30


@dataclass(eq=False)
class JournalEntry:
    """One RPC to a stage's replicas. It enters the journal if it changes any of them."""

    rpc: Rpc
    drains: bool  # The method may change the model.
    raised: bool = False  # The call failed, having changed the state all the same.
    stamps: dict[str, tuple[int, int]] | None = None  # Of its files, once it is in the journal.

    @classmethod
    def of(cls, rpc: Rpc, *, drains: bool) -> Self:
        """Make an entry with a copy of the arguments, which the caller may go on to change."""
        copy = structs.replace(rpc, args=snapshot(rpc.args), kwargs=snapshot(rpc.kwargs))
        return cls(copy, drains)

    def current_stamps(self) -> dict[str, tuple[int, int]]:
        return file_stamps([*self.rpc.args, *self.rpc.kwargs.values()])

    def changed_file(self) -> str | None:
        """Return a file that the arguments name, and that has changed since the call."""
        then, now = self.stamps or {}, self.current_stamps()
        return next((path for path in then if then[path] != now.get(path)), None)


class Journal:
    """A stage's state-changing RPCs in order, or the reason why they cannot be repeated."""

    def __init__(self) -> None:
        self.calls: list[JournalEntry] = []
        self.lost = ""  # Why a new process cannot be given the state, if it cannot.
        # How many calls came before any change to the weights, the adapters or the pipeline.
        self.early: int | None = None
        self._bytes = 0
        self.mark = ""  # New after every change, so that the result cache reuses nothing older.

    def add(self, entry: JournalEntry, raised: bool) -> None:
        """Record a call when the first replica reports that it changed something."""
        entry.raised |= raised
        self.mark = secrets.token_hex()
        if entry.stamps is not None or self.lost:
            return
        entry.stamps = entry.current_stamps()
        self.calls.append(entry)
        self._bytes += size_of([entry.rpc.args, entry.rpc.kwargs])
        if len(self.calls) > MAX_CALLS or self._bytes > MAX_BYTES:
            self.lose(f"they came to over {MAX_CALLS} calls or {MAX_BYTES >> 20} MiB")

    def on_model_change(self) -> None:
        """Note a change to the weights, the adapters or the pipeline.

        Only the newest of those are kept, so an RPC that edited the model between two such changes
        cannot be repeated in the right order."""
        if self.early is None:
            self.early = len(self.calls)
        elif edit := next((entry for entry in self.calls[self.early :] if entry.drains), None):
            self.lose(f"{edit.rpc.method!r} was called between two other changes to the model")

    def lose(self, why: str) -> None:
        """Give up on repeating the calls. Health and results then show the first such reason."""
        self.calls.clear()
        self.mark = secrets.token_hex()
        self.lost = self.lost or why
        self.early, self._bytes = self.early and 0, 0
