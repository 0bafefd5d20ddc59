"""Messages whose content is a list of parts, and the images in them. Nothing is fetched."""

import base64
import io
from collections.abc import Mapping
from typing import Any

from PIL import Image

from ....stages.types.text import TextRequest
from ....transport.errors import InvalidRequest
from ....transport.values.media import as_seen

MAX_IMAGES = 64
_FORMATS = ("PNG", "JPEG", "WEBP", "GIF")
_UNREAD = ("audio", "input_audio", "audio_url", "video", "video_url", "file")
Messages = list[dict[str, Any]]


def without_images(request: TextRequest) -> tuple[Messages, list[Image.Image]]:
    """The messages with a bare part for each image, and the images in order. Those of `images` go
    to the parts that have none of their own, or else before the last message's text."""
    given = request.image if request.images is None else request.images
    loose = list(given) if isinstance(given, list) else [] if given is None else [given]
    found: list[Any] = []

    def bare(part: Any) -> Any:
        if not isinstance(part, dict) or not isinstance(kind := part.get("type"), str):
            raise InvalidRequest("messages: each part of a content is a mapping with a `type`")
        if kind in _UNREAD:
            raise InvalidRequest(f"messages: a text stage reads no part of the type {kind!r}")
        if kind == "text" and not isinstance(part.get("text"), str):
            raise InvalidRequest("messages: a part of the type 'text' needs a `text`")
        if kind not in ("image", "image_url"):
            return part
        names = ("image", "image_url", "url", "path", "base64")
        found.append(next((part[name] for name in names if name in part), None))
        return {"type": "image"}

    own = request.messages or [{"role": "user", "content": request.prompt}]
    messages = [
        {**m, "content": [*map(bare, m["content"])]} if isinstance(m["content"], list) else m
        for m in (*(request.history or ()), *own)
    ]
    if wanted := sum(image is None for image in found):
        if wanted != len(loose):
            raise InvalidRequest(f"images: the messages leave room for {wanted}, not {len(loose)}")
        found = [loose.pop(0) if image is None else image for image in found]
    elif loose:
        parts = as_parts(messages[-1]["content"])
        at = len(found) - sum(part["type"] == "image" for part in parts)
        found[at:at] = loose
        messages[-1] = {**messages[-1], "content": [{"type": "image"}] * len(loose) + parts}
    if len(found) > MAX_IMAGES:
        raise InvalidRequest(f"images: there are {len(found)}, over the limit of {MAX_IMAGES}")
    return messages, [_opened(image) for image in found]


def completed(
    messages: Messages, template: str | None, fields: Mapping[str, Any], system: str | None
) -> Messages:
    """With the filled template as the last one's text, and a system message if they have none."""
    *earlier, last = messages
    if template is not None:
        parts = last["content"] if isinstance(last["content"], list) else []
        others = [part for part in parts if part["type"] != "text"]
        filled = template.format_map(fields)
        last = {**last, "content": others + as_parts(filled) if others else filled}
    messages = [*earlier, last]
    if system and messages[0]["role"] != "system":
        messages.insert(0, {"role": "system", "content": system})
    return messages


def _opened(image: Any) -> Image.Image:
    if isinstance(image, dict):
        image = image.get("url")
    if isinstance(image, str) and image.startswith("data:"):
        try:
            file = io.BytesIO(base64.b64decode(image.partition(";base64,")[2]))
            image = Image.open(file, formats=_FORMATS)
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
        raise InvalidRequest("images: one has no pixels")
    try:
        return as_seen(image)
    except ValueError as error:
        raise InvalidRequest(f"images: {error}") from None


def as_parts(content: Any) -> Any:
    return [{"type": "text", "text": content}] if isinstance(content, str) else content or []


def as_text(content: Any) -> Any:
    """Parts of another type than text are left for the chat template."""
    if isinstance(content, list) and all(part["type"] == "text" for part in content):
        return "".join(part["text"] for part in content)
    return content


def text_in(content: Any) -> str:
    return "".join(part["text"] for part in as_parts(content) if part["type"] == "text")
