"""/v1/chat/completions: text, pictures and sound, in and out."""

import time
from collections.abc import AsyncIterator
from functools import partial
from typing import Annotated, Any, ClassVar, Literal

from msgspec import Meta, Struct

from ...orchestrator.observe.observer import Run
from ..endpoint import EVENTS, Endpoint, Stream
from ..errors import invalid, unsupported
from ..request.building import Order
from ..request.messages import Message, decoded, put_turns
from ..request.targets import Target
from ..request.text import TextBody, check_choices, chunks, head, put_sampling, usage
from ..response.answers import Answer
from ..response.audio import Recording, sound_format
from ..response.rendering import b64, data_url, image_file, off_loop
from ..service import Call
from .speech import Voice, put_voice

_ROUTES = {"text": "chat", "image": "images", "audio": "speech"}


class AudioWish(Struct, forbid_unknown_fields=True):
    format: str = "wav"
    voice: str | Voice | None = None


class ResponseFormat(Struct):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: dict[str, Any] = {}


class Chat(TextBody, kw_only=True):
    idle: ClassVar = {
        "logprobs": (False,),
        "top_logprobs": (0,),
        "tools": ([],),
        "tool_choice": ("none", "auto"),
        "parallel_tool_calls": (True, False),
        "store": (False,),
        "service_tier": ("auto", "default"),
    }

    messages: Annotated[list[Message], Meta(min_length=1)]
    modalities: Annotated[list[str], Meta(min_length=1)] | None = None
    audio: AudioWish | None = None
    response_format: ResponseFormat | None = None
    size: str | None = None


async def chat(call: Call, body: Chat) -> Any:
    call.service.check_on("chat")  # it needs no target: a painter or a voice alone can answer
    wanted = _wanted(call, body)
    check_choices(call, body.n)
    order = Order(call.omni, body, [*wanted.values()])
    writer, targets = call.service.targets.get("chat"), dict(wanted)
    if writer and "text" not in wanted and writer.stage in order.part.config.stages:
        # It runs anyway, for a later stage.
        if writer.output.origin in order.part.config.stages:
            targets["text"] = writer
        order.first(writer)
    stage = order.stages[0]
    put_turns(order, stage, await decoded(call.intake, body.messages))
    put_sampling(order, stage, body)
    order.put(stage, "json_schema", _schema(body.response_format), "response_format")
    if "image" in wanted:
        order.put_size(wanted["image"].stage, body.size)
    if body.audio and "audio" in wanted:
        sound_format("audio.format", body.audio.format)
        put_voice(order, body.audio.voice)
    order.put_extras(call.extras)
    streamed = [target.output.origin for target in targets.values() if body.stream]
    for index in range(body.n):
        await call.start(order.request(index), order.part, streamed)
    choices = [_deltas(call, body, run, targets, says="text" in wanted) for run in call.runs]
    if body.stream:
        top = head(call, "chatcmpl", "chat.completion.chunk")
        return Stream(chunks(call, body, top, _in_turn(choices)))
    whole = [await _joined(index, deltas) for index, deltas in enumerate(choices)]
    top = head(call, "chatcmpl", "chat.completion")
    return top | {"choices": whole, "usage": usage(call)} | call.warned()


def _wanted(call: Call, body: Chat) -> dict[str, Target]:
    """Unless it says, the first modality that there is, and those that its fields are for."""
    targets = call.service.targets
    offered = {kind: targets[route] for kind, route in _ROUTES.items() if route in targets}
    needed = {"audio"} if body.audio else set()
    needed |= {"image"} if body.size else set()
    if (asked := body.modalities) is None:
        if {"text", "image"} <= offered.keys():
            writes, paints = (
                call.omni.ready(offered[k].stage).signature for k in ("text", "image")
            )
            only_for_pictures = (paints.names | {"num_outputs_per_prompt"}) - writes.names
            needed |= {"image"} if only_for_pictures.intersection(call.extras) else set()
        asked = [next(iter(offered), "text"), *needed]
    for kind in asked:
        if kind not in offered:
            raise unsupported("modalities", kind, offered, " by this pipeline")
    for kind in needed.difference(asked):
        raise invalid("size" if kind == "image" else kind, f"`modalities` does not have {kind}")
    return {kind: target for kind, target in offered.items() if kind in asked}


def _schema(wish: ResponseFormat | None) -> Any:
    if wish is None or wish.type == "text":
        return None
    if wish.type == "json_schema" and "schema" not in wish.json_schema:
        raise invalid("response_format", "json_schema lacks its `schema`")
    return wish.json_schema["schema"] if wish.type == "json_schema" else {"type": "object"}


async def _deltas(
    call: Call, body: Chat, run: Run, targets: dict[str, Target], says: bool
) -> AsyncIterator[tuple[dict[str, Any], str | None]]:
    """One choice's, each with a finish reason if it is the last."""
    words, pictures, sound = (
        Answer(call.omni, targets[kind].output) if kind in targets else None for kind in _ROUTES
    )
    recording = Recording(sound_format("audio", (body.audio or AudioWish()).format), body.stream)
    count = 0
    async for happening in run.joined():
        if words and (text := words.text(happening)):
            spoken = {"audio": {"transcript": text}} if sound else {}
            if says or spoken:
                yield {"content": text} | spoken if says else spoken, None
        for picture in pictures.pieces(happening) if pictures else ():
            url = data_url("image/png", await off_loop(partial(image_file, picture)))
            yield (
                {"images": [{"index": count, "type": "image_url", "image_url": {"url": url}}]},
                None,
            )
            count += 1
        for clip in sound.pieces(happening) if sound else ():
            if data := await recording.add(clip):
                yield {"audio": {"data": b64(data)}}, None
    if sound:
        about = {"id": f"audio_{run.flight.id}", "expires_at": int(time.time())}
        yield {"audio": about | {"data": b64(await recording.finish())}}, None
    if words and says and (thoughts := getattr(run.outputs.get(words.stage), "reasoning", "")):
        yield {"reasoning_content": thoughts}, None
    yield {"content": ""} if says else {}, words.finish_reason(run) if words else "stop"


async def _in_turn(
    choices: list[AsyncIterator[tuple[dict[str, Any], str | None]]],
) -> AsyncIterator[dict[str, Any]]:
    for index, deltas in enumerate(choices):
        role = {"role": "assistant"}
        async for delta, reason in deltas:
            yield {"index": index, "delta": role | delta, "logprobs": None, "finish_reason": reason}
            role = {}


async def _joined(
    index: int, deltas: AsyncIterator[tuple[dict[str, Any], str | None]]
) -> dict[str, Any]:
    said, images, transcript = [], [], []
    message: dict[str, Any] = {"role": "assistant", "content": None, "refusal": None}
    async for delta, reason in deltas:  # noqa: B007
        said += [delta.pop("content")] if "content" in delta else []
        images += [
            {"type": i["type"], "image_url": i["image_url"]} for i in delta.pop("images", ())
        ]
        if "transcript" in delta.get("audio", ()):
            transcript.append(delta.pop("audio")["transcript"])
        message |= delta
    if said:
        message["content"] = "".join(said)
    if images:  # where vLLM-Omni's clients look for them
        text = [{"type": "text", "text": message["content"]}] if said else []
        message["content"] = [*images, *text]
    if "audio" in message:
        message["audio"]["transcript"] = "".join(transcript)
    return {"index": index, "message": message, "logprobs": None, "finish_reason": reason}


ENDPOINTS = [
    Endpoint(
        "POST", "/v1/chat/completions", "Answer a conversation", chat, Chat,
        gives=("application/json", EVENTS),
    )
]  # fmt: skip
