"""/v1/images/generations and /v1/images/edits."""

import secrets
import time
from collections.abc import AsyncGenerator
from functools import partial
from typing import Annotated, Any, ClassVar, Literal, NamedTuple

from msgspec import Meta
from starlette.responses import Response

from ...orchestrator.config.references import ABSENT, follow
from ...orchestrator.observe.observer import Run
from ...stages.options.schemas import NOTHING
from ...transport.errors import StageError
from ...transport.messages import Preview
from ...transport.values.media import as_image
from ...transport.values.references import opened
from ..endpoint import EVENTS, Endpoint, Stream, event
from ..errors import Refusal, invalid, unsupported
from ..request.bodies import File, OpenAIBody
from ..request.building import Order
from ..request.targets import Target
from ..response.answers import Answer, flat, usage_of
from ..response.rendering import IMAGE_FORMATS, image_file, off_loop
from ..service import Call


class PaintingBody(OpenAIBody, kw_only=True):
    """With the fields that vLLM-Omni's clients send."""

    prompt: str
    size: str | None = None
    negative_prompt: str | None = None
    num_inference_steps: int | None = None
    guidance_scale: float | None = None
    true_cfg_scale: float | None = None

    def order(self, call: Call, target: Target) -> Order:
        order = Order(call.omni, self, [target])
        order.put_prompt(self.prompt)
        order.put_size(target.stage, self.size)
        if self.negative_prompt or order.takes(target.stage, "negative_prompt"):
            order.put(target.stage, "negative_prompt", self.negative_prompt)
        for name in ("num_inference_steps", "guidance_scale", "true_cfg_scale"):
            order.put(target.stage, name, getattr(self, name))
        order.put_extras(call.extras)
        return order


class ImageGeneration(PaintingBody, kw_only=True):
    idle: ClassVar = {
        "quality": ("auto", "standard"),
        "background": ("auto",),
        "moderation": ("auto",),
    }

    n: Annotated[int, Meta(ge=1)] | None = None
    response_format: Literal["b64_json", "url"] = "b64_json"
    output_format: str = "png"
    output_compression: Annotated[int, Meta(ge=0, le=100)] | None = None
    stream: bool = False
    partial_images: Annotated[int, Meta(ge=0, le=100)] = 0


class ImageEdit(ImageGeneration, kw_only=True):
    image: File = None
    images: list[dict[str, Any]] = []
    mask: File = None
    mask_image: File = None


class Picture(NamedTuple):
    data: bytes
    media_type: str


async def generate(call: Call, body: ImageGeneration) -> Any:
    target = call.service.target("images")
    return await _paint(call, body, target, body.order(call, target), "image_generation")


async def edit(call: Call, body: ImageEdit) -> Any:
    target = call.service.target("images")
    stage, order = target.stage, body.order(call, target)
    sources = [*flat(body.image), *(each.get("image_url") for each in body.images)]
    if not sources:
        raise invalid("image", "there is none")
    if body.mask is not None and body.mask_image is not None:
        raise invalid("mask", "cannot go with `mask_image`")
    images, holes = zip(
        *[await call.intake.cut_out("image", each) for each in sources], strict=True
    )
    mask = holes[0] if order.names(stage, "mask_image") else None
    if body.mask is not None:
        drawn, clear = await call.intake.cut_out("mask", body.mask)
        mask = clear or drawn
    elif body.mask_image is not None:
        mask = await call.intake.image("mask_image", body.mask_image)
    order.put(stage, "image", [*images] if images[1:] else images[0])
    order.put(stage, "mask_image", mask, "mask")
    return await _paint(call, body, target, order, "image_edit")


