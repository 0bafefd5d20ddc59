"""Maps a chat's messages onto what the graph takes: a prompt, files and a history."""

from collections.abc import Callable
from typing import Any, Literal

from msgspec import Struct

from ...orchestrator.session.history import content_of
from ...orchestrator.session.roles import FILES
from ...stages.options.schemas import UNREAD
from ..errors import check_supported, invalid
from .building import RequestBuilder
from .uploads import Uploads

_PART_TYPES = ("text", "image_url", "input_audio", "audio_url", "video_url")


class Message(Struct):
    """A chat message. Other fields are ignored, since clients send an answer back as it came."""

    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | list[dict[str, Any]] | None = None
    name: str | None = None
    tool_calls: list[dict[str, Any]] | None = None
    tool_call_id: str | None = None
    reasoning_content: str | None = None
    audio: dict[str, Any] | None = None  # An earlier answer's sound.

    @property
    def transcript(self) -> str:
        return text if isinstance(text := (self.audio or {}).get("transcript"), str) else ""

    async def decoded(self, uploads: Uploads) -> dict[str, Any]:
        """Convert the message to transformers' format, with its files decoded."""
        content = self.content or self.transcript
        if isinstance(content, list):
            content = content_of([await _decoded_part(uploads, part) for part in content])
        message = {"role": self.role.replace("developer", "system"), "content": content}
        names = ["name", "tool_calls", "tool_call_id"]
        # Templates show a model the reasoning behind its calls. Other servers may refuse the field.
        names += ["reasoning_content"] * bool(self.tool_calls)
        return message | {name: value for name in names if (value := getattr(self, name))}


async def _decoded_part(uploads: Uploads, part: dict[str, Any]) -> dict[str, Any]:
    match part:
        case {"type": "text", "text": str(text)} | {"type": "refusal", "refusal": str(text)}:
            return {"type": "text", "text": text}
        case {"type": "image_url", "image_url": {"url": url} | url}:
            return {"type": "image", "image": await uploads.image("image_url", url)}
        case {"type": "audio_url", "audio_url": {"url": url} | url}:
            return {"type": "audio", "audio": await uploads.audio("audio_url", url)}
        case {"type": "input_audio", "input_audio": {"data": str(data)}}:
            url = data if data.startswith("data:") else f"data:;base64,{data}"
            return {"type": "audio", "audio": await uploads.audio("input_audio", url)}
        case {"type": "video_url", "video_url": {"url": url} | url}:
            return {"type": "video", "video": await uploads.value("video_url", "$bytes", url)}
    check_supported("messages", kind := part.get("type"), _PART_TYPES, " as the type of a part")
    raise invalid("messages", f"a part of the type {kind!r} lacks its `{kind}`")


async def put_conversation(
    builder: RequestBuilder, given: list[Message], uploads: Uploads, warn: Callable[[str], None]
) -> None:
    """Decode the messages, and put into the request all that its first stage can read."""
    messages = [await message.decoded(uploads) for message in given]
    if any(m.audio and not (m.content or m.transcript) for m in given):
        warn("messages: an answer's `audio.id` is not kept; send its `transcript` too")
    # A client sends back the pictures that a later stage has made, and the writer has never seen.
    for message in messages if builder.ready.schemas.get("image") == UNREAD else ():
        if message["role"] == "assistant" and isinstance(parts := message["content"], list):
            message["content"] = content_of([p for p in parts if p["type"] != "image"])
            warn(f"messages: stage {builder.stage!r} does not see earlier answers' pictures")
    has_memory = builder.takes("history") or builder.takes("messages")
    if messages[1:] and not has_memory and builder.subgraph.stages[builder.stage].makes_media:
        warn(f"messages: stage {builder.stage!r} reads only the last of them")
        messages = messages[-1:]
    _put_messages(builder, messages)


def _put_messages(builder: RequestBuilder, messages: list[dict[str, Any]]) -> None:
    """Put decoded messages into the request.

    Where it can, the last message's text becomes the input `prompt`, so that every edge that reads
    `prompt` works. Its files become `image`, `audio` or `video`, and earlier messages `history`.
    """
    *history, last = messages
    content = last["content"]
    if builder.is_mapped("messages"):
        builder.put_mapped_messages(messages)
        return
    for kind, names in FILES.items():
        parts = content if isinstance(content, list) else []
        files = [part[kind] for part in parts if part["type"] == kind]
        name = next(filter(builder.is_mapped, names), None)
        if files and (name or not builder.takes("messages")):
            builder.put(name or kind, files if files[1:] or name == "images" else files[0])
            content = content_of([part for part in parts if part["type"] != kind])
    is_prompt = isinstance(content, str) and last["role"] == "user" and "name" not in last
    if is_prompt and (not history or builder.takes("history")):
        if content or content is last["content"]:  # A message of only files has no prompt.
            builder.put_prompt(content)
        builder.put("history", history or None, "messages")
    elif builder.takes("messages"):
        builder.put("messages", [*history, last | {"content": content}])
    else:
        raise invalid("messages", f"stage {builder.stage!r} takes one message, from the user")
