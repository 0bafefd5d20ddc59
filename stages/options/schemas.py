"""Describes a stage's arguments as JSON Schema, and checks decoded values against such a schema.

An engine puts the schemas in its `Ready`. The server checks requests against them, and builds the
OpenAPI document and the playground's fields from them. An empty schema allows any value.
"""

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
NOTHING: Schema = {"not": {}}  # For a type that JSON cannot hold, such as a tensor or a function.
# For an argument that this model cannot read. It is not offered, and the engine says why not.
UNREAD: Schema = {"readOnly": True}
PATH: Schema = {"type": "string", "format": "path"}


def _tagged(tag: str) -> Schema:
    """Return the schema of a file in JSON, which is a URL under the key `tag`."""
    one = {"properties": {tag: {"type": "string"}}, "additionalProperties": False}
    return {"type": "object", "required": [tag], **one}


IMAGE, AUDIO = _tagged("$image"), _tagged("$audio")
_CLASSES: dict[type, Schema] = {
    NoneType: {"type": "null"},
    bool: {"type": "boolean"},
    int: {"type": "integer"},
    float: {"type": "number"},
    str: {"type": "string"},
    bytes: _tagged("$bytes"),
    os.PathLike: PATH,
    Image.Image: IMAGE,
    Audio: AUDIO,
    np.ndarray: _tagged("$array"),
    Mapping: {"type": "object"},
}


def _kind(schema: Schema) -> str:
    """Return a file's tag, such as `$image`, or else the schema's type."""
    tags = (name for name in schema.get("required", ()) if name.startswith("$"))
    return str(next(tags, schema.get("type", "")))


_KINDS: dict[str, Any] = {_kind(schema): kind for kind, schema in _CLASSES.items()}
_KINDS |= {"string": str, "number": (int, float), "array": list}


def signature(function: Callable[..., Any]) -> inspect.Signature:
    """Return a function's signature, with its annotations evaluated if they can be."""
    with suppress(Exception):  # An annotation may name what is imported only for a type checker.
        return inspect.signature(function, eval_str=True)
    with suppress(ValueError):  # Some built-in functions have no signature.
        return inspect.signature(function)
    return inspect.Signature()


def arguments_of(function: Callable[..., Any]) -> dict[str, Schema]:
    return {name: _argument(each) for name, each in signature(function).parameters.items()}


def _argument(parameter: inspect.Parameter) -> Schema:
    schema, default = schema_of(parameter.annotation), parameter.default
    if default is None and schema:
        schema = any_of([schema, schema_of(NoneType)])
    elif type(default) is float and schema == schema_of(int):  # `x: int = 0.5` is a common slip.
        schema = schema_of(float)
    return schema | {"default": default} if _is_plain(default) else schema


def _is_plain(value: Any) -> bool:
    """Whether a default or a literal can stand in a schema."""
    if type(value) in (int, float, bool):
        return bool(abs(value) < 2**63)
    return type(value) is str and value.isprintable()


def text_arguments(request: Any, fields: Iterable[str], takes: list[str]) -> dict[str, Schema]:
    """Describe a language model's arguments, given the kinds of media that it `takes`.

    `fields` are its template's, and take any value."""
    known, file = arguments_of(request), schema_of(bytes)
    videos = [file, {"type": "array", "items": IMAGE}, schema_of(np.ndarray)]
    forms = {"image": [IMAGE], "audio": [AUDIO, file], "video": videos}
    for name in known.keys() & {"images", *forms}:
        one = any_of(forms[kind := name.removesuffix("s")])
        known[name] = any_of([one, {"type": "array", "items": one}]) if kind in takes else UNREAD
    if "video_fps" in known and "video" not in takes:
        known["video_fps"] = UNREAD
    return known | {name: {} for name in fields if name != "prompt"}


def schema_of(annotation: Any) -> Schema:
    """Convert a type annotation. The schema is empty if it says nothing that can be checked."""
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
    """Return a schema's alternatives, without its default."""
    plain = {key: value for key, value in schema.items() if key != "default"}
    return list(schema.get("anyOf", [plain]))


def is_settable(schema: Schema) -> bool:
    """Whether a JSON request can give the argument a useful value other than null."""
    return any(e.get("type") != "null" and e not in (NOTHING, UNREAD) for e in choices(schema))


def fits(value: Any, schema: Schema) -> bool:
    """Whether a value from JSON, with its files decoded, has a type that the schema allows."""
    if "anyOf" in schema:
        return any(fits(value, each) for each in schema["anyOf"])
    if "type" not in schema:
        return value in schema["enum"] if "enum" in schema else "not" not in schema
    if isinstance(value, bool) and schema["type"] in ("integer", "number"):
        return False
    if not isinstance(value, _KINDS.get(_kind(schema), object)):
        return False
    items = value if isinstance(value, list) and schema.get("items") else ()
    return all(fits(item, schema["items"]) for item in items)


def describe(schema: Schema) -> str:
    """Name the values that fit, other than null. The result is empty if JSON has none."""
    names: list[str] = []
    for each in choices(schema):
        if "enum" in each:
            names += map(repr, each["enum"])
        elif each.get("items"):
            names.append((items := describe(each["items"])) and f"array of {items}")
        elif (kind := _kind(each)) != "null":
            names.append(f'{{"{kind}": URL}}' if kind.startswith("$") else kind)
    return " or ".join(filter(None, names))
