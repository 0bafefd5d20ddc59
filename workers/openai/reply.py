"""The events of a streamed reply, and the text and reasoning that they add up to."""

import io
from typing import Any

from msgspec import Struct

from ...stages.types.openai import OpenAIRequest
from ...stages.types.text import Usage
from ...transport.errors import StageError
from ...transport.messages import TextDelta
from ..model.reasoning import ReasoningSplitter

# A token has far fewer characters on average, so only a server that ignores max_tokens gets here.
TOKEN_CHARACTERS = 256
MAX_CHARACTERS = 2**26


class _Function(Struct):
    """A call's name, and the next part of its arguments."""

    name: str | None = None
    arguments: str | None = None


class _CallPart(Struct):
    """What one event adds to a tool call."""

    index: int | None = None
    id: str | None = None
    function: _Function | None = None


class _Token(Struct):
    """A token and its log-probability."""

    token: str
    logprob: float | None = None
    bytes: list[int] | None = None
    top_logprobs: "list[_Token] | None" = None

    def entry(self) -> dict[str, Any]:
        data = self.bytes or [*self.token.encode()]
        logprob = -9999.0 if self.logprob is None else self.logprob
        return {"token": self.token, "logprob": logprob, "bytes": data}


class _Logprobs(Struct):
    """A chat event has `content`, and a completion event that or the three lists."""

    content: list[_Token] | None = None
    tokens: list[str] = []
    token_logprobs: list[float | None] = []
    top_logprobs: list[dict[str, float] | None] | None = None

    def entries(self, count: int) -> list[dict[str, Any]]:
        tops = ([_Token(*pair) for pair in (top or {}).items()] for top in self.top_logprobs or ())
        lists = zip(self.tokens, self.token_logprobs, strict=False)
        tokens = self.content or [_Token(*pair, None, next(tops, [])) for pair in lists]
        return [
            token.entry() | {"top_logprobs": [t.entry() for t in token.top_logprobs or ()][:count]}
            for token in tokens
        ]


class _Delta(Struct):
    """The new content in a chat event."""

    content: str | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None  # Some servers send both fields.
    tool_calls: list[_CallPart] | None = None


class _Choice(Struct):
    """A chat event has a `delta`, and a completion event has `text`."""

    delta: _Delta | None = None
    text: str | None = None
    finish_reason: str | None = None
    logprobs: _Logprobs | None = None


class _Details(Struct):
    """The breakdown of the prompt's or the answer's tokens."""

    cached_tokens: int | None = None
    reasoning_tokens: int | None = None


class _Usage(Struct):
    """Token counts, as the server reports them."""

    prompt_tokens: int
    completion_tokens: int
    total_tokens: int
    prompt_tokens_details: _Details | None = None
    completion_tokens_details: _Details | None = None


class Event(Struct):
    """The fields that the engine reads from one server-sent event."""

    choices: list[_Choice] | None = None
    usage: _Usage | None = None
    error: Any = None
    object: str | None = None


class _Resumed:
    """A text of which earlier attempts have streamed the start, which this one must repeat."""

    def __init__(self, streamed: str) -> None:
        self._streamed, self._text = streamed, io.StringIO()

    @property
    def whole(self) -> str:
        return self._text.getvalue()

    @property
    def streamed(self) -> str:
        return max(self._streamed, self.whole, key=len)

    def add(self, text: str, last: bool) -> str:
        """Return the part of `text` that is new. The `last` part must cover all that is left."""
        start = self._text.tell()
        known = self._streamed[start : None if last else start + len(text)]
        if not text.startswith(known):
            raise StageError("the stream broke off, and the next try contradicted its text")
        self._text.write(text)
        return text[len(known) :]


class Reply:
    """Adds up the events of one attempt at a call.

    `thinking` says that the prompt has opened a reasoning block. `earlier` is the attempt before,
    if its text was streamed to the caller."""

    def __init__(
        self, request: OpenAIRequest, thinking: bool, earlier: "Reply | None" = None
    ) -> None:
        self.finish_reason: str | None = None
        self.usage: Usage | None = None
        self.reasoning_tokens = 0
        self.size = 0  # Characters received, reasoning and calls included.
        self.splitter = ReasoningSplitter(thinking)
        self.text: _Resumed = _Resumed(earlier.text.streamed if earlier else "")
        self._reasoning: _Resumed = _Resumed(earlier._reasoning.streamed if earlier else "")
        self.calls: dict[int, tuple[str, str, list[str]]] = {}  # An id, a name, and arguments.
        self.logprobs: list[dict[str, Any]] = []
        self._waiting: list[dict[str, Any]] = []  # Those of text that the splitter holds back.
        self._request = request
        self._limit = min((request.max_tokens or MAX_CHARACTERS) * TOKEN_CHARACTERS, MAX_CHARACTERS)

    def add(self, event: Event) -> TextDelta:
        """Return what the event adds, less what earlier attempts have streamed."""
        if usage := event.usage:
            cached = (usage.prompt_tokens_details or _Details()).cached_tokens or 0
            counts = usage.prompt_tokens, usage.completion_tokens, usage.total_tokens
            self.usage = Usage(*counts, cached)
            details = usage.completion_tokens_details or _Details()
            self.reasoning_tokens = details.reasoning_tokens or 0
        if not event.choices or self.finish_reason:
            return TextDelta("")
        choice = event.choices[0]
        delta = choice.delta or _Delta(choice.text)
        thought, content = delta.reasoning_content or delta.reasoning or "", delta.content or ""
        self.size += len(thought) + len(content) + sum(map(self._add_call, delta.tool_calls or ()))
        if self.size > self._limit:
            raise StageError(
                f"the reply went on past {self._limit} characters; the server ignores max_tokens"
            )
        if thought:
            self.splitter.chunks.append(thought)
        self.finish_reason = choice.finish_reason
        last = bool(self.finish_reason)
        text = self.splitter.add(content, last)
        if self.splitter.thinking:
            self._waiting = []
        elif content and choice.logprobs and self._request.token_logprobs:
            self._waiting += choice.logprobs.entries(self._request.top_logprobs)
        entries: list[dict[str, Any]] = []
        if text:
            entries, self._waiting = self._waiting, []
            self.logprobs += entries
        thought = self.splitter.take_reasoning() if self._request.stream_reasoning else ""
        text, thought = self.text.add(text, last), self._reasoning.add(thought, last)
        return TextDelta(
            text, reasoning=thought or None, logprobs=entries if text and entries else None
        )

    def _add_call(self, part: _CallPart) -> int:
        """Add a part of a call, and return its size. Without an index, an id starts a call."""
        index = len(self.calls) - (not part.id) if part.index is None else part.index
        id, name, arguments = self.calls.get(index, ("", "", []))
        function = part.function or _Function()
        arguments.append(function.arguments or "")
        self.calls[index] = id or part.id or "", name or function.name or "", arguments
        return len(arguments[-1]) + 1
