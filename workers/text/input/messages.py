"""Builds a request's chat messages, and decodes the images in them. Nothing is ever fetched.

A message's content is a string or, as in OpenAI's API, a list of typed parts."""

import base64
import io
from collections.abc import Mapping
from typing import Any

from PIL import Image

from ....stages.types.openai import OpenAIOptions, OpenAIRequest
from ....stages.types.text import TextOptions, TextRequest
from ....transport.errors import InvalidRequest
from ....transport.values.media import as_seen

MAX_IMAGES = 64
_FORMATS = ("PNG", "JPEG", "WEBP", "GIF")
_UNSUPPORTED = ("audio", "input_audio", "audio_url", "video", "video_url", "file")
Messages = list[dict[str, Any]]


def build_messages(
    request: TextRequest | OpenAIRequest,
    options: TextOptions | OpenAIOptions,
    arguments: Mapping[str, Any],
) -> tuple[Messages, list[Image.Image]]:
    """Return the messages with the stage's `template` and `system` applied, and their images.

    Each image's part is reduced to `{"type": "image"}`. `arguments` fill the template's fields."""
    if request.messages is None and request.prompt is None and "prompt" in options.template_fields:
        raise InvalidRequest("missing 'prompt' or 'messages'")
    messages, images = _extract_images(request)
    if options.template is not None:
        content = messages[-1]["content"]
        others = [part for part in as_parts(content) if part["type"] != "text"]
        filled = options.template.format_map({**arguments, "prompt": _text_in(content)})
        messages[-1] = {**messages[-1], "content": others + as_parts(filled) if others else filled}
    if options.system and messages[0]["role"] != "system":
        messages.insert(0, {"role": "system", "content": options.system})
    return messages, [_opened(image) for image in images]


def _extract_images(request: TextRequest | OpenAIRequest) -> tuple[Messages, list[Any]]:
    """Return the messages without their images, and the images in order.

    The request's `images` fill the image parts that are empty. Without such parts, they go before
    the last message's text."""
    given = request.image if request.images is None else request.images
    loose = list(given) if isinstance(given, list) else [] if given is None else [given]
    found: list[Any] = []

    def bare(part: Any) -> Any:
        """Check a part, and move its image to `found`."""
        if not isinstance(part, dict) or not isinstance(kind := part.get("type"), str):
            raise InvalidRequest("messages: each part of a content is a mapping with a `type`")
        if kind in _UNSUPPORTED:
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
    return messages, found


def _opened(image: Any) -> Image.Image:
    """Decode a PIL image or a `data:` URL, as an upload would be."""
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
        raise InvalidRequest("images: an image has no pixels")
    try:
        return as_seen(image)
    except ValueError as error:
        raise InvalidRequest(f"images: {error}") from None


def as_parts(content: Any) -> Any:
    return [{"type": "text", "text": content}] if isinstance(content, str) else content or []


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
