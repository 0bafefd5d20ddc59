"""/v1/audio/transcriptions: turns speech into text, timed segments or subtitles."""

import html
from collections.abc import AsyncGenerator
from typing import Any, ClassVar, Literal

from starlette.responses import PlainTextResponse

from ..call import Call
from ..endpoint import EVENTS, JSON, Router, Stream, event
from ..errors import check_supported, invalid
from ..request.bodies import File, OpenAIBody
from ..request.building import RequestBuilder
from ..response.answers import Answer

router = Router()
_PLAIN_FORMATS, _TIMED_FORMATS = ("json", "text"), ("verbose_json", "srt", "vtt")
_MEDIA_TYPES = (JSON, "text/plain", EVENTS)
Unit = Literal["segment", "word"]
Span = tuple[float, float, str]  # A start, an end, and the text between them.


class Transcription(OpenAIBody, kw_only=True):
    """A recording to transcribe."""

    no_ops: ClassVar = {"chunking_strategy": ("auto",), "include": ([],), "prompt": ("",)}

    file: File
    language: str | None = None
    temperature: float | None = None
    response_format: str = "json"
    timestamp_granularities: list[Unit] | Unit = []
    stream: bool = False


@router.add("POST", "/v1/audio/transcriptions", takes_forms=True, gives=_MEDIA_TYPES)
async def transcribe(call: Call, body: Transcription) -> Any:
    """Transcribe speech."""
    builder = RequestBuilder(call.observer, body, call.service.target("transcriptions"))
    format, given = body.response_format, body.timestamp_granularities
    units = {given} if isinstance(given, str) else set(given)
    timed = _TIMED_FORMATS if builder.declares("return_timestamps") and not body.stream else ()
    check_supported("response_format", format, _PLAIN_FORMATS + timed)
    if units and (format != "verbose_json" or len(units) > 1):
        raise invalid("timestamp_granularities", "expected one, with response_format verbose_json")
    clip = await call.uploads.audio("file", body.file)
    builder.put("audio", clip, "file")
    builder.put("language", body.language or None)
    builder.put("temperature", body.temperature or None)  # By default, nothing is sampled.
    if format in timed:
        # Only a generative model takes `return_language`. A CTC model can time only words.
        by_segment = builder.declares("return_language") and "word" not in units
        builder.put("return_timestamps", True if by_segment else "word")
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
    spans = _spans(answer.run.outputs.get(builder.stage), clip.seconds)
    if format != "verbose_json":
        return PlainTextResponse(_subtitles(spans, format))
    language = body.language or builder.subgraph.stages[builder.stage].defaults.get("language", "")
    result |= {"task": "transcribe", "language": language, "duration": clip.seconds}
    if "word" in units:
        return result | {"words": [{"start": a, "end": b, "word": w} for a, b, w in spans]}
    segments = [{"id": i, "start": a, "end": b, "text": t} for i, (a, b, t) in enumerate(spans)]
    return result | {"segments": segments}


async def _events(call: Call, answer: Answer) -> AsyncGenerator[bytes, None]:
    texts = []
    async for text in answer.texts():
        texts.append(text)
        yield event({"type": "transcript.text.delta", "delta": text})
    yield event({"type": "transcript.text.done", "text": "".join(texts)} | call.warnings())


def _spans(output: Any, seconds: float) -> list[Span]:
    """Read the pipeline's timestamps. A sentence that the clip cuts off has no end of its own."""
    value = getattr(output, "value", None)
    chunks = value.get("chunks", ()) if isinstance(value, dict) else ()
    times = ((each["timestamp"], each["text"].strip()) for each in chunks)
    return [(a or 0, seconds if b is None else min(b, seconds), text) for (a, b), text in times]


def _subtitles(spans: list[Span], format: str) -> str:
    def clock(seconds: float) -> str:
        minutes, ms = divmod(round(seconds * 1000), 60_000)
        mark = "," if format == "srt" else "."
        return f"{minutes // 60:02}:{minutes % 60:02}:{ms // 1000:02}{mark}{ms % 1000:03}"

    cues = ["WEBVTT\n\n"] if format == "vtt" else []
    for number, (start, end, text) in enumerate(spans, 1):
        line = " ".join(text.split())
        line = html.escape(line, quote=False) if format == "vtt" else line
        cues.append(f"{number}\n{clock(start)} --> {clock(end)}\n{line}\n\n")
    return "".join(cues)
