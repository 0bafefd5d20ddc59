"""/v1/audio/transcriptions and /translations: turn speech into text, segments or subtitles."""

from collections.abc import AsyncGenerator
from typing import Annotated, Any, ClassVar, Literal

from msgspec import Meta
from starlette.responses import PlainTextResponse

from ...orchestrator.routes.answers import Answer
from ..call import Call
from ..endpoint import EVENTS, JSON, Router, Stream, event
from ..errors import check_supported, invalid
from ..request.bodies import File, OpenAIBody
from ..request.building import RequestBuilder
from ..response.subtitles import segments_of, subtitles, words_of

router = Router()
_PLAIN_FORMATS, _TIMED_FORMATS = ("json", "text"), ("verbose_json", "srt", "vtt")
_MEDIA_TYPES = (JSON, "text/plain", EVENTS)
Unit = Literal["segment", "word"]


class Transcription(OpenAIBody, kw_only=True):
    """A recording to transcribe or to translate."""

    no_ops: ClassVar = {"chunking_strategy": ("auto",), "include": ([],), "keywords": ([],)}

    file: File
    language: str | None = None
    languages: Annotated[list[str], Meta(max_length=1)] = []
    prompt: str | None = None
    temperature: Annotated[float, Meta(ge=0)] | None = None
    response_format: str = "json"
    timestamp_granularities: list[Unit] | Unit = []
    stream: bool = False


@router.add("POST", "/v1/audio/transcriptions", takes_forms=True, gives=_MEDIA_TYPES)
async def transcribe(call: Call, body: Transcription) -> Any:
    """Transcribe speech."""
    builder = RequestBuilder(call.observer, body, call.service.target("transcriptions"))
    return await _respond(call, body, builder, "transcribe")


@router.add("POST", "/v1/audio/translations", takes_forms=True, gives=_MEDIA_TYPES)
async def translate(call: Call, body: Transcription) -> Any:
    """Translate speech into English text."""
    builder = RequestBuilder(call.observer, body, call.service.target("transcriptions"))
    tasks = builder.ready.schemas.get("task", {}).get("enum", ["translate"])
    if not builder.declares("task") or "translate" not in tasks:
        problem = f"stage {builder.stage!r} cannot translate"
        raise invalid("model", f"{problem}; a multilingual Whisper can")
    builder.put("task", "translate")
    if not (body.language or body.languages) and builder.value("language") in ("en", "english"):
        # That default is for transcripts. Speech to translate is in another language.
        builder.put_default("language", None)
    return await _respond(call, body, builder, "translate")


async def _respond(call: Call, body: Transcription, builder: RequestBuilder, task: str) -> Any:
    format, given = body.response_format, body.timestamp_granularities
    units = {given} if isinstance(given, str) else set(given)
    timed = _TIMED_FORMATS if builder.declares("return_timestamps") and not body.stream else ()
    check_supported("response_format", format, _PLAIN_FORMATS + timed)
    if units and format != "verbose_json":
        raise invalid("timestamp_granularities", "it needs the response_format verbose_json")
    clip = await call.uploads.audio("file", body.file)
    builder.put("audio", clip, "file")
    builder.put("language", body.language or None)
    builder.put("language", next(iter(body.languages), None), "languages")
    builder.put("prompt", body.prompt or None)
    builder.put("temperature", body.temperature or None)  # By default, nothing is sampled.
    # Only a generative model takes `return_language`. A CTC model can time only words.
    by_word = "word" in units or not builder.declares("return_language")
    if format in timed:
        builder.put("return_timestamps", "word" if by_word else True)
        builder.put("return_segments", builder.declares("return_segments") or None)
    builder.put_extras(call.extras)
    if body.stream and builder.declares("num_beams") and builder.value("num_beams") is None:
        builder.put("num_beams", 1)  # Beams seldom agree on a word before their window ends.
    if body.stream:
        return Stream(_events(call, await call.ask(builder, [builder.target.output.origin])))
    answer = await call.ask(builder)
    text = "".join([chunk async for chunk in answer.texts()])
    usage = {"type": "duration", "seconds": clip.seconds}
    result: dict[str, Any] = {"text": text, "usage": usage} | call.warnings()
    if format not in timed:
        return PlainTextResponse(text) if format == "text" else result
    value = getattr(answer.run.outputs.get(builder.stage), "value", None)
    heard = value if isinstance(value, dict) else {}
    segments = segments_of(heard, clip.seconds, by_word)
    if format != "verbose_json":
        return PlainTextResponse(subtitles(segments, format))
    language = heard.get("language") or builder.value("language") or ""
    language = "english" if task == "translate" else language
    result |= {"task": task, "language": language, "duration": clip.seconds}
    if "word" in units:
        result["words"] = words_of(heard, clip.seconds)
    return result if units == {"word"} else result | {"segments": segments}


async def _events(call: Call, answer: Answer) -> AsyncGenerator[bytes, None]:
    texts = []
    async for text in answer.texts():
        texts.append(text)
        yield event({"type": "transcript.text.delta", "delta": text})
    yield event({"type": "transcript.text.done", "text": "".join(texts)} | call.warnings())
