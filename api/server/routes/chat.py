"""/v1/chat/completions: takes and gives text, pictures and sound."""

import secrets
import time
from collections.abc import AsyncIterator
from typing import Annotated, Any, ClassVar, Literal

from msgspec import Meta, Struct

from ...orchestrator.observe.timings import ObservedRequest
from ...orchestrator.routes.answers import Answer, tool_calls_of
from ...orchestrator.routes.targets import Target
from ...transport.values.media import data_url
from ..call import Call
from ..endpoint import EVENTS, JSON, Router
from ..errors import check_supported, invalid
from ..request.building import RequestBuilder
from ..request.messages import Message, put_conversation
from ..response.audio import FORMATS, AudioEncoder
from ..response.rendering import encode_in_thread, image_file
from .speech import Voice, put_voice
from .text import TextBody, Update, check_choices, respond

router = Router()
# The route whose target makes each modality.
_ROUTES = {"text": "chat", "image": "images", "audio": "speech"}


class AudioOptions(Struct, forbid_unknown_fields=True):
    """The format and the voice of a spoken answer."""

    format: str = "wav"
    voice: str | Voice | None = None


class ResponseFormat(Struct):
    """Constrains the answer to JSON."""

    type: Literal["text", "json_object", "json_schema"]
    json_schema: dict[str, Any] = {}

    def schema(self) -> Any:
        if self.type != "json_schema":
            return {"type": "object"} if self.type == "json_object" else None
        if "schema" not in self.json_schema:
            raise invalid("response_format", "json_schema lacks its `schema`")
        return self.json_schema["schema"]


class Chat(TextBody, kw_only=True):
    """A conversation to answer."""

    no_ops: ClassVar = {"functions": ([],), "function_call": ("none", "auto")}
    id_prefix: ClassVar = "chatcmpl"
    objects: ClassVar = ("chat.completion", "chat.completion.chunk")

    messages: Annotated[list[Message], Meta(min_length=1)]
    modalities: Annotated[list[str], Meta(min_length=1)] | None = None
    audio: AudioOptions | None = None
    response_format: ResponseFormat | None = None
    size: str | None = None
    tools: list[dict[str, Any]] = []
    tool_choice: str | dict[str, Any] | None = None
    parallel_tool_calls: bool | None = None
    logprobs: bool = False
    top_logprobs: Annotated[int, Meta(ge=0, le=20)] = 0
    verbosity: Literal["low", "medium", "high"] | None = None
    # These cannot change the answer.
    store: bool | None = None
    service_tier: str | None = None

    def whole(self, choice: Update) -> dict[str, Any]:
        message = {"content": None, "refusal": None} | choice.pop("delta")
        if images := message.pop("images", None):  # vLLM-Omni's clients look for them in `content`.
            parts = [{"type": "image_url", "image_url": image["image_url"]} for image in images]
            text = message["content"]
            message["content"] = parts if text is None else [*parts, {"type": "text", "text": text}]
        if "tool_calls" in message:
            message["content"] = message["content"] or None
            for call in message["tool_calls"]:
                del call["index"]
        if self.logprobs:
            choice["logprobs"] = {"content": [], "refusal": None} | choice.get("logprobs", {})
        if "audio" in message:
            message["audio"].setdefault("transcript", "")
        return {"message": message} | choice


@router.add("POST", "/v1/chat/completions", gives=(JSON, EVENTS))
async def chat(call: Call, body: Chat) -> Any:
    """Answer a conversation."""
    return await respond(call, body, await start_chat(call, body))


async def start_chat(call: Call, body: Chat) -> list[AsyncIterator[Update]]:
    """Start a request for each choice, and return each choice's updates."""
    # The route needs no target of its own: an image or speech stage alone can answer.
    call.service.check_enabled("chat")
    targets = _wanted_targets(call, body)
    check_choices(call, body.n)
    builder, wants_text = RequestBuilder(call.observer, body, *targets.values()), "text" in targets
    writer, running = call.service.targets.get("chat"), builder.subgraph.stages
    if writer and not wants_text and writer.stage in running:
        # The language model runs anyway, for a later stage. Its text is the audio's transcript.
        builder.prepend(writer)
        if writer.output.origin in running:
            targets["text"] = writer
    await put_conversation(builder, body.messages, call.uploads, call.warn)
    body.put_sampling(builder)
    _put_text_fields(call, builder, body)
    if "image" in targets:
        builder.at(targets["image"].stage).put_size(body.size)
    if body.audio:
        check_supported("audio.format", body.audio.format, FORMATS)
        put_voice(builder, body.audio.voice)
    builder.put_extras(call.extras)
    streamed, choices = [target.output.origin for target in targets.values() if body.stream], []
    for choice in range(body.n):
        run = await call.start(builder.request(choice), builder.subgraph, streamed, builder.turn)
        answers = {kind: Answer(target, run) for kind, target in targets.items()}
        choices.append(_with_role(_updates(body, run, answers, wants_text, builder.stage)))
    return choices


