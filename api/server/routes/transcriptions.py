"""/v1/audio/transcriptions."""

import html
from collections.abc import AsyncGenerator
from typing import Any, ClassVar, Literal

from starlette.responses import PlainTextResponse

from ...orchestrator.observe.observer import Run
from ..endpoint import EVENTS, Endpoint, Stream, event
from ..errors import invalid, unsupported
from ..request.bodies import File, OpenAIBody
from ..request.building import Order
from ..response.answers import Answer
from ..service import Call

_FORMATS = ("json", "text", "verbose_json", "srt", "vtt")
Unit = Literal["segment", "word"]


class Transcription(OpenAIBody, kw_only=True):
    idle: ClassVar = {"chunking_strategy": ("auto",), "include": ([],), "prompt": ("",)}

    file: File
    language: str | None = None
    temperature: float | None = None
    response_format: str = "json"
    timestamp_granularities: list[Unit] | Unit = []
    stream: bool = False


async def transcribe(call: Call, body: Transcription) -> Any:
    target, format = call.service.target("transcriptions"), body.response_format
    stage, order = target.stage, Order(call.omni, body, [target])
    given = body.timestamp_granularities
    units = {given} if isinstance(given, str) else set(given)
    offered = _FORMATS if order.names(stage, "return_timestamps") else _FORMATS[:2]
    if format not in (offered[:2] if body.stream else offered):
        raise unsupported("response_format", format, offered[:2] if body.stream else offered)
    if units and (format != "verbose_json" or len(units) > 1):
        raise invalid("timestamp_granularities", "expected one, with response_format verbose_json")
    clip = await call.intake.audio("file", body.file)
    order.put(stage, "audio", clip, "file")
    order.put(stage, "language", body.language or None)
    order.put(stage, "temperature", body.temperature or None)  # it is greedy unless told otherwise
    if format not in _FORMATS[:2]:
        generates = order.names(stage, "return_language")  # one that does not has only words
        order.put(stage, "return_timestamps", True if generates and "word" not in units else "word")
    order.put_extras(call.extras)
    answer = Answer(call.omni, target.output)
    run = await call.start(order.request(), order.part, [answer.stage] * body.stream)
    if body.stream:
        return Stream(_events(call, run, answer))
    text = "".join([answer.text(happening) async for happening in run])
    usage = {"usage": {"type": "duration", "seconds": clip.seconds}} | call.warned()
    if format in _FORMATS[:2]:
        return PlainTextResponse(text) if format == "text" else {"text": text} | usage
    spans = _spans(run.outputs.get(stage), clip.seconds)
    if format != "verbose_json":
        return PlainTextResponse(_subtitles(spans, format))
    language = body.language or call.omni.config.stages[stage].defaults.get("language", "")
    about = {"task": "transcribe", "language": language, "duration": clip.seconds, "text": text}
    if "word" in units:
        return about | usage | {"words": [{"start": a, "end": b, "word": w} for a, b, w in spans]}
    segments = [{"id": i, "start": a, "end": b, "text": t} for i, (a, b, t) in enumerate(spans)]
    return about | usage | {"segments": segments}


async def _events(call: Call, run: Run, answer: Answer) -> AsyncGenerator[bytes, None]:
    pieces = []
    async for happening in run:
        if text := answer.text(happening):
            pieces.append(text)
            yield event({"type": "transcript.text.delta", "delta": text})
    yield event({"type": "transcript.text.done", "text": "".join(pieces)} | call.warned())


def _spans(output: Any, seconds: float) -> list[tuple[float, float, str]]:
    """A clip that ends in the middle of a sentence gives that one no end."""
    value = getattr(output, "value", None)
    chunks = value.get("chunks", ()) if isinstance(value, dict) else ()
    times = ((each["timestamp"], each["text"].strip()) for each in chunks)
    return [(a or 0, seconds if b is None else min(b, seconds), text) for (a, b), text in times]


def _subtitles(spans: list[tuple[float, float, str]], format: str) -> str:
    def clock(seconds: float) -> str:
        minutes, ms = divmod(round(seconds * 1000), 60_000)
        mark = "," if format == "srt" else "."
        return f"{minutes // 60:02}:{minutes % 60:02}:{ms // 1000:02}{mark}{ms % 1000:03}"

    cues = ["WEBVTT\n\n"] * (format == "vtt")
    for number, (start, end, text) in enumerate(spans, 1):
        line = " ".join(text.split())
        line = html.escape(line, quote=False) if format == "vtt" else line
        cues.append(f"{number}\n{clock(start)} --> {clock(end)}\n{line}\n\n")
    return "".join(cues)


ENDPOINTS = [
    Endpoint(
        "POST", "/v1/audio/transcriptions", "Write down speech", transcribe, Transcription,
        takes_forms=True, gives=("application/json", "text/plain", EVENTS),
    )
]  # fmt: skip
