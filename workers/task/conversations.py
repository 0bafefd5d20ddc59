"""Replaces the sound in a conversation with its transcripts, for a model that reads only text."""

from collections.abc import Callable
from typing import Any

from ...transport.errors import InvalidRequest
from ..text.messages import KINDS, content_of

_SOUNDS = [name for name, kind in KINDS.items() if kind == "audio"]


def transcribed(messages: Any, transcribe: Callable[[Any], str]) -> list[dict[str, Any]]:
    """Return the messages with a text part in place of each sound. Nothing else changes."""
    if not isinstance(messages, list) or not all(isinstance(each, dict) for each in messages):
        raise InvalidRequest("messages: expected a list of mappings")
    return [_message(message, transcribe) for message in messages]


def _message(message: dict[str, Any], transcribe: Callable[[Any], str]) -> dict[str, Any]:
    parts = message.get("content")
    if not isinstance(parts, list) or not any(_kind(part) in _SOUNDS for part in parts):
        return message
    parts = [
        {"type": "text", "text": transcribe(content_of(part.get(part["type"])))}
        if _kind(part) in _SOUNDS
        else part
        for part in parts
    ]
    if all(_kind(part) == "text" and isinstance(part.get("text"), str) for part in parts):
        return message | {"content": "\n".join(part["text"] for part in parts if part["text"])}
    return message | {"content": parts}


def _kind(part: Any) -> Any:
    return part.get("type") if isinstance(part, dict) else None