def _put_text_fields(call: Call, builder: RequestBuilder, body: Chat) -> None:
    """Put the fields that only a chat has, and that are for its language model."""
    if body.response_format:
        builder.put("json_schema", body.response_format.schema(), "response_format")
    builder.put_tools(body, call.warn)
    if body.logprobs:
        body.put_logprobs(builder, body.top_logprobs)
    elif body.top_logprobs:
        raise invalid("top_logprobs", "has no effect without `logprobs: true`")
    if body.verbosity not in (None, "medium"):
        if builder.declares("verbosity"):
            builder.put("verbosity", body.verbosity)
        else:
            call.warn(f"verbosity: stage {builder.stage!r} has no such setting")
    reporting = ["allow_partial", "stream_reasoning"] if body.stream else ["allow_partial"]
    builder.at(builder.target.output.origin).put_reporting(reporting)


def _wanted_targets(call: Call, body: Chat) -> dict[str, Target]:
    """Return the target of each modality to answer in.

    Without `modalities`, these are the first modality that the pipeline has, and any that the
    request's other fields are for.
    """
    targets = call.service.targets
    offered = {kind: targets[route] for kind, route in _ROUTES.items() if route in targets}
    implied = {kind for kind, field in (("audio", body.audio), ("image", body.size)) if field}
    if body.modalities is None and {"text", "image"} <= offered.keys():
        takes = {kind: call.observer.ready(t.stage).signature.names for kind, t in offered.items()}
        if ((takes["image"] | {"num_outputs_per_prompt"}) - takes["text"]) & call.extras.keys():
            implied.add("image")
    asked = body.modalities or [next(iter(offered), "text"), *implied]
    for kind in asked:
        check_supported("modalities", kind, offered, " by this pipeline")
    for kind in implied.difference(asked):
        raise invalid("size" if kind == "image" else kind, f"`modalities` does not have {kind}")
    return {kind: target for kind, target in offered.items() if kind in asked}


async def _updates(
    body: Chat, run: ObservedRequest, answers: dict[str, Answer], wants_text: bool, caller: str
) -> AsyncIterator[Update]:
    """Yield one choice's deltas, in all its modalities. `caller` is the stage with the tools."""
    words, pictures, sound = map(answers.get, _ROUTES)
    encoder, count = AudioEncoder(FORMATS[(body.audio or AudioOptions()).format], body.stream), 0
    has_reasoned, unsent = False, b""
    async for event in run.joined():
        if words and wants_text and (thought := words.delta_in(event).reasoning):
            has_reasoned = True
            yield {"delta": {"reasoning_content": thought}}
        if words and (text := words.text_in(event)) and (wants_text or sound):
            content = {"content": text} if wants_text else {}
            update: Update = {
                "delta": content | {"audio": {"transcript": text}} if sound else content
            }
            entries = words.delta_in(event).logprobs
            yield update | {"logprobs": {"content": entries}} if entries else update
        for picture in pictures.chunks_in(event) if pictures else ():
            url = data_url("image/png", await encode_in_thread(image_file, picture))
            image = {"index": count, "type": "image_url", "image_url": {"url": url}}
            yield {"delta": {"images": [image]}}
            count += 1
        for clip in sound.chunks_in(event) if sound else ():
            unsent += await encoder.add(clip)
            # Clients join the base64 before they decode it, or play each piece's 16-bit samples.
            if size := len(unsent) // 6 * 6:
                yield {"delta": {"audio": {"data": unsent[:size]}}}
                unsent = unsent[size:]
    if sound:
        audio = {"id": f"audio_{secrets.token_hex(16)}", "expires_at": int(time.time())}
        yield {"delta": {"audio": audio | {"data": unsent + await encoder.finish()}}}
    if (
        words
        and wants_text
        and not has_reasoned
        and (thought := getattr(words.output, "reasoning", ""))
    ):
        yield {"delta": {"reasoning_content": thought}}
    calls = tool_calls_of(run.outputs.get(caller))
    for index, call in enumerate(calls):
        yield {"delta": {"tool_calls": [{"index": index} | call.as_openai()]}}
    reason = words.finish_reason if words else "stop"
    reason = "tool_calls" if calls and reason == "stop" else reason
    yield {"delta": {"content": ""} if wants_text else {}, "finish_reason": reason}


async def _with_role(updates: AsyncIterator[Update]) -> AsyncIterator[Update]:
    """Add the role to the first delta. An early delta of its own would commit the status 200."""
    role = {"role": "assistant"}
    async for update in updates:
        yield update | {"delta": role | update["delta"]} if role else update
        role = {}
