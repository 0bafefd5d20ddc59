"""/v1/images/generations and /v1/images/edits, and the pictures that they answer as URLs."""

import secrets
import time
from collections.abc import AsyncGenerator
from typing import Annotated, Any, ClassVar, Literal
from urllib.parse import quote

from msgspec import Meta
from starlette.responses import Response

from ...orchestrator.config.references import follow
from ...orchestrator.routes.answers import Answer, flatten
from ...stages.options.schemas import NOTHING
from ...transport.errors import StageError
from ...transport.messages import Preview
from ...transport.values.media import as_image
from ...transport.values.references import dereference
from ..call import Call
from ..endpoint import EVENTS, JSON, Router, Stream, named_event
from ..errors import APIError, check_supported, invalid
from ..request.bodies import File, OpenAIBody
from ..request.building import RequestBuilder
from ..response.rendering import encode_in_thread, image_file

router = Router()
_MEDIA_TYPES = {format: f"image/{format}" for format in ("png", "jpeg", "webp")}
_FILES = "/v1/images/files/"


class DiffusionBody(OpenAIBody, kw_only=True):
    """The fields of the image and video routes, with those that vLLM-Omni's clients send."""

    prompt: str
    size: str | None = None
    negative_prompt: str | None = None
    num_inference_steps: int | None = None
    guidance_scale: float | None = None
    true_cfg_scale: float | None = None

    def builder(self, call: Call, route: str) -> RequestBuilder:
        """Begin a request with these fields."""
        builder = RequestBuilder(call.observer, self, call.service.target(route))
        builder.put_prompt(self.prompt)
        builder.put_size(self.size)
        builder.put_optional("negative_prompt", self.negative_prompt, "")
        for name in ("num_inference_steps", "guidance_scale", "true_cfg_scale"):
            builder.put(name, getattr(self, name))
        builder.put_extras(call.extras)
        return builder


class ImageGeneration(DiffusionBody, kw_only=True):
    """A prompt to generate pictures from."""

    no_ops: ClassVar = {
        "quality": ("auto", "standard"),
        "background": ("auto",),
        "moderation": ("auto",),
    }
    event_prefix: ClassVar = "image_generation"

    n: Annotated[int, Meta(ge=1)] | None = None
    response_format: Literal["b64_json", "url"] = "b64_json"
    output_format: str = "png"
    output_compression: Annotated[int, Meta(ge=0, le=100)] | None = None
    stream: bool = False
    partial_images: Annotated[int, Meta(ge=0, le=100)] = 0

    def encode(self, picture: Any) -> dict[str, Any]:
        """Encode a picture in the requested format. The JSON encoder writes bytes as base64."""
        image = as_image(dereference(picture))
        file = image_file(image, self.output_format, self.output_compression)
        return {"b64_json": file, "size": f"{image.width}x{image.height}"}


class ImageEdit(ImageGeneration, kw_only=True):
    """A prompt and the pictures to edit, with an optional mask."""

    event_prefix: ClassVar = "image_edit"

    image: File = None
    images: list[dict[str, Any]] = []
    mask: File = None
    mask_image: File = None


@router.add("POST", "/v1/images/generations", gives=(JSON, EVENTS))
async def generate(call: Call, body: ImageGeneration) -> Any:
    """Generate pictures."""
    return await _respond(call, body, body.builder(call, "images"))


@router.add("POST", "/v1/images/edits", takes_forms=True, gives=(JSON, EVENTS))
async def edit(call: Call, body: ImageEdit) -> Any:
    """Generate pictures from pictures."""
    builder = body.builder(call, "images")
    sources = [*flatten(body.image), *(each.get("image_url") for each in body.images)]
    if not sources:
        raise invalid("image", "there is none; an edit needs at least one picture")
    if body.mask is not None and body.mask_image is not None:
        raise invalid("mask", "cannot go with `mask_image`")
    decoded = [await call.uploads.with_mask("image", source) for source in sources]
    images, masks = zip(*decoded, strict=True)
    mask = masks[0] if builder.declares("mask_image") else None
    if body.mask is not None:
        drawn, transparent = await call.uploads.with_mask("mask", body.mask)
        mask = transparent or drawn
    elif body.mask_image is not None:
        mask = await call.uploads.image("mask_image", body.mask_image)
    builder.put("image", [*images] if images[1:] else images[0])
    builder.put("mask_image", mask, "mask")
    return await _respond(call, body, builder)


