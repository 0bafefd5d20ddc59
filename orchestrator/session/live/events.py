"""What a live conversation reports. An `id` names the user's turn, or the answer."""

from typing import Literal, Protocol

from msgspec import Struct

from ....stages.types.text import Usage
from ....stages.types.tools import ToolCall
from ....transport.errors import OmniError
from ....transport.values.audio import Audio


class SpeechStarted(Struct, frozen=True):
    """The user has begun to speak, so playback should stop. `at` counts seconds of sent audio."""

    id: str
    at: float


class SpeechStopped(Struct, frozen=True):
    """The user's turn has ended."""

    id: str
    at: float


class Transcript(Struct, frozen=True):
    """What the user said in a turn. The text is empty for a cough, and after an `error`."""

    id: str
    text: str
    error: OmniError | None = None


class AnswerStarted(Struct, frozen=True):
    """An answer has begun. It ends with one `AnswerDone`."""

    id: str


class AnswerText(Struct, frozen=True):
    """The next part of an answer's text, which runs ahead of its sound."""

    id: str
    text: str


class AnswerAudio(Struct, frozen=True):
    """The next part of an answer's sound."""

    id: str
    audio: Audio


Status = Literal["completed", "length", "interrupted", "cancelled", "failed"]


class AnswerDone(Struct, frozen=True):
    """An answer has ended. `text` is all that was written, whether or not it was heard."""

    id: str
    status: Status  # "interrupted" is by the user's speech, and "length" by a limit on tokens.
    text: str
    tool_calls: list[ToolCall]
    usage: Usage | None
    warnings: list[str]
    error: OmniError | None = None


LiveEvent = (
    SpeechStarted
    | SpeechStopped
    | Transcript
    | AnswerStarted
    | AnswerText
    | AnswerAudio
    | AnswerDone
)


class Sink(Protocol):
    """Where a conversation's events go."""

    def put(self, event: LiveEvent) -> None: ...

    async def send(self, event: AnswerText | AnswerAudio) -> None:
        """Pass on a part of an answer, and wait for as long as the reader is behind."""

    def close(self, error: OmniError) -> None:
        """The session has ended, and no event follows."""
