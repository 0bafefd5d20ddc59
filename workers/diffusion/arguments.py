"""Converts a request's values, as they arrive over the wire, to those that a pipeline takes."""

import dataclasses
from collections.abc import Iterator
from types import NoneType, UnionType
from typing import Any, Union, get_args, get_origin

from PIL import Image

from ...transport.errors import InvalidRequest
from ...transport.values.media import as_input
from ..nested import map_leaves

SIDES = ("width", "height")


def as_annotated(name: str, value: Any, annotation: Any) -> Any:
    """Rebuild the tuples and dataclasses that crossed the wire as lists and dicts."""
    if isinstance(value, list) and kinds_of(annotation) == {tuple}:
        return tuple(value)
    kind = next(_dataclasses_in(annotation), None)
    if kind is None or dict in kinds_of(annotation):
        return value
    if isinstance(value, list):
        return [as_annotated(name, each, annotation) for each in value]
    try:
        return kind(**value) if isinstance(value, dict) else value
    except TypeError as error:
        raise InvalidRequest(f"{name}: {error}") from error


def as_pictures(name: str, value: Any, *, keeps_alpha: bool) -> Any:
    """Normalise pictures as uploads are. `keeps_alpha` is for a VAE that takes transparency."""
    if isinstance(value, list):
        return [as_pictures(name, each, keeps_alpha=keeps_alpha) for each in value]
    if isinstance(value, dict):
        return {k: as_pictures(str(k), v, keeps_alpha=keeps_alpha) for k, v in value.items()}
    if keeps_alpha and isinstance(value, Image.Image) and value.mode == "RGBA":
        return value
    try:
        return as_input(name, value)
    except ValueError as error:
        raise InvalidRequest(f"{name}: {error}") from error


def resized(arguments: dict[str, Any], width: int | None, height: int | None) -> Any:
    """Scale `image` and the pictures of its size, for a pipeline whose output follows that size.

    A side that is not given keeps the picture's proportions."""
    image = arguments.get("image")
    first = image[0] if isinstance(image, list) and image else image
    if not isinstance(first, Image.Image):
        raise InvalidRequest(
            "width and height: this pipeline takes its size from `image`, which must then be a "
            "PIL picture"
        )
    old = first.size
    scale = width / old[0] if width else (height or old[1]) / old[1]
    new = width or max(1, round(old[0] * scale)), height or max(1, round(old[1] * scale))

    def resize(picture: Image.Image) -> Image.Image:
        return picture.resize(new, Image.Resampling.LANCZOS) if picture.size == old else picture

    return map_leaves(arguments, resize, Image.Image)


def kinds_of(annotation: Any) -> set[Any]:
    """Return the classes that an annotation allows, apart from None: `{list}` for `list[int]`."""
    union = get_origin(annotation) in (Union, UnionType)
    options = get_args(annotation) if union else [annotation]
    return {get_origin(option) or option for option in options} - {NoneType}


def _dataclasses_in(annotation: Any) -> Iterator[type]:
    if isinstance(annotation, type) and dataclasses.is_dataclass(annotation):
        yield annotation
    for argument in get_args(annotation):
        yield from _dataclasses_in(argument)
