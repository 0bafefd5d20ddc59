"""Handles each event of the client. A refused event changes nothing."""

from collections.abc import Awaitable, Callable
from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

from ...orchestrator.session.live.spoken import Spoken
from ...transport.errors import unknown
from ..call import Call
from ..errors import APIError, invalid
from ..request.bodies import parse, threaded_if_large
from ..request.uploads import Uploads
from .formats import Decoder
from .items import Id
from .reports import Reports

MAX_SIDE_RESPONSES = 8  # Those outside the conversation, at once.
_ENVELOPE, _UNECHOED = ("type", "event_id"), ("seed", "inputs", "params")
Fields = dict[str, Any]


class Update(Struct):
    """`session.update`."""

    session: Fields


class Append(Struct):
    """`input_audio_buffer.append`."""

    audio: str


class Create(Struct):
    """`conversation.item.create`."""

    item: Fields
    previous_item_id: Id | None = None


class Named(Struct):
    """An event about one item."""

    item_id: Id


class Truncate(Named):
    """`conversation.item.truncate`."""

    audio_end_ms: Annotated[float, Meta(ge=0)]
    content_index: Literal[0] = 0


class Respond(Struct):
    """`response.create`."""

    response: Fields = {}


class ResponseOnly(Struct):
    """The fields of a response that are not also the session's."""

    conversation: Literal["auto", "none"] = "auto"
    input: Annotated[list[Fields], Meta(max_length=4096)] | None = None
    metadata: Fields | None = None


class Cancel(Struct):
    """`response.cancel`."""

    response_id: Id | None = None


class Handlers:
    """The client's side of one socket."""

    def __init__(self, call: Call, reports: Reports) -> None:
        self._call, self._reports = call, reports
        self._conversation, self._items = reports.conversation, reports.items
        self._put = reports.outbox.put
        self._decoder = Decoder(reports.config.session.audio.input.format)
        self._by_type: dict[str, Callable[[Fields], Awaitable[None]]] = {
            "session.update": self._update,
            "input_audio_buffer.append": self._append,
            "input_audio_buffer.commit": self._commit,
            "input_audio_buffer.clear": self._clear,
            "conversation.item.create": self._create,
            "conversation.item.retrieve": self._retrieve,
            "conversation.item.truncate": self._truncate,
            "conversation.item.delete": self._delete,
            "response.create": self._respond,
            "response.cancel": self._cancel,
        }

    async def handle(self, fields: Fields) -> None:
        if not isinstance(kind := fields.get("type"), str) or kind not in self._by_type:
            raise APIError(400, "invalid_event", unknown("event type", kind, self._by_type), "type")
        self._call.uploads = Uploads(self._call.service.options)  # The limits hold for each event.
        if kind != "input_audio_buffer.append":  # The audio before this event comes first.
            await self._conversation.caught_up()
        await self._by_type[kind]({k: v for k, v in fields.items() if k not in _ENVELOPE})

    async def _update(self, fields: Fields) -> None:
        reports, old = self._reports, self._reports.config
        config = reports.config = old.updated(await self._decoded(parse(fields, Update).session))
        self._conversation.configure(config.settings)
        if (format := config.session.audio.input.format) != old.session.audio.input.format:
            self._decoder = Decoder(format)
        warnings = {"warnings": config.warnings} if config.warnings else {}
        self._put("session.updated", session=config.view(), **warnings)

    async def _decoded(self, fields: Fields) -> Fields:
        """Decode the files among a session's `inputs` and `params`."""
        await self._call.decode({name: fields.get(name) for name in ("inputs", "params")})
        return fields

    async def _append(self, fields: Fields) -> None:
        text = parse(fields, Append).audio
        self._conversation.hear(await threaded_if_large(len(text), self._decoder.decode, text))

    async def _commit(self, fields: Fields) -> None:
        if (item := self._conversation.commit(answers=False)) is None:
            raise APIError(400, "input_audio_buffer_commit_empty", "the buffer has no audio")
        self._reports.committed(item)

    async def _clear(self, fields: Fields) -> None:
        self._conversation.clear()
        self._decoder = Decoder(self._reports.config.session.audio.input.format)
        self._put("input_audio_buffer.cleared")

    async def _create(self, fields: Fields) -> None:
        event, history = parse(fields, Create), self._conversation.history
        format = self._reports.config.session.audio.input.format
        item = await self._items.read(event.item, format, self._call.uploads)
        if history.find(item.id):
            message = f"the conversation already has an item {item.id!r}"
            raise APIError(400, "item_create_duplicate_item_id", message, "item.id")
        at = None if event.previous_item_id is None else 0
        if (previous := event.previous_item_id) and previous != "root":
            at = history.items.index(self._items.get(previous, "previous_item_id")) + 1
        self._conversation.add(item, at)
        self._reports.added(item)

    async def _retrieve(self, fields: Fields) -> None:
        id = parse(fields, Named).item_id
        if (item := self._conversation.history.find(id)) is None:
            message = f"the conversation has no item {id!r}"
            raise APIError(400, "item_retrieve_invalid_item_id", message, "item_id")
        self._put("conversation.item.retrieved", item=self._items.view(item))

    async def _truncate(self, fields: Fields) -> None:
        event = parse(fields, Truncate)
        if not (isinstance(item := self._items.get(event.item_id), Spoken) and item.has_sound):
            raise invalid("item_id", "only a spoken answer can be truncated")
        item.cut(event.audio_end_ms / 1000)
        end = round(min(event.audio_end_ms, item.seconds * 1000))
        self._put("conversation.item.truncated", item_id=item.id, content_index=0, audio_end_ms=end)

    async def _delete(self, fields: Fields) -> None:
        item = self._items.get(parse(fields, Named).item_id)
        self._conversation.history.items.remove(item)
        self._put("conversation.item.deleted", item_id=item.id)

    async def _respond(self, fields: Fields) -> None:
        given, conversation = parse(fields, Respond).response, self._conversation
        changes = {name: value for name, value in given.items() if value is not None}
        names = ResponseOnly.__struct_fields__
        own = parse({name: changes.pop(name, None) for name in names}, ResponseOnly)
        usual = self._reports.config
        config = usual.updated(await self._decoded(changes)) if changes else usual
        if not config.converses:
            raise invalid("type", "a transcription session has no responses")
        format, items = config.session.audio.input.format, None
        if own.input is not None:
            items = [await self._items.read(each, format, self._call.uploads) for each in own.input]
        if (kept := own.conversation == "auto") and conversation.is_answering:
            message = "the conversation already has a response under way"
            raise APIError(400, "conversation_already_has_active_response", message)
        if not kept and len(conversation.answers) - conversation.is_answering >= MAX_SIDE_RESPONSES:
            message = f"{MAX_SIDE_RESPONSES} responses outside the conversation are under way"
            raise APIError(429, "overloaded", message)
        # With the session's own settings, the answer may have been drafted already.
        is_usual = config.view() == usual.view() and changes.keys().isdisjoint(_UNECHOED)
        answer = conversation.answer(None if is_usual else config.settings, items, kept=kept)
        self._reports.started(answer, config, own.metadata, kept=kept)

    async def _cancel(self, fields: Fields) -> None:
        id, conversation = parse(fields, Cancel).response_id, self._conversation
        answer = conversation.answers.get(id) if id else conversation.last
        if answer is None or answer.status is not None:
            # LiveKit's cancel often arrives too late, and it ignores an error with this prefix.
            message = "Cancellation failed: no such response is under way"
            raise APIError(400, "response_cancel_not_active", message)
        answer.stop("cancelled")
