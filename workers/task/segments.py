"""Collects what Whisper knows about one clip: its language, and its segments with their scores."""

import zlib
from dataclasses import dataclass, field
from typing import Any

from numpy.typing import NDArray

from .silence import sound_span

FRAMES_A_SECOND = 100  # Whisper's `seek` counts these.
_PAUSE_S, _MARGIN_S = 1, 0.3  # A pause at a segment's edge is cut down to the margin.


@dataclass
class Window:
    """The 30 s that Whisper is decoding. The fields are those of a segment in OpenAI's API."""

    seek: int
    temperature: float = 0.0
    avg_logprob: float = 0.0
    no_speech_prob: float = 0.0


@dataclass
class Segments:
    """One clip's segments. They are collected only if they are `wanted`."""

    samples: NDArray[Any]
    rate: int
    tokenizer: Any
    wanted: bool
    language: str = "en"  # A model that knows only English has no token for it.
    _spoken: list[dict[str, Any]] = field(default_factory=list)
    _wordless: list[dict[str, Any]] = field(default_factory=list)

    def between(self, start: float, end: float) -> NDArray[Any]:
        return self.samples[round(start * self.rate) : round(end * self.rate)]

    def add(self, window: Window, segments: list[dict[str, Any]]) -> None:
        """Add the segments that `generate` has found in a window."""
        end_of_text = self.tokenizer.eos_token_id  # It stands for the words that were blanked.
        tokens = [[t for t in each["tokens"].tolist() if t != end_of_text] for each in segments]
        texts = [self.tokenizer.decode(each, skip_special_tokens=True) for each in tokens]
        data = "".join(texts).strip().encode()
        scores = vars(window) | {"compression_ratio": len(data) / len(zlib.compress(data))}
        for segment, ids, text in zip(segments, tokens, texts, strict=True):
            start, end = float(segment["start"]), float(segment["end"])
            if span := sound_span(self.between(start, end), self.rate):
                # Whisper starts a segment where the last one ended, however long the pause.
                first, last = start + span[0], start + span[1]
                start = first - _MARGIN_S if first - start > _PAUSE_S else start
                end = last + _MARGIN_S if end - last > _PAUSE_S else end
            end = min(end, len(self.samples) / self.rate)
            found = {"start": round(start, 2), "end": round(end, 3), "text": text, "tokens": ids}
            if text.strip():
                self._spoken.append(found | scores)
            elif span:
                self._wordless.append(found | scores)

    def result(self) -> list[dict[str, Any]]:
        """Return the segments with words. If sound gave none, empty ones hold the scores for it."""
        return self._spoken or self._wordless
