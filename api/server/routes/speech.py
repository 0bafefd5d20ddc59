"""/v1/audio/speech and /voices: send text straight to the speech stage, a sentence at a time."""

import re
from collections.abc import AsyncGenerator, AsyncIterator
from typing import Annotated, Any, Literal

from msgspec import Meta, Struct
from starlette.responses import Response

from ...orchestrator.config.subgraph import TEXTS
from ...orchestrator.request.markup import strip_markup
from ...orchestrator.request.sentences import split_sentences
from ...orchestrator.routes.targets import modes_of
from ...stages.options.schemas import Schema, choices, fits
from ..call import Call
from ..endpoint import EVENTS, Router, Stream, event
from ..errors import check_supported, invalid
from ..request.bodies import File, OpenAIBody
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
    ref_audio: File = None
    ref_text: str | None = None
    instructions: str | None = None
    speed: Annotated[float, Meta(ge=0.25, le=4)] | None = None
    response_format: str = "mp3"
    stream_format: Literal["audio", "sse"] = "audio"
    stream: bool = True


def put_voice(builder: RequestBuilder, voice: str | Voice | None) -> None:
    """Give the voice to the last stage that has an argument `voice`, or else `speaker`.

    One of OpenAI's stock names never goes to `speaker`, or to a stage that lists other voices.
    It then means the model's own voice.
    """
    name, stock = voice.id if isinstance(voice, Voice) else voice, _STOCK_VOICES.split()
    for argument in ("voice",) if name in stock else ("voice", "speaker"):
        for view in map(builder.at, reversed(builder.stages)):
            listed = _listed(view.ready.schemas.get(argument, {})) or stock
            is_foreign = name in stock and name not in listed
            if view.declares(argument) and not view.is_fed(argument) and not is_foreign:
                view.put(argument, None if name == "default" else name, "voice")
                return
    check_supported("voice", name or "default", stock, " by a model with one voice")


def _listed(schema: Schema) -> list[str]:
    """Return the voices that an argument's schema names."""
    lists = (each.get("examples") or each.get("enum") or () for each in choices(schema))
    return [name for names in lists for name in names if isinstance(name, str)]


@router.add("GET", "/v1/audio/voices", covers_all=True)
async def voices(call: Call) -> Any:
    """List the voices of the query's `model`, or of the only pipeline that speaks."""
    call.choose(call.queried_model or call.server.sole_model("speech"))
    stages = call.observer.subgraph([call.service.target("speech").output.origin]).stages
    schemas = [call.observer.ready(stage).schemas for stage in stages]
    listed = (_listed(each.get(name, {})) for each in schemas for name in ("voice", "speaker"))
    names = dict.fromkeys(["default", *(name for each in listed for name in each)])
    # Open WebUI reads each voice's `id` and `name`, and vLLM-Omni's clients read both lists.
    return {"voices": [{"id": name, "name": name} for name in names], "uploaded_voices": []}


@router.add("POST", "/v1/audio/speech", takes_forms=True, gives=(*_MEDIA_TYPES, EVENTS))
async def speak(call: Call, body: Speech) -> Any:
    """Speak a text."""
    target = call.service.target("speech")
    check_supported("response_format", body.response_format, FORMATS)
    stage, format = target.stage, FORMATS[body.response_format]
    options = call.observer.config.stages[stage]
    reads_stream = any(edge.stream and not edge.each for edge in options.edges.values())
    ready = call.observer.ready(stage)
    # A model that answers in several ways would reply to the text, and not read it out.
    if reads_stream or modes_of(ready) or not ready.signature.text_argument:
        raise invalid("input", f"stage {stage!r} takes no text by itself; ask for audio in a chat")
    if not body.input.strip():
        raise invalid("input", "it is empty; expected a text to speak")
    builder = RequestBuilder(call.observer, body, target, entry=stage)
    mapped, text = builder.subgraph.graph.mapped, body.input
    # A generator's text describes one sound, and a script's speaker tags reach across sentences.
    pattern = ready.schemas.get("text", {}).get("x-whole-if")
    is_whole = options.makes_media or (pattern is not None and re.search(pattern, text))
    if not options.makes_media and all(e.strip_markup is not False for e in options.edges.values()):
        text = strip_markup(text)
    texts = [text or "."] if is_whole or stage not in mapped else split_sentences(text)
    builder.inputs[TEXTS] = texts if stage in mapped else texts[0]
    put_voice(builder, body.voice)
    builder.put("ref_audio", await _recording(call, builder, body.ref_audio))
    builder.put("ref_text", body.ref_text or None)
    if builder.takes("instructions"):
        builder.put("instructions", body.instructions or None)
    elif body.instructions:  # The Agents SDK sends some with every call.
        call.warn(f"instructions: stage {stage!r} takes none, so it spoke in its usual manner")
    builder.put_optional("speed", body.speed, 1)
    builder.put_extras(call.extras)
    answer = await call.ask(builder, [target.output.origin])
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


async def _recording(call: Call, builder: RequestBuilder, source: Any) -> Any:
    """Decode the recording of a voice to clone: an upload, a `data:` URL, or plain base64."""
    if isinstance(source, dict):
        await call.decode(tagged := {"ref_audio": source})
        return tagged["ref_audio"]
    if source is None or not builder.takes("ref_audio"):
        return source
    if isinstance(source, str):
        if fits(source, builder.ready.schemas.get("ref_audio", {})):
            return source  # The stage reads a string itself.
        if not source.startswith("data:"):
            if re.search("[:.]", source):
                raise invalid("ref_audio", "expected a `data:` URL or base64, not a URL or a path")
            source = f"data:;base64,{source}"
    return await call.uploads.audio("ref_audio", source)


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
    used = call.usage()
    usage = {"input_tokens": used.prompt_tokens, "output_tokens": used.completion_tokens}
    usage["total_tokens"] = used.total_tokens
    yield event({"type": "speech.audio.done", "usage": usage} | call.warnings())
