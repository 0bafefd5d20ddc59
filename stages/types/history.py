"""Shortens and tidies a conversation, for the language models' argument `fit_history`.

A turn starts at a user's message, and holds the answers and tool results that follow it.
"""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from msgspec import structs

Message = dict[str, Any]
T = TypeVar("T")


def as_parts(content: Any) -> Any:
    """Return a message's content as a list of parts."""
    return [{"type": "text", "text": content}] if isinstance(content, str) else content or []


def turn_starts(messages: Sequence[Message]) -> list[int]:
    """Return how many messages, system messages aside, precede each turn after the first."""
    roles = (message["role"] for message in messages if message["role"] != "system")
    return [at for at, role in enumerate(roles) if at and role == "user"]


def without_oldest(items: Sequence[T], count: int, message_of: Callable[[T], Message]) -> list[T]:
    """Drop the first `count` items that are not system messages."""
    others = [at for at, item in enumerate(items) if message_of(item)["role"] != "system"]
    dropped = set(others[:count])
    return [item for at, item in enumerate(items) if at not in dropped]


def shortenings(request: Any) -> list[int]:
    """Return each number of messages that a request could lose, the smallest first."""
    if not request.fit_history:
        return []
    return turn_starts(request.messages or [*(request.history or ()), {"role": "user"}])


def shortened(request: Any, count: int) -> Any:
    name = "messages" if request.messages else "history"
    kept = without_oldest(getattr(request, name) or (), count, lambda message: message)
    return structs.replace(request, **{name: kept})


def dropped_warning(count: int) -> str:
    lost = "message was" if count == 1 else f"{count} messages were"
    return f"the conversation outgrew the model's context, so its oldest {lost} dropped"


def alternating(messages: list[Message]) -> list[Message]:
    """Join neighbours that have the same role, which many chat templates refuse."""
    joined: list[Message] = []
    for message in messages:
        last, role = joined[-1] if joined else {}, message["role"]
        if role == "tool" or (last.get("role"), last.get("name")) != (role, message.get("name")):
            joined.append(message)
            continue
        contents = [each["content"] for each in (last, message) if each["content"]]
        if all(isinstance(each, str) for each in contents):
            content: Any = "\n".join(contents)
        else:
            content = [part for each in contents for part in as_parts(each)]
        calls = [call for each in (last, message) for call in each.get("tool_calls") or ()]
        joined[-1] = last | {"content": content} | ({"tool_calls": calls} if calls else {})
    return joined