async def _paint(call: Call, body: ImageGeneration, target: Target, order: Order, kind: str) -> Any:
    stage = target.stage
    if body.output_format not in IMAGE_FORMATS:
        raise unsupported("output_format", body.output_format, IMAGE_FORMATS)
    if body.output_format == "png" and body.output_compression not in (None, 100):
        raise invalid("output_compression", "is for jpeg and webp")
    if body.partial_images and not body.stream:
        raise invalid("partial_images", "needs `stream`")
    if body.stream and body.response_format == "url":
        raise unsupported("response_format", "url", ["b64_json"], " in a stream")
    if body.n != 1 or order.takes(stage, "n"):
        order.put(stage, "n", body.n)
    previews = call.omni.ready(stage).schemas.get("preview_every", NOTHING) != NOTHING
    if body.partial_images and previews:  # a function may yield them unasked
        steps = order.value(stage, "num_inference_steps")
        count = steps if type(steps) is int else 1
        order.put(stage, "preview_every", max(1, count // (body.partial_images + 1)))
    run = await call.start(order.request(), order.part, [stage] * body.stream)
    if body.stream:
        return Stream(_events(call, body, target, run, kind))
    answer = Answer(call.omni, target.output)
    pictures = [each async for happening in run for each in answer.pieces(happening)]
    made = await _finished(body, target, run, pictures)
    if body.response_format == "url":
        size = sum(len(each["b64_json"]) for each in made)
        call.service.store.make_room(call.owner, size, len(made))
        for each in made:
            each["url"] = _stored(
                call, Picture(each.pop("b64_json"), f"image/{body.output_format}")
            )
    about = {"created": int(time.time()), "output_format": body.output_format}
    return about | {"size": made[0]["size"], "data": made} | call.warned()


async def _encoded(body: ImageGeneration, picture: Any) -> dict[str, Any]:
    """JSON writes bytes as base64."""
    image = await off_loop(lambda: as_image(opened(picture)))
    file = await off_loop(partial(image_file, image, body.output_format, body.output_compression))
    return {"b64_json": file, "size": f"{image.width}x{image.height}"}


async def _finished(
    body: ImageGeneration, target: Target, run: Run, pictures: list[Any]
) -> list[dict[str, Any]]:
    if not pictures:
        raise StageError(f"stage {target.output.origin!r} made no picture")
    made = [await _encoded(body, picture) for picture in pictures]
    texts = follow(target.revised_prompt, run.outputs) if target.revised_prompt else ABSENT
    seeds = follow(target.output._replace(path=("seeds",)), run.outputs)
    for name, values, kind in (("revised_prompt", texts, str), ("seed", seeds, int)):
        # Each item of a stage with `each` has one prompt for its n pictures.
        if (known := [*flat(values)]) and len(made) % len(known) == 0:
            for index, each in enumerate(made):
                if isinstance(value := known[index * len(known) // len(made)], kind):
                    each[name] = value
    return made


async def _events(
    call: Call, body: ImageGeneration, target: Target, run: Run, kind: str
) -> AsyncGenerator[bytes, None]:
    def told(name: str, fields: dict[str, Any]) -> bytes:
        about = {"type": f"{kind}.{name}", "created_at": int(time.time())}
        about |= {"output_format": body.output_format, "background": "auto", "quality": "auto"}
        return event(about | fields, f"{kind}.{name}")

    answer, pictures, partials = Answer(call.omni, target.output), [], 0
    async for happening in run:
        pictures += answer.pieces(happening)
        if isinstance(happening, Preview) and partials < body.partial_images:
            for index, preview in enumerate(happening.images):
                place = {"partial_image_index": partials, "index": index}
                yield told("partial_image", await _encoded(body, preview) | place)
            partials += 1
    total = usage_of([run])
    usage = {
        "input_tokens": total.prompt_tokens,
        "input_tokens_details": {"text_tokens": total.prompt_tokens, "image_tokens": 0},
        "output_tokens": total.completion_tokens,
        "total_tokens": total.total_tokens,
    }
    for index, each in enumerate(await _finished(body, target, run, pictures)):
        yield told("completed", each | {"index": index, "usage": usage} | call.warned())


def _stored(call: Call, picture: Picture) -> str:
    token = secrets.token_hex(16)
    call.service.store.put(call.owner, token, picture, len(picture.data))
    return f"{call.http.base_url}v1/images/files/{token}"


async def download(call: Call) -> Response:
    """It takes no key, so that a page can show it: its name cannot be guessed."""
    picture = call.service.store.get(call.owner, call.http.path_params["token"])
    if not isinstance(picture, Picture):
        raise Refusal(404, "not_found", "there is no such picture")
    return Response(picture.data, media_type=picture.media_type)


_GIVES = ("application/json", EVENTS)
ENDPOINTS = [
    Endpoint(
        "POST", "/v1/images/generations", "Paint pictures", generate, ImageGeneration, gives=_GIVES
    ),
    Endpoint(
        "POST", "/v1/images/edits", "Paint from pictures", edit, ImageEdit,
        takes_forms=True, gives=_GIVES,
    ),
    Endpoint(
        "GET", "/v1/images/files/{token}", "A picture that was answered as a URL", download,
        key="none", gives=tuple(f"image/{format}" for format in IMAGE_FORMATS),
    ),
]  # fmt: skip
