"""Keeps finished videos, pictures and responses in memory until they are deleted or expire."""

import asyncio
import time
from collections import Counter, OrderedDict, defaultdict
from typing import Any, NamedTuple

from ..transport.errors import InvalidRequest, Overloaded
from .auth import Owner
from .errors import APIError

_ENTRY_BYTES = 2048  # Roughly what an entry costs besides its file.
_MAX_REASONS = 65_536


class _Entry(NamedTuple):
    """A stored item, with the bytes that count for it and the timer that removes it."""

    item: Any
    size: int
    expiry: asyncio.TimerHandle


class Store:
    """Stores files by owner. When it is full, the owner that holds most loses its oldest file."""

    def __init__(self, max_bytes: int, seconds: float, option: str = "max_stored") -> None:
        self._option = option  # The name of `max_bytes` in the config.
        self._max_bytes = max_bytes
        self._seconds = seconds
        self._entries = defaultdict[Owner, OrderedDict[str, _Entry]](OrderedDict)
        self._held = Counter[Owner]()
        self._reasons = OrderedDict[tuple[Owner, str], str]()  # Why each file is gone.

    @property
    def bytes(self) -> int:
        return self._held.total()

    def make_room(self, owner: Owner, size: int, count: int = 1) -> None:
        """Evict for `count` files of `size` bytes in all, or refuse them and evict nothing."""
        needed = size + count * _ENTRY_BYTES
        problem = f"the result has {size} bytes, and {self._option} is {self._max_bytes}"
        if needed > self._max_bytes:
            raise InvalidRequest(problem)
        kept = sum(min(held, needed) for other, held in self._held.items() if other != owner)
        if needed + kept > self._max_bytes:
            raise Overloaded(f"{problem}, of which other API keys have their share")
        self._evict(owner, needed)

    def _evict(self, owner: Owner, needed: int) -> None:
        while (holders := +self._held) and self.bytes + needed > self._max_bytes:
            largest = max(holders, key=lambda o: self._held[o] + needed * (o == owner))
            reason = f"newer ones evicted it from {self._option}, {self._max_bytes} bytes"
            self.discard(largest, next(iter(self._entries[largest])), reason)

    def put(self, owner: Owner, id: str, item: Any, size: int) -> int:
        """Store an item, and return when it expires, in seconds since the epoch."""
        size += _ENTRY_BYTES
        self._evict(owner, size)
        reason = f"it expired after keep_seconds, {self._seconds:g} s"
        loop = asyncio.get_running_loop()
        expiry = loop.call_later(self._seconds, self.discard, owner, id, reason)
        self._entries[owner][id] = _Entry(item, size, expiry)
        self._held[owner] += size
        return int(time.time() + self._seconds)

    def get(self, caller: Owner, id: str) -> Any:
        """Return None for an unknown id or another owner's, and answer 410 for a dropped file."""
        for owner in self._entries if caller is None else [caller]:
            if reason := self._reasons.get((owner, id)):
                raise APIError(410, "gone", f"{id} is no longer stored: {reason}")
            if entry := self._entries[owner].get(id):
                return entry.item
        return None

    def items(self, owner: Owner) -> list[Any]:
        return [entry.item for entry in self._entries[owner].values()]

    def discard(self, owner: Owner, id: str, reason: str | None = None) -> None:
        """Remove an item. With a `reason`, a later `get` answers 410 and gives that reason."""
        entry = self._entries[owner].pop(id)
        entry.expiry.cancel()
        self._held[owner] -= entry.size
        if reason:
            self._reasons[owner, id] = reason
        if len(self._reasons) > _MAX_REASONS:
            self._reasons.popitem(last=False)
