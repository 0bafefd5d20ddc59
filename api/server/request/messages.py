"""From a chat's messages to what the graph takes: a prompt, files, and the turns before."""

from typing import Any, Literal

from msgspec import Struct

from ..errors import invalid, unsupported
from .building import Order
from .uploads import Intake

_PARTS = ("text", "image_url", "input_audio", "audio_url")


class Message(Struct):
    """Clients send an answer back with all its fields, so others are passed over."""

    role: Literal["system", "developer", "user", "assistant"]
    content: str | list[dict[str, Any]] = ""
    name: str | None = None


async def decoded(intake: Intake, messages: list[Message]) -> list[dict[str, Any]]:
    turns = []
    for message in messages:
        content: Any = message.content
        if isinstance(content, list):
            content = [await _part(intake, part) for part in content]
        turn = {"role": message.role.replace("developer", "system"), "content": _simplest(content)}
        turns.append(turn | {"name": message.name} if message.name else turn)
    return turns


async def _part(intake: Intake, part: dict[str, Any]) -> dict[str, Any]:
    match part:
        case {"type": "text", "text": str(text)}:
            return {"type": "text", "text": text}
        case {"type": "image_url", "image_url": {"url": url} | url}:
            return {"type": "image", "image": await intake.image("image_url", url)}
        case {"type": "audio_url", "audio_url": {"url": url} | url}:
            return {"type": "audio", "audio": await intake.audio("audio_url", url)}
        case {"type": "input_audio", "input_audio": {"data": str(data)}}:
            url = data if data.startswith("data:") else f"data:;base64,{data}"
            return {"type": "audio", "audio": await intake.audio("input_audio", url)}
    if (kind := part.get("type")) in _PARTS:
        raise invalid("messages", f"a part of the type {kind!r} lacks its `{kind}`")
    raise unsupported("messages", kind, _PARTS, " as the type of a part")


def _simplest(content: Any) -> Any:
    if isinstance(content, list) and all(part["type"] == "text" for part in content):
        return "\n".join(part["text"] for part in content)
    return content


def put_turns(order: Order, stage: str, turns: list[dict[str, Any]]) -> None:
    """The last turn's text is the graph's `prompt`, so that every edge that reads it works."""
    if order.reads(stage, "messages"):
        order.put(stage, "messages", turns)
        if order.reads(stage, "prompt") and isinstance(turns[-1]["content"], str):
            order.put_prompt(turns[-1]["content"])
        return
    *history, last = turns
    content = last["content"]
    for kind, names in (("image", ("image", "images")), ("audio", ("audio",))):
        parts = content if isinstance(content, list) else []
        files = [part[kind] for part in parts if part["type"] == kind]
        name = next((name for name in names if order.reads(stage, name)), None)
        if files and (name or not order.takes(stage, "messages")):
            order.put(stage, name or kind, files if files[1:] or name == "images" else files[0])
            content = _simplest([part for part in parts if part["type"] != kind])
    plain = isinstance(content, str) and last["role"] == "user" and "name" not in last
    if plain and (not history or order.takes(stage, "history")):
        if content or content is last["content"]:
            order.put_prompt(content)
        order.put(stage, "history", history or None, "messages")
    elif order.takes(stage, "messages"):
        order.put(stage, "messages", [*history, last | {"content": content}])
    else:
        raise invalid("messages", f"stage {stage!r} takes one message, from the user")
