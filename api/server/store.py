"""Finished videos and pictures that wait in memory for their download."""

import asyncio
import time
from typing import Any, NamedTuple

from ..transport.errors import InvalidRequest

_ENTRY_BYTES = 2048  # about what one costs besides its file


class _Entry(NamedTuple):
    item: Any
    size: int
    expiry: asyncio.TimerHandle


class Store:
    """When it is full, the oldest goes first."""

    def __init__(self, max_bytes: int, seconds: float) -> None:
        self._max_bytes = max_bytes
        self._seconds = seconds
        self._entries: dict[str, _Entry] = {}
        self.bytes = 0

    def check_room(self, size: int, count: int = 1) -> None:
        if size + count * _ENTRY_BYTES > self._max_bytes:
            raise InvalidRequest(
                f"the result has {size} bytes, and max_stored is {self._max_bytes}"
            )

    def put(self, id: str, item: Any, size: int) -> int:
        """Returns when it expires, in seconds since the epoch."""
        size += _ENTRY_BYTES
        while self._entries and self.bytes + size > self._max_bytes:
            self.discard(next(iter(self._entries)))
        expiry = asyncio.get_running_loop().call_later(self._seconds, self.discard, id)
        self._entries[id] = _Entry(item, size, expiry)
        self.bytes += size
        return int(time.time() + self._seconds)

    def get(self, id: str) -> Any:
        return self._entries[id].item if id in self._entries else None

    def items(self) -> list[Any]:
        return [entry.item for entry in self._entries.values()]

    def discard(self, id: str) -> None:
        if entry := self._entries.pop(id, None):
            entry.expiry.cancel()
            self.bytes -= entry.size
