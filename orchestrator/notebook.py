"""Renders a result's outputs as HTML, for a notebook to show. All text is escaped."""

import io
import reprlib
from collections.abc import Iterable, Mapping
from html import escape
from typing import Any

from msgspec import Struct
from PIL import Image

from ..stages.options.outputs import MediaOutput
from ..transport.values.audio import Audio
from ..transport.values.media import as_png_holds, data_url

# These limits keep a notebook's file small. The result itself still has everything.
MAX_ITEMS, MAX_SIDE, MAX_CHARACTERS, MAX_DEPTH = 16, 512, 20_000, 4
_MAIN_FIELDS = ("label", "text", "audio", "value")  # The first that is set stands for an output.


def as_html(outputs: Mapping[str, Any], warnings: Iterable[str]) -> str:
    """Return a table with a row for each stage's output, and one for each warning."""
    rows = [(name, _html(output, MAX_DEPTH)) for name, output in outputs.items()]
    rows += [("warning", _text(warning)) for warning in warnings]
    cell = 'style="text-align: left; vertical-align: top"'
    lines = (
        f"<tr><th {cell}>{escape(name)}</th><td {cell}>{html}</td></tr>" for name, html in rows
    )
    return f"<table>{''.join(lines)}</table>"


def _html(value: Any, depth: int) -> str:
    try:
        return _rich(value, depth) or _text(reprlib.repr(value))
    except (ValueError, OSError):  # Such as a picture of no size, or sound that WAV cannot hold.
        return _text(reprlib.repr(value))


def _rich(value: Any, depth: int) -> str | None:
    match value:
        case str():
            return _text(value)
        case Image.Image() if isinstance(picture := as_png_holds(value), Image.Image):
            small, file = picture.copy(), io.BytesIO()
            small.thumbnail((MAX_SIDE, MAX_SIDE))
            small.save(file, "PNG")
            return f'<img src="{data_url("image/png", file.getvalue())}" style="margin: 2px">'
        case Audio():
            return _player("audio", "audio/wav", value.wav())
        case MediaOutput(video=[_, *_] as clips):
            shown = range(min(len(clips), MAX_ITEMS))
            return "".join(_player("video", "video/mp4", value.mp4(index)) for index in shown)
        case MediaOutput(audio=[_, *_] as clips, images=[]):
            shown = range(min(len(clips), MAX_ITEMS))
            return "".join(_player("audio", "audio/wav", value.wav(index)) for index in shown)
        case MediaOutput():
            return _html(value.images, depth)
        case Struct():
            main = (getattr(value, name, None) for name in _MAIN_FIELDS)
            first = next((each for each in main if each is not None), None)
            return _text(repr(value)) if first is None else _html(first, depth)
        case list() | tuple() if depth and not all(isinstance(v, int | float) for v in value):
            return _some([_html(item, depth - 1) for item in value[:MAX_ITEMS]], len(value))
        case dict() if depth:
            pairs = list(value.items())[:MAX_ITEMS]
            lines = (f"<div><b>{escape(str(k))}</b> {_html(v, depth - 1)}</div>" for k, v in pairs)
            return _some(list(lines), len(value))
    return None


def _some(parts: list[str], count: int) -> str:
    return "".join(parts) + (_text(f"and {count - len(parts)} more") if count > len(parts) else "")


def _text(text: str) -> str:
    cut = text if len(text) <= MAX_CHARACTERS else f"{text[:MAX_CHARACTERS]}…"
    # MathJax, which would typeset what lies between two dollar signs, skips a <pre>.
    return f'<pre style="white-space: pre-wrap; margin: 0">{escape(cut)}</pre>'


def _player(tag: str, media_type: str, data: bytes) -> str:
    return f'<{tag} controls src="{data_url(media_type, data)}"></{tag}>'
