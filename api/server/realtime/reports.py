"""Turns what a live conversation reports into the protocol's events."""

from dataclasses import dataclass, field
from typing import Any

from msgspec import structs

from ...orchestrator.session.history import Item
from ...orchestrator.session.live import events
from ...orchestrator.session.live.answer import LiveAnswer
from ...orchestrator.session.live.conversation import Conversation
from ...orchestrator.session.live.requests import Submit
from ...orchestrator.session.live.utterance import Utterance
from ...orchestrator.session.state import SessionState
from ...transport.errors import DeadlineExceeded, OmniError
from ...transport.values.audio import Audio
from ..errors import APIError, as_api_error
from ..routes.speech import Voice
from .config import Config
from .formats import Encoder
from .items import Items, View
from .outbox import Outbox

_DELTA_S = 0.5  # Of sound in one event. Many clients refuse a message of over 1 MiB.
_MAX_UNSENT = 2**17  # An answer waits while this much of it has not reached the socket.
_GOING_AWAY, _NORMAL = 1001, 1000
# A response's `status`, and its reason.
_ENDINGS = {
    "completed": ("completed", None),
    "length": ("incomplete", "max_output_tokens"),
    "interrupted": ("cancelled", "turn_detected"),
    "cancelled": ("cancelled", "client_cancelled"),
    "failed": ("failed", None),
}


@dataclass
class _Response:
    """A response that is under way."""

    answer: LiveAnswer
    view: View
    encoder: Encoder
    kept: bool  # Its items join the conversation.
    has_message: bool = False
    output: list[View] = field(default_factory=list)

    @property
    def place(self) -> dict[str, Any]:
        ids = {"response_id": self.answer.id, "item_id": self.answer.item.id}
        return ids | {"output_index": 0, "content_index": 0}

    def part(self, text: str) -> dict[str, Any]:
        if self.answer.item.has_sound:
            return {"type": "audio", "transcript": text}
        return {"type": "text", "text": text}