@router.add("GET", _FILES + "{token}", key="none", covers_all=True, gives=(*_MEDIA_TYPES.values(),))
async def download(call: Call) -> Response:
    """Download a picture that was answered as a URL.

    The route takes no key, so that a web page can show the picture. The token cannot be guessed.
    """
    for service in call.server.services.values():
        response = service.store.get(call.owner, call.http.path_params["token"])
        if isinstance(response, Response):
            return response
    raise APIError(404, "not_found", "there is no such picture")


async def _respond(call: Call, body: ImageGeneration, builder: RequestBuilder) -> Any:
    check_supported("output_format", body.output_format, _MEDIA_TYPES)
    if body.output_format == "png" and body.output_compression not in (None, 100):
        raise invalid("output_compression", "is for jpeg and webp")
    if body.partial_images and not body.stream:
        raise invalid("partial_images", "needs `stream`")
    if body.stream:
        check_supported("response_format", body.response_format, ["b64_json"], " in a stream")
    if builder.declares("num_return_sequences"):  # A language model that paints.
        builder.put("num_return_sequences", body.n, "n")
    else:
        builder.put_optional("n", body.n, 1)
    # A stage without `preview_every` is not refused, since a function may yield previews unasked.
    if body.partial_images and builder.ready.schemas.get("preview_every", NOTHING) != NOTHING:
        steps = builder.value("num_inference_steps")
        count = steps if type(steps) is int else 1
        builder.put("preview_every", max(1, count // (body.partial_images + 1)))
    if body.stream:
        return Stream(_events(call, body, await call.ask(builder, [builder.stage])))
    answer = await call.ask(builder)
    data = await _entries(body, answer, [picture async for picture in answer.chunks()])
    if body.response_format == "url":
        # `base_url` has the prefix of the outermost application, which may not be this one.
        store, prefix = call.service.store, quote(call.http.scope.get("root_path", "").rstrip("/"))
        store.make_room(call.owner, sum(len(entry["b64_json"]) for entry in data), len(data))
        for entry in data:
            file = Response(entry.pop("b64_json"), media_type=_MEDIA_TYPES[body.output_format])
            store.put(call.owner, token := secrets.token_hex(16), file, len(file.body))
            entry["url"] = str(call.http.base_url.replace(path=prefix + _FILES + token))
    head = {"created": int(time.time()), "output_format": body.output_format}
    return head | {"size": data[0]["size"], "data": data} | call.warnings()


async def _entries(
    body: ImageGeneration, answer: Answer, pictures: list[Any]
) -> list[dict[str, Any]]:
    """Encode the finished pictures, each with its seed and revised prompt if those are known."""
    if not pictures:
        raise StageError(f"stage {answer.stage!r} made no picture")
    entries = [await encode_in_thread(body.encode, picture) for picture in pictures]
    seeds = follow(answer.source._replace(path=("seeds",)), answer.run.outputs)
    for name, found, kind in (("revised_prompt", answer.revised_prompt, str), ("seed", seeds, int)):
        # In a stage with `each`, every item has one prompt for its n pictures.
        if (values := [*flatten(found)]) and len(entries) % len(values) == 0:
            for index, entry in enumerate(entries):
                if isinstance(value := values[index * len(values) // len(entries)], kind):
                    entry[name] = value
    return entries


async def _events(call: Call, body: ImageGeneration, answer: Answer) -> AsyncGenerator[bytes, None]:
    def image_event(name: str, fields: dict[str, Any]) -> bytes:
        settings = {"output_format": body.output_format, "background": "auto", "quality": "auto"}
        fields = {"created_at": int(time.time())} | settings | fields
        return named_event(f"{body.event_prefix}.{name}", fields)

    pictures, partials = [], 0
    async for event in answer.run:
        pictures += answer.chunks_in(event)
        if isinstance(event, Preview) and partials < body.partial_images:
            for index, preview in enumerate(event.images):
                entry = await encode_in_thread(body.encode, preview) | {"index": index}
                yield image_event("partial_image", entry | {"partial_image_index": partials})
            partials += 1
    total = call.usage()
    usage = {
        "input_tokens": total.prompt_tokens,
        "input_tokens_details": {"text_tokens": total.prompt_tokens, "image_tokens": 0},
        "output_tokens": total.completion_tokens,
        "total_tokens": total.total_tokens,
    }
    for index, entry in enumerate(await _entries(body, answer, pictures)):
        yield image_event("completed", entry | {"index": index, "usage": usage} | call.warnings())
