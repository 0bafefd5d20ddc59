"""The receiving end of a streamed input."""

from collections import deque
from typing import Any

from ...transport.channel import Channel
from ...transport.messages import Taken


class Inlet:
    """An input that arrives in chunks while its job runs."""

    def __init__(self, id: int, channel: Channel) -> None:
        self._id = id
        self._channel = channel
        self._chunks: deque[Any] = deque()
        self._taken = 0
        self.ended = False  # No more chunks will arrive, though some may be left to take.

    @property
    def starved(self) -> bool:
        """Whether the job has taken every chunk so far, and more are to come."""
        return not (self._chunks or self.ended)

    def put(self, chunks: list[Any], ended: bool) -> None:
        self._chunks += chunks
        self.ended = ended

    def take(self, most: int | None = None) -> list[Any]:
        """Remove and return the chunks that have arrived, which lets their producer go on."""
        count = len(self._chunks) if most is None else min(most, len(self._chunks))
        if count:
            self._taken += count
            self._channel.send(Taken(self._id, self._taken))
            if self._taken == count:  # The orchestrator buffers the stream until the first Taken.
                self._channel.flush()
        return [self._chunks.popleft() for _ in range(count)]
