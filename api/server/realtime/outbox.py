"""Queues the server's events in order, and tells their producers when the client is behind."""

import asyncio
from collections import deque
from typing import Any

import msgspec
from starlette.websockets import WebSocket

from ...orchestrator.session.history import new_id

_encode = msgspec.json.Encoder().encode


class Outbox:
    """The events that wait for one socket. `put` never waits, so a producer of many events calls
    `wait_below` between them."""

    def __init__(self) -> None:
        self._events: deque[str] = deque()
        self._size = 0
        self._changed = asyncio.Event()
        self._close_code: int | None = None

    def put(self, type: str, **fields: Any) -> None:
        self._events.append(
            text := _encode({"type": type, "event_id": new_id("event"), **fields}).decode()
        )
        self._size += len(text)
        self._changed.set()

    def close(self, code: int) -> None:
        """Close the socket once the events so far have been sent."""
        self._close_code = code
        self._changed.set()

    async def wait_below(self, size: int) -> None:
        while self._size >= size:
            await self._next_change()

    async def send_all(self, socket: WebSocket, stall_s: float) -> None:
        """Send until `close`. Raise TimeoutError if the client reads nothing for `stall_s`."""
        while self._events or self._close_code is None:
            if not self._events:
                await self._next_change()
                continue
            async with asyncio.timeout(stall_s):
                await socket.send_text(self._events[0])
            self._size -= len(self._events.popleft())
            self._changed.set()
        async with asyncio.timeout(stall_s):
            await socket.close(self._close_code)

    async def _next_change(self) -> None:
        self._changed.clear()
        await self._changed.wait()
