"""A session's messages, bounded in size."""

import secrets
from bisect import bisect_left
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from operator import attrgetter
from typing import Any

from ...stages.types.history import Message, alternating, as_parts, turn_starts, without_oldest
from ...stages.types.tools import calls_in
from ...transport.errors import InvalidRequest
from ...transport.values.copying import size_of
from ..config.arguments import copied

MAX_MESSAGES = 4096
MAX_FILES = 48  # A text stage reads 64 of a kind, and the next turn may bring more.
_ROLES = ("system", "user", "assistant", "tool")


def new_id(kind: str) -> str:
    return f"{kind}_{secrets.token_hex(12)}"


@dataclass(eq=False)
class Item:
    """One message of a history. A change replaces `message`, since requests may still hold it."""

    message: Message
    id: str = field(default_factory=lambda: new_id("item"))
    unread: bool = False  # The message has yet to pass the stages in front of the language model.

    def __post_init__(self) -> None:
        self.replace(self.message)

    def replace(self, message: Message) -> None:
        self.message, self.size = message, size_of(message)
        self.files = sum(part["type"] != "text" for part in as_parts(message["content"]))

    @property
    def is_empty(self) -> bool:
        """Whether no model should see the item: a cough, or an answer that nobody heard."""
        message = self.message
        return not (message["content"] or message.get("tool_calls") or message["role"] == "tool")


class History:
    """The items in order. Beyond a limit the oldest turns go, and the system messages stay."""

    def __init__(self, max_bytes: int) -> None:
        self.items: list[Item] = []
        self._max_bytes = max_bytes
        self._warnings: list[str] = []

    def __iter__(self) -> Iterator[Item]:
        """Iterate over the items that a model sees."""
        return (item for item in self.items if not item.is_empty)

    def export(self) -> list[Message]:
        """Return a copy of the messages. An answer's text and its calls make one message."""
        messages: list[Message] = []
        for message in (item.message for item in self):
            is_call = bool(messages) and not message["content"] and "tool_calls" in message
            messages += alternating([messages.pop(), message]) if is_call else [message]
        return copied("history", messages)

    def find(self, id: str) -> Item | None:
        return next((item for item in self.items if item.id == id), None)

    def add(self, items: Iterable[Item], at: int | None = None) -> None:
        """Insert items, by default at the end. Refuse them if dropping turns cannot make room."""
        at = len(self.items) if at is None else at
        items = [*self.items[:at], *items, *self.items[at:]]
        self.items = self.fitting(items)
        if lost := len(items) - len(self.items):
            self._warnings = [
                f"the history outgrew {self._excess(items)}, so its oldest turns were dropped "
                f"({lost} of its messages)"
            ]

    def fitting(self, items: list[Item]) -> list[Item]:
        """Return the items without the fewest old turns that must go."""
        if not (excess := self._excess(items)):
            return items
        counts = turn_starts([item.message for item in items])
        first = bisect_left(counts, True, key=lambda n: not self._excess(_without_oldest(items, n)))
        if first == len(counts):
            raise InvalidRequest(f"the last turn and the system messages alone exceed {excess}")
        return _without_oldest(items, counts[first])

    def drop(self, read: list[Item], count: int) -> None:
        """Forget the `count` oldest messages of those that a language model was given."""
        gone = set(read).difference(_without_oldest(read, count))
        self.items = [item for item in self.items if item not in gone]

    def take_warnings(self) -> list[str]:
        warnings, self._warnings = self._warnings, []
        return warnings

    def _excess(self, items: list[Item]) -> str | None:
        """Name the limit that these items exceed, if any."""
        if len(items) > MAX_MESSAGES:
            return f"the limit of {MAX_MESSAGES} messages"
        if sum(map(attrgetter("files"), items)) > MAX_FILES:
            return f"the limit of {MAX_FILES} pictures, sounds and videos"
        if sum(map(attrgetter("size"), items)) > self._max_bytes:
            return f"sessions.max_history, which is {self._max_bytes} bytes"
        return None


def _without_oldest(items: list[Item], count: int) -> list[Item]:
    return without_oldest(items, count, attrgetter("message"))


def content_of(parts: list[dict[str, Any]]) -> str | list[dict[str, Any]]:
    """Return a message's content: the parts, or their text if they hold no file."""
    is_plain = all(part["type"] == "text" for part in parts)
    return "\n".join(part["text"] for part in parts) if is_plain else parts


def text_in(message: Message) -> str:
    parts = as_parts(message["content"])
    return "\n".join(part["text"] for part in parts if part["type"] == "text")


def checked_messages(name: str, given: Any) -> list[Message]:
    """Return a copy of a caller's messages, or raise if a later turn could not use them."""
    if not isinstance(given, list | tuple) or not all(isinstance(m, Mapping) for m in given):
        raise InvalidRequest(f"{name}: expected a list of messages, each with a role and a content")
    messages: list[Message] = copied(name, list(given))
    for at, message in enumerate(messages):
        role = message["role"] = (
            "system" if message.get("role") == "developer" else message.get("role")
        )
        if role not in _ROLES:
            raise InvalidRequest(f"{name}[{at}].role: expected one of {', '.join(_ROLES)}")
        if message.get("content") is None and calls_in(message):
            message["content"] = ""
        content = message.get("content")
        if not (
            isinstance(content, str) or (isinstance(content, list) and all(map(_is_part, content)))
        ):
            problem = "expected a text, or a list of parts that each have a `type`"
            raise InvalidRequest(f"{name}[{at}].content: {problem}")
        calls_in(message)
    return messages


def _is_part(part: Any) -> bool:
    kind = part.get("type") if isinstance(part, dict) else None
    return isinstance(part.get("text") if kind == "text" else kind, str)
