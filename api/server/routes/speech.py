"""/v1/audio/speech: sends text straight to the speech stage, a sentence at a time."""

from collections.abc import AsyncGenerator, AsyncIterator
from typing import Annotated, Any, Literal

from msgspec import Meta, Struct
from starlette.responses import Response

from ...orchestrator.config.subgraph import TEXTS
from ...orchestrator.request.sentences import Sentences
from ..call import Call
from ..endpoint import EVENTS, Router, Stream, event
from ..errors import check_supported, invalid
from ..request.bodies import OpenAIBody
from ..request.building import RequestBuilder
from ..response.audio import FORMATS, AudioEncoder

router = Router()
MAX_CHARACTERS = 100_000
# OpenAI's clients must name a voice, and most have one of these built in.
_STOCK_VOICES = "default alloy ash ballad cedar coral echo fable marin nova onyx sage shimmer verse"
_MEDIA_TYPES = sorted({format.media_type for format in FORMATS.values()})


class Voice(Struct):
    """A custom voice, in OpenAI's long form."""

    id: str


class Speech(OpenAIBody, kw_only=True):
    """A text to speak."""

    input: Annotated[str, Meta(max_length=MAX_CHARACTERS)]
    voice: str | Voice | None = None
    instructions: str | None = None
    speed: Annotated[float, Meta(ge=0.25, le=4)] | None = None
    response_format: str = "mp3"
    stream_format: Literal["audio", "sse"] = "audio"
    stream: bool = True


def put_voice(builder: RequestBuilder, voice: str | Voice | None) -> None:
    """Give the voice to the last stage that has an argument `voice`, or else `speaker`.

    One of OpenAI's stock names never goes to `speaker`. It then means the model's own voice.
    """
    name, stock = voice.id if isinstance(voice, Voice) else voice, _STOCK_VOICES.split()
    for argument in ("voice",) if name in stock else ("voice", "speaker"):
        for view in map(builder.at, reversed(builder.stages)):
            if view.declares(argument) and not view.is_fed(argument):
                view.put(argument, None if name == "default" else name, "voice")
                return
    check_supported("voice", name or "default", stock, " by a model with one voice")


@router.add("POST", "/v1/audio/speech", gives=(*_MEDIA_TYPES, EVENTS))
async def speak(call: Call, body: Speech) -> Any:
    """Speak a text."""
    target = call.service.target("speech")
    check_supported("response_format", body.response_format, FORMATS)
    stage, format = target.stage, FORMATS[body.response_format]
    options = call.observer.config.stages[stage]
    reads_stream = any(edge.stream and not edge.each for edge in options.edges.values())
    if reads_stream or not call.observer.ready(stage).signature.text_argument:
        raise invalid("input", f"stage {stage!r} takes no text by itself; ask for audio in a chat")
    if not body.input.strip():
        raise invalid("input", "it is empty; expected a text to speak")
    builder = RequestBuilder(call.observer, body, target, entry=stage)
    mapped, texts = builder.subgraph.graph.mapped, [body.input]
    if stage in mapped and not options.makes_media:  # A generator's text describes one sound.
        sentences = Sentences()
        texts = sentences.add(body.input) + sentences.finish()
    builder.inputs[TEXTS] = texts if stage in mapped else body.input
    put_voice(builder, body.voice)
    builder.put("instructions", body.instructions or None)
    builder.put_optional("speed", body.speed, 1)
    builder.put_extras(call.extras)
    answer = await call.ask(builder, [target.output.origin])
    answer.source = answer.source._replace(gathers=answer.stage in mapped)
    clips = answer.chunks()
    first = await anext(clips, None)
    # A lone clip is the whole answer, so its file can state its length.
    streams = body.stream and (len(texts) > 1 or bool(answer.streamed))
    chunks = _encoded(AudioEncoder(format, streams), first, clips)
    if body.stream_format == "sse":
        return Stream(_events(call, chunks))
    if streams:
        return Stream(chunks, format.media_type)
    return Response(b"".join([chunk async for chunk in chunks]), media_type=format.media_type)


async def _encoded(
    encoder: AudioEncoder, clip: Any, later_clips: AsyncIterator[Any]
) -> AsyncGenerator[bytes, None]:
    while clip is not None:
        if data := await encoder.add(clip):
            yield data
        clip = await anext(later_clips, None)
    if data := await encoder.finish():
        yield data


async def _events(call: Call, chunks: AsyncIterator[bytes]) -> AsyncGenerator[bytes, None]:
    async for chunk in chunks:
        yield event({"type": "speech.audio.delta", "audio": chunk})
    yield event({"type": "speech.audio.done"} | call.warnings())