class Reports:
    """Owns one socket's conversation, and is the sink of its events."""

    def __init__(self, state: SessionState, config: Config, submit: Submit) -> None:
        self.config, self.outbox = config, Outbox()
        self.conversation = Conversation(state, config.settings, self, submit)
        self.items = Items(self.conversation)
        self._responses: dict[str, _Response] = {}
        self._id = config.view()["id"].replace("sess", "conv")

    # From the conversation.

    def put(self, event: events.LiveEvent) -> None:
        put = self.outbox.put
        match event:
            case events.SpeechStarted(id, at):
                start = round(at * 1000)
                put("input_audio_buffer.speech_started", item_id=id, audio_start_ms=start)
            case events.SpeechStopped(id, at):
                put("input_audio_buffer.speech_stopped", item_id=id, audio_end_ms=round(at * 1000))
                self.committed(self.items.get(id))
            case events.Transcript() if self.config.transcription:
                self._transcribed(event)
            case events.AnswerStarted(id):
                self.started(self.conversation.answers[id], self.config, None, kept=True)
            case events.AnswerDone(id):
                self._ended(self._responses.pop(id), event)

    async def send(self, event: events.AnswerText | events.AnswerAudio) -> None:
        response = self._responses[event.id]
        self._open_message(response)
        if isinstance(event, events.AnswerText):
            name = "output_audio_transcript" if response.answer.item.has_sound else "output_text"
            self.outbox.put(f"response.{name}.delta", **response.place, delta=event.text)
            await self.outbox.wait_below(_MAX_UNSENT)
            return
        samples, rate = event.audio.samples, event.audio.sample_rate
        for start in range(0, samples.shape[-1], size := int(_DELTA_S * rate) or 1):
            if data := response.encoder.encode(Audio(samples[..., start : start + size], rate)):
                self.outbox.put("response.output_audio.delta", **response.place, delta=data)
            await self.outbox.wait_below(_MAX_UNSENT)

    def close(self, error: OmniError) -> None:
        is_idle = isinstance(error, DeadlineExceeded)
        self.error(APIError(408, "session_expired", str(error)) if is_idle else error, None)
        self.outbox.close(_NORMAL if is_idle else _GOING_AWAY)

    # Also for the handlers of the client's events.

    def error(self, error: Exception, event_id: str | None) -> None:
        self.outbox.put("error", error=_problem(error) | {"event_id": event_id})

    def committed(self, item: Item) -> None:
        previous = self.items.previous_id(item)
        self.outbox.put("input_audio_buffer.committed", item_id=item.id, previous_item_id=previous)
        self.added(item)

    def added(self, item: Item) -> None:
        fields = {"previous_item_id": self.items.previous_id(item), "item": self.items.view(item)}
        self.outbox.put("conversation.item.added", **fields)
        self.outbox.put("conversation.item.done", **fields)

    def started(
        self, answer: LiveAnswer, config: Config, metadata: dict[str, Any] | None, *, kept: bool
    ) -> None:
        session, output = config.view(), config.session.audio.output
        voice = output.voice.id if isinstance(output.voice, Voice) else output.voice or "default"
        view: View = {
            "id": answer.id,
            "object": "realtime.response",
            "conversation_id": self._id if kept else None,
            "output_modalities": session["output_modalities"],
            "max_output_tokens": session["max_output_tokens"],
            "audio": {"output": {"format": output.format.view(), "voice": voice}},
            "metadata": metadata,
            "status": "in_progress",
            "status_details": None,
            "output": [],
            "usage": None,
        }
        self._responses[answer.id] = _Response(answer, view, Encoder(output.format), kept)
        self.outbox.put("response.created", response=view)

    # The parts of those.

    def _transcribed(self, event: events.Transcript) -> None:
        name = "conversation.item.input_audio_transcription"
        item = self.conversation.history.find(event.id)
        place = {"item_id": event.id, "content_index": 0}
        if event.error:
            self.outbox.put(f"{name}.failed", **place, error=_problem(event.error))
            return
        if event.text:
            self.outbox.put(f"{name}.delta", **place, delta=event.text)
        usage = {"type": "duration", "seconds": item.seconds if isinstance(item, Utterance) else 0}
        self.outbox.put(f"{name}.completed", **place, transcript=event.text, usage=usage)

    def _open_message(self, response: _Response) -> None:
        """Announce the answer's message at its first part, since one that only calls has none."""
        if not response.has_message:
            response.has_message, item = True, response.answer.item
            view: View = self.items.view(item, "in_progress") | {"content": []}
            self._announce(response, "added", item, view)
            self.outbox.put("response.content_part.added", **response.place, part=response.part(""))

    def _announce(self, response: _Response, step: str, item: Item, view: View) -> None:
        place = {"response_id": response.answer.id, "output_index": len(response.output)}
        self.outbox.put(f"response.output_item.{step}", **place, item=view)
        if response.kept:
            previous = self.items.previous_id(item)
            self.outbox.put(f"conversation.item.{step}", previous_item_id=previous, item=view)
        if step == "done":
            response.output.append(view)

    def _ended(self, response: _Response, done: events.AnswerDone) -> None:
        put, item, place = self.outbox.put, response.answer.item, response.place
        status, reason = _ENDINGS[done.status]
        if response.has_message:
            if item.has_sound:
                put("response.output_audio.done", **place)
                put("response.output_audio_transcript.done", **place, transcript=done.text)
            else:
                put("response.output_text.done", **place, text=done.text)
            put("response.content_part.done", **place, part=response.part(done.text))
            view = self.items.view(item, "completed" if status == "completed" else "incomplete")
            self._announce(response, "done", item, view)
        for call in response.answer.call_items:
            self._called(response, call)
        details = {"type": status, "reason": reason, "error": done.error and _problem(done.error)}
        fields: View = {"status": status, "output": response.output, "usage": _usage(done)}
        fields["status_details"] = None if status == "completed" else details
        warnings = {"warnings": done.warnings} if done.warnings else {}
        put("response.done", response=response.view | fields, **warnings)

    def _called(self, response: _Response, item: Item) -> None:
        view, name = self.items.view(item), "response.function_call_arguments"
        self._announce(response, "added", item, view | {"status": "in_progress", "arguments": ""})
        place = {"response_id": response.answer.id, "output_index": len(response.output)}
        place |= {"item_id": item.id, "call_id": view["call_id"]}
        self.outbox.put(f"{name}.delta", **place, delta=view["arguments"])
        self.outbox.put(f"{name}.done", **place, name=view["name"], arguments=view["arguments"])
        self._announce(response, "done", item, view)


def _problem(error: Exception) -> dict[str, Any]:
    return structs.asdict(as_api_error(error).problem)


def _usage(done: events.AnswerDone) -> dict[str, Any]:
    """Count the language models' tokens, all as text. One that was aborted has reported none."""
    read, written, total, cached = structs.astuple(done.usage) if done.usage else (0, 0, 0, 0)
    return {
        "input_tokens": read,
        "output_tokens": written,
        "total_tokens": total,
        "input_token_details": {"text_tokens": read, "audio_tokens": 0, "cached_tokens": cached},
        "output_token_details": {"text_tokens": written, "audio_tokens": 0},
    }
