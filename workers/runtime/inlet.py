"""An input that arrives in pieces while its job runs."""

from collections import deque
from typing import Any

from ...transport.channel import Channel
from ...transport.messages import Taken


class Inlet:
    def __init__(self, id: int, channel: Channel) -> None:
        self._id = id
        self._channel = channel
        self._pieces: deque[Any] = deque()
        self._taken = 0
        self.ended = False  # no more will arrive, though some may be left to take

    @property
    def starved(self) -> bool:
        return not (self._pieces or self.ended)

    def put(self, pieces: list[Any], ended: bool) -> None:
        self._pieces += pieces
        self.ended = ended

    def take(self, most: int | None = None) -> list[Any]:
        """The pieces that have arrived, in order. Taking them lets their producer go on."""
        count = len(self._pieces) if most is None else min(most, len(self._pieces))
        if count:
            self._taken += count
            self._channel.send(Taken(self._id, self._taken))
            if self._taken == count:  # until it hears this, the orchestrator buffers the stream
                self._channel.flush()
        return [self._pieces.popleft() for _ in range(count)]
