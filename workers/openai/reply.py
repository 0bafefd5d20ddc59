"""The events of a streamed reply, and the text and reasoning that they add up to."""

import io
from typing import Any

from msgspec import Struct

from ...stages.types.text import Usage
from ...transport.errors import StageError
from ..model.reasoning import ReasoningSplitter

# A token has far fewer characters on average, so only a server that ignores max_tokens gets here.
TOKEN_CHARACTERS = 256
MAX_CHARACTERS = 2**26


class _Delta(Struct):
    """The new content in a chat event."""

    content: str | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None  # Some servers send both fields.


class _Choice(Struct):
    """A chat event has a `delta`, and a completion event has `text`."""

    delta: _Delta | None = None
    text: str | None = None
    finish_reason: str | None = None


class _Details(Struct):
    """The breakdown of the prompt's tokens."""

    cached_tokens: int | None = None


class _Usage(Struct):
    """Token counts, as the server reports them."""

    prompt_tokens: int
    completion_tokens: int
    total_tokens: int
    prompt_tokens_details: _Details | None = None


class Event(Struct):
    """The fields that the engine reads from one server-sent event."""

    choices: list[_Choice] | None = None
    usage: _Usage | None = None
    error: Any = None
    object: str | None = None


class Reply:
    """Adds up the events of one attempt at a call.

    `thinking` says that the prompt has opened a reasoning block. `streamed` is the text that
    earlier attempts have sent to the caller, which this reply must start with."""

    def __init__(self, max_tokens: int | None, thinking: bool, streamed: str = "") -> None:
        self.finish_reason: str | None = None
        self.usage: Usage | None = None
        self.size = 0  # Characters received, reasoning included.
        self.splitter = ReasoningSplitter(thinking)
        self.text = io.StringIO()
        self._streamed = streamed
        self._limit = min((max_tokens or MAX_CHARACTERS) * TOKEN_CHARACTERS, MAX_CHARACTERS)

    def add(self, event: Event) -> str:
        """Return the event's text, less what earlier attempts have streamed."""
        if usage := event.usage:
            cached = (usage.prompt_tokens_details or _Details()).cached_tokens or 0
            counts = usage.prompt_tokens, usage.completion_tokens, usage.total_tokens
            self.usage = Usage(*counts, cached)
        if not event.choices or self.finish_reason:
            return ""
        choice = event.choices[0]
        delta = choice.delta or _Delta(choice.text)
        thought, content = delta.reasoning_content or delta.reasoning or "", delta.content or ""
        self.size += len(thought) + len(content)
        if self.size > self._limit:
            raise StageError(
                f"the reply went on past {self._limit} characters; the server ignores max_tokens"
            )
        if thought:
            self.splitter.chunks.append(thought)
        self.finish_reason = choice.finish_reason
        text = self.splitter.add(content, last=bool(self.finish_reason))
        start = self.text.tell()
        # The last event must cover all that is left of the streamed text.
        known = self._streamed[start : None if self.finish_reason else start + len(text)]
        if not text.startswith(known):
            raise StageError("the stream broke off, and the next try contradicted its text")
        self.text.write(text)
        return text[len(known) :]
