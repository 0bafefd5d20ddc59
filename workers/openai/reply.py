"""One streamed reply: its events, and the text and reasoning that they add up to."""

from typing import Any

from msgspec import Struct

from ...stages.types.text import Usage
from ...transport.errors import StageError
from ..text.output.answer import END_THINK, THINK

# Far more than tokens have on average, so only a server that ignores max_tokens gets there.
TOKEN_CHARACTERS = 256
MAX_CHARACTERS = 2**26


class _Delta(Struct):
    content: str | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None  # some servers send both


class _Choice(Struct):
    delta: _Delta | None = None
    text: str | None = None
    finish_reason: str | None = None


class _Details(Struct):
    cached_tokens: int | None = None


class _Usage(Struct):
    prompt_tokens: int
    completion_tokens: int
    total_tokens: int
    prompt_tokens_details: _Details | None = None


class Event(Struct):
    choices: list[_Choice] | None = None
    usage: _Usage | None = None
    error: Any = None
    object: str | None = None


class Reply:
    """A leading reasoning block is kept out of the text. `thinking`: the prompt has opened one."""

    def __init__(self, max_tokens: int | None, thinking: bool) -> None:
        self.finish_reason: str | None = None
        self.usage: Usage | None = None
        self.size = 0  # characters so far
        self.thinking = self._thought = thinking
        self._limit = min((max_tokens or MAX_CHARACTERS) * TOKEN_CHARACTERS, MAX_CHARACTERS)
        self._reasoning: list[str] = []
        self._blank: list[str] = []  # part of the text, unless there turns out to be reasoning
        self._held = ""
        self._begun = False  # it is settled where the text starts

    @property
    def reasoning(self) -> str:
        return "".join(self._reasoning).strip()

    def add(self, event: Event) -> str:
        """Returns the new text."""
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
            self._reasoning.append(thought)
            self._thought = True
        self.finish_reason = choice.finish_reason
        return content if self._begun else self._pass_reasoning(content)

    def _pass_reasoning(self, content: str) -> str:
        text, self._held = self._held + content, ""
        if not self.thinking and text.lstrip().startswith(THINK):
            text = text.lstrip().removeprefix(THINK)
            self.thinking = self._thought = True
        if self.thinking:
            thought, end, text = text.partition(END_THINK)
            if not end:
                thought, self._held = thought[: -len(END_THINK)], thought[-len(END_THINK) :]
            self._reasoning.append(thought)
            self.thinking = not end
        if self.thinking:
            return ""
        start = text.lstrip()
        self._blank.append(text.removesuffix(start))
        if THINK.startswith(start) and not self.finish_reason:
            self._held = start
            return ""
        self._begun = True
        return start if self._thought else "".join(self._blank) + start
