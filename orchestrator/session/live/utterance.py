"""One spoken turn of the user, from its clip to its message."""

import re
from typing import Any

from ....transport.errors import OmniError
from ....transport.values.audio import Audio
from ....transport.values.copying import size_of
from ...observe.timings import ObservedRequest
from ...routes.answers import Answer
from ...routes.targets import Target
from ..history import Item, content_of

# Transcribers describe a sound that is not speech as [cough], (coughs), *cough* or ♪ music ♪.
_NOISE = re.compile(r"\[[^\[\]]*\]|\([^()]*\)|\*[^*]*\*|♪[^♪]*♪|<[^<>]*>")


class Utterance(Item):
    """A user's item whose message is empty until `transcribe` has returned.

    If the language model `hears`, the message is the sound itself, and not its transcript."""

    def __init__(self, id: str, clip: Audio, *, hears: bool, others: list[Any]) -> None:
        """`others` are the message's other parts, such as typed text or a picture."""
        super().__init__({"role": "user", "content": ""}, id, unread=True)
        self.clip: Audio | None = clip
        self.seconds, self.size = clip.seconds, size_of([clip, others])
        self.transcript: str | None = None
        self.error: OmniError | None = None
        self.run: ObservedRequest | None = None
        self._known: dict[str, Any] = {}
        self._hears, self._others = hears, others

    @property
    def is_new(self) -> bool:
        """Whether nothing has been done with the clip yet."""
        return self.is_empty and self.transcript is None and not (self.run or self.error)

    @property
    def heard(self) -> tuple[Audio, dict[str, Any]] | None:
        """The clip and the listener's output, from which the rest of the graph can go on."""
        return (self.clip, self._known) if self.clip and self._known and not self._others else None

    async def transcribe(self, listener: Target) -> None:
        """Wait for `run`, which transcribes the clip."""
        assert self.run is not None
        with self.run as run:
            answer = Answer(listener, run)
            text = "".join([chunk async for chunk in answer.texts()]).strip()
        self._known, self.run = {answer.stage: answer.output}, None
        self.transcript = text if re.search(r"\w", _NOISE.sub("", text)) else ""
        self.settle()

    def settle(self) -> None:
        """Make the message, from the sound or from its transcript."""
        kind, value = ("audio", self.clip) if self._hears else ("text", self.transcript)
        own = [] if self.transcript == "" else [{"type": kind, kind: value}]
        self.replace({"role": "user", "content": content_of(self._others + own)})

    def forget_sound(self) -> None:
        """Free what only the answer to this very turn needs."""
        self.clip, self._known = None, {}
