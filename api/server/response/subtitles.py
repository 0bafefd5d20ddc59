"""Turns a transcriber's timestamps into ordered segments, and those into subtitles."""

import html
import zlib
from bisect import bisect_left
from typing import Any

from msgspec import Struct, convert, structs

_PAUSE_S, _LONGEST_S = 0.5, 7  # Either ends a segment that is built from words.


class Word(Struct):
    """A word, and the seconds at which it starts and ends."""

    word: str
    start: float
    end: float


class Segment(Struct, kw_only=True):
    """A stretch of a transcript. The defaults stand for scores that the model does not have."""

    id: int = 0
    seek: int = 0
    start: float
    end: float
    text: str
    tokens: list[int] = []
    temperature: float = 0.0
    avg_logprob: float = 0.0
    compression_ratio: float = 0.0
    no_speech_prob: float = 0.0


def words_of(result: dict[str, Any], seconds: float) -> list[Word]:
    """Read a pipeline's `chunks`, in order and within the clip. The last may have no end."""
    words, last = [], 0.0
    onsets = sorted([0, *(each["start"] for each in result.get("segments", ()))])
    for chunk in result.get("chunks", ()):
        start, end = chunk["timestamp"]
        start = min(max(float(start or 0), last), seconds)
        last = seconds if end is None else min(max(float(end), start), seconds)
        onset = onsets[max(0, bisect_left(onsets, last) - 1)]
        if onset - start > 2 * _PAUSE_S:  # Whisper counts a pause as a part of the next word.
            start = onset
        if text := chunk["text"].strip():
            words.append(Word(text, start, last))
    return words


def segments_of(result: dict[str, Any], seconds: float, by_word: bool) -> list[Segment]:
    """Return segments that follow each other within the clip, and that each last a while.

    They are the model's own `segments`, or else made from `chunks`, which are words if `by_word`.
    """
    if "segments" in result:
        found = convert(result["segments"], list[Segment])
    else:
        words = words_of(result, seconds)
        found = [*map(_joined, _phrases(words) if by_word else ([each] for each in words))]
    kept: list[Segment] = []
    for segment in found:
        start = round(max(segment.start, kept[-1].end if kept else 0), 3)
        end, text = min(round(segment.end, 3), seconds), segment.text.strip()
        if end - start >= 0.001 or not kept:
            start, end = (start, end) if end - start >= 0.001 else (0, min(end or 1, seconds))
            kept.append(structs.replace(segment, id=len(kept), start=start, end=end, text=text))
        else:  # The model gave these words no time of their own.
            kept[-1].text = f"{kept[-1].text} {text}".strip()
            kept[-1].tokens = kept[-1].tokens + segment.tokens
    return kept


def _phrases(words: list[Word]) -> list[list[Word]]:
    phrases: list[list[Word]] = []
    for word in words:
        last = phrases[-1] if phrases else None
        if last and word.start - last[-1].end < _PAUSE_S and word.end - last[0].start <= _LONGEST_S:
            last.append(word)
        else:
            phrases.append([word])
    return phrases


def _joined(words: list[Word]) -> Segment:
    text = " ".join(each.word for each in words)
    ratio = len(text.encode()) / len(zlib.compress(text.encode()))
    return Segment(start=words[0].start, end=words[-1].end, text=text, compression_ratio=ratio)


def subtitles(segments: list[Segment], format: str) -> str:
    """Write a cue for each segment with words, as `srt` or `vtt`."""

    def clock(seconds: float) -> str:
        minutes, ms = divmod(round(seconds * 1000), 60_000)
        mark = "," if format == "srt" else "."
        return f"{minutes // 60:02}:{minutes % 60:02}:{ms // 1000:02}{mark}{ms % 1000:03}"

    cues = ["WEBVTT\n\n"] if format == "vtt" else []
    for number, segment in enumerate((each for each in segments if each.text), 1):
        line = " ".join(segment.text.split())
        line = html.escape(line, quote=False) if format == "vtt" else line.replace("-->", "->")
        cues.append(f"{number}\n{clock(segment.start)} --> {clock(segment.end)}\n{line}\n\n")
    return "".join(cues)
