"""What a function's annotations say of its arguments, as JSON Schema."""

import inspect
import os
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin

import numpy as np
from PIL import Image

from ...transport.values.audio import Audio

Schema = dict[str, Any]
NOTHING: Schema = {"not": {}}  # such as a tensor or a function, which JSON cannot hold
PATH: Schema = {"type": "string", "format": "path"}


def tagged(tag: str) -> Schema:
    """How JSON holds a file's content: as a URL under this key."""
    one = {"properties": {tag: {"type": "string"}}, "additionalProperties": False}
    return {"type": "object", "required": [tag], **one}


IMAGE, AUDIO = tagged("$image"), tagged("$audio")
_CLASSES: dict[type, Schema] = {
    NoneType: {"type": "null"},
    bool: {"type": "boolean"},
    int: {"type": "integer"},
    float: {"type": "number"},
    str: {"type": "string"},
    bytes: tagged("$bytes"),
    os.PathLike: PATH,
    Image.Image: IMAGE,
    Audio: AUDIO,
    np.ndarray: tagged("$array"),
    Mapping: {"type": "object"},
}


def signature(function: Callable[..., Any]) -> inspect.Signature:
    """With its annotations evaluated, where that can be done."""
    with suppress(Exception):  # they may name what is imported only for a type checker
        return inspect.signature(function, eval_str=True)
    with suppress(ValueError):  # some built-ins do not say
        return inspect.signature(function)
    return inspect.Signature()


def arguments_of(function: Callable[..., Any]) -> dict[str, Schema]:
    return {name: _argument(each) for name, each in signature(function).parameters.items()}


def _argument(parameter: inspect.Parameter) -> Schema:
    schema, default = schema_of(parameter.annotation), parameter.default
    if default is None and schema:
        schema = any_of([schema, schema_of(NoneType)])
    elif type(default) is float and schema == schema_of(int):  # a common slip
        schema = schema_of(float)
    return schema | {"default": default} if _is_plain(default) else schema


def _is_plain(value: Any) -> bool:
    if type(value) in (int, float, bool):
        return bool(abs(value) < 2**63)
    return type(value) is str and value.isprintable()


def text_arguments(request: type, fields: Iterable[str], sees: bool) -> dict[str, Schema]:
    """Of a language model's stage. `fields` are its template's, which take any value."""
    pictures = any_of([IMAGE, {"type": "array", "items": IMAGE}]) if sees else {}
    known = arguments_of(request) | {"image": pictures, "images": pictures}
    return known | {name: {} for name in fields if name != "prompt"}


def schema_of(annotation: Any) -> Schema:
    """Empty where it says nothing that could be checked."""
    kind, parts = get_origin(annotation) or annotation, get_args(annotation)
    if kind is Annotated:
        return schema_of(parts[0])
    if kind in (Union, UnionType):
        return any_of(map(schema_of, parts))
    if kind is Literal:
        return {"enum": [*parts]} if all(map(_is_plain, parts)) else {}
    if not isinstance(kind, type):
        return {}
    for known, schema in _CLASSES.items():
        if issubclass(kind, known):
            return schema
    if kind in (list, tuple):
        items = any_of(schema_of(part) for part in parts if part is not ...) if parts else {}
        return NOTHING if items == NOTHING else {"type": "array", "items": items}
    return NOTHING if kind.__name__ in ("Tensor", "FloatTensor", "Callable") else {}


def any_of(schemas: Iterable[Schema]) -> Schema:
    kept: list[Schema] = []
    for schema in schemas:
        if not schema:
            return {}
        kept += [each for each in choices(schema) if each != NOTHING and each not in kept]
    return {"anyOf": kept} if len(kept) > 1 else kept[0] if kept else NOTHING


def choices(schema: Schema) -> list[Schema]:
    plain = {key: value for key, value in schema.items() if key != "default"}
    return list(schema.get("anyOf", [plain]))
