"""Converts between the protocol's items and those of a session's history."""

from typing import Annotated, Any, Literal
from weakref import WeakSet

from msgspec import Meta, Struct

from ...orchestrator.session.history import Item, checked_messages, content_of, new_id, text_in
from ...orchestrator.session.live.conversation import Conversation
from ...orchestrator.session.live.spoken import Spoken
from ...orchestrator.session.live.utterance import Utterance
from ...transport.values.audio import Audio
from ..errors import invalid
from ..request.bodies import parse, threaded_if_large
from ..request.uploads import Uploads
from .formats import Decoder, Format

Id = Annotated[str, Meta(min_length=1, max_length=256)]
View = dict[str, Any]


class Part(Struct):
    """One part of a message's content."""

    type: Literal["input_text", "output_text", "text", "input_audio", "output_audio", "input_image"]
    text: str | None = None
    transcript: str | None = None
    audio: str | None = None
    image_url: str | None = None
    detail: str | None = None  # The model's own processor decides on a picture's size.


class GivenItem(Struct):
    """An item from the client."""

    type: Literal["message", "function_call", "function_call_output", "item_reference"] = "message"
    id: Id | None = None
    role: Literal["system", "user", "assistant"] | None = None
    content: list[Part] | None = None
    call_id: Id | None = None
    name: str | None = None
    arguments: str | None = None
    output: str | None = None
    # Clients send these back as they came.
    object: str | None = None
    status: str | None = None


class Items:
    """Reads the client's items, and shows it the history's."""

    def __init__(self, conversation: Conversation) -> None:
        self._conversation, self._history = conversation, conversation.history
        self._shown: WeakSet[Item] = WeakSet()

    def get(self, id: str, field: str = "item_id") -> Item:
        if (item := self._history.find(id)) is None:
            raise invalid(field, f"the conversation has no item {id!r}")
        return item

    async def read(self, fields: dict[str, Any], format: Format, uploads: Uploads) -> Item:
        """Decode an item. A reference gives the history's own."""
        given = parse(fields, GivenItem)
        id, message = given.id or new_id("item"), dict[str, Any]()
        match given:
            case GivenItem("item_reference", str()):
                return self.get(id, "input")
            case GivenItem("message", role=str(role), content=list(parts)):
                return await self._message(id, role, parts, format=format, uploads=uploads)
            case GivenItem("function_call", name=str(name), arguments=str(arguments)):
                call = {"id": given.call_id or new_id("call"), "type": "function"}
                calls = [call | {"function": {"name": name, "arguments": arguments}}]
                message = {"role": "assistant", "content": "", "tool_calls": calls}
            case GivenItem("function_call_output", call_id=str(call_id), output=str(output)):
                message = {"role": "tool", "tool_call_id": call_id, "content": output}
            case _:
                raise invalid("item", f"an item of the type {given.type!r} lacks one of its fields")
        return Item(checked_messages("item", [message])[0], id)

    async def _message(
        self, id: str, role: str, given: list[Part], *, format: Format, uploads: Uploads
    ) -> Item:
        parts, clips = list[dict[str, Any]](), list[Audio]()
        for part in given:
            if (text := part.transcript if part.text is None else part.text) is not None:
                parts.append({"type": "text", "text": text})
            elif role == "user" and part.audio is not None:
                clips.append(
                    await threaded_if_large(len(part.audio), Decoder(format).decode, part.audio)
                )
            elif role == "user" and part.image_url is not None:
                if not self._conversation.roles.reads_pictures:
                    raise invalid("item", "this pipeline's language model reads no pictures")
                parts.append(
                    {"type": "image", "image": await uploads.image("image_url", part.image_url)}
                )
            else:
                raise invalid("item", f"a part of the type {part.type!r} lacks its text or data")
        if clips:
            return self._conversation.utterance(id, Audio.join(clips), parts)
        return Item({"role": role, "content": content_of(parts)}, id, unread=role == "user")

    def previous_id(self, item: Item) -> str | None:
        """Return the id of the last earlier item that the client has been told of."""
        items = self._history.items
        earlier = items[: items.index(item)] if item in items else items
        return next((each.id for each in reversed(earlier) if each in self._shown), None)

    def view(self, item: Item, status: str = "completed") -> View:
        """Return an item as the protocol has it. Its sound and pictures are left out."""
        message, view = item.message, {"id": item.id, "object": "realtime.item", "status": status}
        self._shown.add(item)
        if calls := message.get("tool_calls"):
            return view | {
                "type": "function_call",
                "call_id": calls[0]["id"],
                **calls[0]["function"],
            }
        if message["role"] == "tool":
            fields = {"call_id": message["tool_call_id"], "output": message["content"]}
            return view | {"type": "function_call_output", **fields}
        part: dict[str, Any]
        if isinstance(item, Utterance):
            part = {"type": "input_audio", "transcript": item.transcript}
        elif isinstance(item, Spoken) and item.has_sound:
            part = {"type": "output_audio", "transcript": message["content"]}
        else:
            kind = "output_text" if message["role"] == "assistant" else "input_text"
            part = {"type": kind, "text": text_in(message)}
        return view | {"type": "message", "role": message["role"], "content": [part]}
