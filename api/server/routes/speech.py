"""/v1/audio/speech: the text goes straight to the stage that speaks, a sentence at a time."""

from collections.abc import AsyncGenerator, AsyncIterator
from typing import Annotated, Any, Literal

from msgspec import Meta, Struct
from starlette.responses import Response

from ...orchestrator.config.subgraph import TEXTS
from ...orchestrator.request.sentences import Sentences
from ...stages.types.diffusion import DiffusionOptions
from ..endpoint import EVENTS, Endpoint, Stream, event
from ..errors import invalid, unsupported
from ..request.bodies import OpenAIBody
from ..request.building import Order
from ..response.answers import Answer
from ..response.audio import FORMATS, Recording, sound_format
from ..response.rendering import b64
from ..service import Call

MAX_CHARACTERS = 100_000
# OpenAI's clients must name a voice, and most have one of these built in.
_STOCK_VOICES = (
    "default", "alloy", "ash", "ballad", "cedar", "coral", "echo", "fable", "marin", "nova", "onyx",
    "sage", "shimmer", "verse",
)  # fmt: skip


class Voice(Struct):
    id: str


class Speech(OpenAIBody, kw_only=True):
    input: Annotated[str, Meta(max_length=MAX_CHARACTERS)]
    voice: str | Voice | None = None
    instructions: str | None = None
    speed: Annotated[float, Meta(ge=0.25, le=4)] | None = None
    response_format: str = "mp3"
    stream_format: Literal["audio", "sse"] = "audio"
    stream: bool = True


def put_voice(order: Order, voice: str | Voice | None) -> None:
    """A stock name means the model's own voice, unless a stage has an argument `voice`."""
    name = voice.id if isinstance(voice, Voice) else voice
    for argument in ("voice",) if name in _STOCK_VOICES else ("voice", "speaker"):
        for stage in reversed(order.stages):
            if order.names(stage, argument) and not order.is_fed(stage, argument):
                order.put(stage, argument, None if name == "default" else name, "voice")
                return
    if name and name not in _STOCK_VOICES:
        raise unsupported("voice", name, _STOCK_VOICES, " by a model with one voice")


async def speak(call: Call, body: Speech) -> Any:
    target = call.service.target("speech")
    stage, format = target.stage, sound_format("response_format", body.response_format)
    options = call.omni.config.stages[stage]
    streamed_in = any(edge.stream and not edge.each for edge in options.edges.values())
    if streamed_in or not call.omni.ready(stage).signature.text_argument:
        raise invalid("input", f"stage {stage!r} takes no text by itself; ask for audio in a chat")
    if not body.input.strip():
        raise invalid("input", "it is empty")
    order = Order(call.omni, body, [target], entry=stage)
    sentences = Sentences()
    mapped = order.part.config.graph.mapped
    whole = stage not in mapped or isinstance(options, DiffusionOptions)  # that describes a sound
    texts = [body.input] if whole else sentences.add(body.input) + sentences.finish()
    order.inputs[TEXTS] = texts if stage in mapped else body.input
    put_voice(order, body.voice)
    order.put(stage, "instructions", body.instructions or None)
    if body.speed != 1 or order.takes(stage, "speed"):
        order.put(stage, "speed", body.speed)
    order.put_extras(call.extras)
    source = target.output._replace(gathers=target.output.origin in mapped)
    answer = Answer(call.omni, source)
    run = await call.start(order.request(), order.part, [answer.stage])
    clips = (clip async for happening in run for clip in answer.pieces(happening))
    first = await anext(clips, None)
    # A lone clip is all there is, so its file can state its length.
    streams = body.stream and (len(texts) > 1 or bool(answer.streamed))
    pieces = _encoded(Recording(format, streams), first, clips)
    if body.stream_format == "sse":
        return Stream(_events(call, pieces))
    if streams:
        return Stream(pieces, format.media_type)
    return Response(b"".join([piece async for piece in pieces]), media_type=format.media_type)


async def _encoded(
    recording: Recording, first: Any, rest: AsyncIterator[Any]
) -> AsyncGenerator[bytes, None]:
    clip = first
    while clip is not None:
        if data := await recording.add(clip):
            yield data
        clip = await anext(rest, None)
    if data := await recording.finish():
        yield data


async def _events(call: Call, pieces: AsyncIterator[bytes]) -> AsyncGenerator[bytes, None]:
    async for piece in pieces:
        yield event({"type": "speech.audio.delta", "audio": b64(piece)})
    yield event({"type": "speech.audio.done"} | call.warned())


ENDPOINTS = [
    Endpoint(
        "POST", "/v1/audio/speech", "Speak a text", speak, Speech,
        gives=(*sorted({each.media_type for each in FORMATS.values()}), EVENTS),
    )
]  # fmt: skip
