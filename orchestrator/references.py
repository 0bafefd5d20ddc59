"""A source, as a config names it, and the value that it stands for."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from msgspec import Struct

from ..stages.options import StageOptions
from ..transport.errors import ConfigError, unknown

REQUEST = "request"
ABSENT = object()


class Reference(NamedTuple):
    """`writer.text`, `request.prompt`, or deeper: `painter.images.0`, `split.value.title`."""

    origin: str
    path: tuple[str, ...]
    gathers: bool = False  # its stage has `each`, so the path is followed in each item's output


def parse(text: str, stages: Mapping[str, StageOptions]) -> Reference:
    origin, *path = text.split(".")
    if not path or not all(path):
        raise ConfigError(f"{text!r} is not a source such as request.prompt or writer.text")
    if origin == REQUEST:
        return Reference(origin, tuple(path))
    if origin not in stages:
        raise ConfigError(unknown("stage", origin, [REQUEST, *stages]))
    if path[0] not in (fields := stages[origin].output_type.__struct_fields__):
        raise ConfigError(f"{text}: {unknown('output', path[0], fields)}")
    return Reference(origin, tuple(path), any(e.each for e in stages[origin].edges.values()))


def follow(reference: Reference, values: Mapping[str, Any]) -> Any:
    """`values` has the request's inputs and the finished stages' outputs."""
    value = values.get(reference.origin, ABSENT)
    if reference.gathers and isinstance(value, list):
        return [part_of(output, reference.path, None) for output in value]
    return part_of(value, reference.path, ABSENT)


def part_of(value: Any, path: tuple[str, ...], default: Any) -> Any:
    for part in path:
        if isinstance(value, Struct):
            value = getattr(value, part, ABSENT)
        elif isinstance(value, (dict, Mapping)):
            value = value.get(part, ABSENT)
        elif isinstance(value, list | tuple) and part.isdecimal() and int(part) < len(value):
            value = value[int(part)]
        else:
            return default
    return default if value is ABSENT else value


def is_empty(value: Any) -> bool:
    if isinstance(value, str):
        return not value.strip()
    return value is None or (isinstance(value, bytes | list | tuple | dict) and not value)
