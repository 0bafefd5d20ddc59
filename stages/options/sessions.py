"""The options under a config's `sessions`."""

from typing import Self

from msgspec import Struct, structs

from .common import Count, Seconds, Size, size_in_bytes


class SessionOptions(Struct, frozen=True, forbid_unknown_fields=True):
    """The limits of conversations, in Python and on `/v1/realtime`."""

    max_sessions: Count = 1024
    """Sessions that are open at once. One more gets `Overloaded`, or 429 over HTTP."""
    max_history: Size = "32MiB"
    """The memory of one session's history, beyond which its oldest turns go, with a warning."""
    max_idle_seconds: Seconds = 3600
    """A session that has had no turn and no audio for this long is closed."""
    max_speech_seconds: Seconds = 480
    """The longest turn of live audio. Turn detection ends the turn there; without it, more audio
    is refused."""

    def resolved(self) -> Self:
        return structs.replace(self, max_history=size_in_bytes("max_history", self.max_history))
