"""Builds a request's chat messages, and finds the media in them. Nothing is ever fetched.

A message's content is a string or, as in OpenAI's API, a list of typed parts. The openai engine
uses this file too, so it must not import a model library."""

import base64
import io
from collections.abc import Mapping
from typing import Any

from PIL import Image

from ...stages.types.history import alternating, as_parts
from ...stages.types.openai import OpenAIOptions, OpenAIRequest
from ...stages.types.text import TextOptions, TextRequest
from ...transport.errors import InvalidRequest
from ...transport.values.media import as_seen

MAX_ITEMS = 64  # Of each kind.
ARGUMENTS = {"image": "images", "audio": "audio", "video": "video"}  # By the kind that each takes.
_FORMATS = ("PNG", "JPEG", "WEBP", "GIF")
KINDS = {name: kind for kind in ARGUMENTS for name in (kind, f"{kind}_url")}  # By part type.
KINDS["input_audio"] = "audio"
Messages = list[dict[str, Any]]
Media = dict[str, list[Any]]  # The items of each kind that a prompt has, in order.


def build_messages(
    request: TextRequest | OpenAIRequest,
    options: TextOptions | OpenAIOptions,
    arguments: Mapping[str, Any],
) -> tuple[Messages, Media]:
    """Return the messages with the stage's `template` and `system` applied, and their media.

    A part with media is reduced to `{"type": kind}`. `arguments` fill the template's fields."""
    loose = _loose_media(request)
    has_prompt = request.messages or request.prompt is not None or loose["audio"]
    if not has_prompt and "prompt" in options.template_fields:
        raise InvalidRequest("missing 'prompt' or 'messages'")
    messages, media = _extract_media(request, loose)
    if request.fit_history:
        messages = alternating(messages)
    if options.template is not None:
        # A tool's result, or an answer that the model continues, is no prompt.
        at = max((at for at, m in enumerate(messages) if m["role"] == "user"), default=-1)
        content = messages[at]["content"]
        others = [part for part in as_parts(content) if part["type"] != "text"]
        filled = options.template.format_map({**arguments, "prompt": _text_in(content)})
        messages[at] = {**messages[at], "content": others + as_parts(filled) if others else filled}
    if options.system and messages[0]["role"] != "system":
        messages.insert(0, {"role": "system", "content": options.system})
    return messages, media


def _loose_media(request: TextRequest | OpenAIRequest) -> Media:
    """Return the media that the request has outside its messages."""
    video = getattr(request, "video", None)
    if isinstance(video, list) and video and _is_frame(video[0]):
        video = [video]
    given = {
        "image": request.image if request.images is None else request.images,
        "audio": getattr(request, "audio", None),
        "video": list(video) if video is not None and getattr(video, "ndim", 0) == 5 else video,
    }
    return {
        kind: list(value) if isinstance(value, list) else [] if value is None else [value]
        for kind, value in given.items()
    }


def _is_frame(value: Any) -> bool:
    return isinstance(value, Image.Image) or getattr(value, "ndim", 0) == 3


def _extract_media(request: TextRequest | OpenAIRequest, loose: Media) -> tuple[Messages, Media]:
    """Return the messages without their media, and the media.

    `loose` items fill the parts of their kind that are empty. Without such parts, they go before
    the last message's text, and sound goes last."""
    media: Media = {kind: [] for kind in ARGUMENTS}

    def bare(part: Any) -> Any:
        """Check a part, and move its item to `media`."""
        if not isinstance(part, dict) or not isinstance(name := part.get("type"), str):
            raise InvalidRequest("messages: each part of a content is a mapping with a `type`")
        if name == "file":
            raise InvalidRequest(f"messages: a text stage reads no part of the type {name!r}")
        if name == "text" and not isinstance(part.get("text"), str):
            raise InvalidRequest("messages: a part of the type 'text' needs a `text`")
        if (kind := KINDS.get(name)) is None:
            return part
        keys = (kind, f"{kind}_url", name, "url", "path", "base64")
        media[kind].append(next((part[key] for key in keys if key in part), None))
        return {"type": kind}

    own = request.messages or [{"role": "user", "content": request.prompt}]
    messages = [
        {**m, "content": [*map(bare, c)] if isinstance(c := m.get("content"), list) else c or ""}
        for m in (*(request.history or ()), *own)
    ]
    for kind in ("audio", "video", "image"):
        found, items, name = media[kind], loose[kind], ARGUMENTS[kind]
        if wanted := sum(item is None for item in found):
            if wanted != len(items):
                problem = f"the messages leave room for {wanted}, not {len(items)}"
                raise InvalidRequest(f"{name}: {problem}")
            found[:] = [items.pop(0) if item is None else item for item in found]
        elif items:
            parts = as_parts(messages[-1]["content"])
            at = len(found) - sum(part["type"] == kind for part in parts)
            found[at:at] = items
            messages[-1] = {**messages[-1], "content": [{"type": kind}] * len(items) + parts}
        if len(found) > MAX_ITEMS:
            raise InvalidRequest(f"{name}: there are {len(found)}, over the limit of {MAX_ITEMS}")
    return messages, {kind: found for kind, found in media.items() if found}


def content_of(item: Any) -> Any:
    """Return the bytes of a `data:` URL or of OpenAI's `input_audio`, or else the item itself."""
    if isinstance(item, dict) and isinstance(data := item.get("data"), str):
        item = data if data.startswith("data:") else f"data:;base64,{data}"
    elif isinstance(item, dict):
        item = item.get("url")
    if isinstance(item, str) and item.startswith("data:"):
        return base64.b64decode(item.partition(";base64,")[2])
    return item


def opened_image(image: Any) -> Image.Image:
    """Decode a PIL image or a `data:` URL, as an upload would be."""
    if isinstance(image, dict):
        image = image.get("url")
    if isinstance(image, str) and image.startswith("data:"):
        try:
            image = Image.open(io.BytesIO(content_of(image)), formats=_FORMATS)
            image.load()
        except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
            kinds = ", ".join(_FORMATS)
            raise InvalidRequest(f"images: a `data:` URL is none of {kinds}: {error}") from None
    if not isinstance(image, Image.Image):
        raise InvalidRequest(
            f"images: expected a PIL image or a `data:` URL, got {type(image).__name__}; "
            "a stage opens no other URL and no path"
        )
    if 0 in image.size:
        raise InvalidRequest("images: an image has no pixels")
    try:
        return as_seen(image)
    except ValueError as error:
        raise InvalidRequest(f"images: {error}") from None


def as_text(content: Any) -> Any:
    """Join a list of text parts. A list with other parts is left for the chat template."""
    if isinstance(content, list) and all(part["type"] == "text" for part in content):
        return "".join(part["text"] for part in content)
    return content


def as_raw_prompt(messages: Messages) -> str:
    """Join the messages' text, for a call without a chat template."""
    return "\n\n".join(_text_in(message["content"]) for message in messages)


def _text_in(content: Any) -> str:
    return "".join(part["text"] for part in as_parts(content) if part["type"] == "text")
