"""Turns plain data into a struct, with errors that name the key and the nearest valid name."""

import re
from collections.abc import Mapping
from typing import Any, Literal, TypeVar, get_args, get_origin

import msgspec
import numpy as np

from ..transport.errors import OmniError, unknown

S = TypeVar("S", bound=msgspec.Struct)


def convert(
    data: Mapping[str, Any], kind: type[S], error: type[OmniError], *, strict: bool = True
) -> S:
    """The error's message starts with the key at fault, where there is one."""
    for key in data:
        if key not in kind.__struct_fields__:
            raise error(f"{key}: {unknown('key', key, kind.__struct_fields__)}")
    try:
        return msgspec.convert(
            {key: plain(value) for key, value in data.items()}, kind, strict=strict
        )
    except msgspec.ValidationError as refusal:
        problem, _, place = str(refusal).partition(" - at ")
        path = re.search(r"\$\.(\w+)[^`]*", place)
        if path is None:
            raise error(problem.replace("Object missing required field", "missing")) from None
        if problem.startswith("Invalid enum"):
            field = next(f for f in msgspec.structs.fields(kind) if f.name == path[1])
            literal = next(t for t in get_args(field.type) if get_origin(t) is Literal)
            problem = unknown(path[1], data[path[1]], get_args(literal))
        raise error(f"{path[0][2:]}: {problem[0].lower()}{problem[1:]}") from None


def plain(value: Any) -> Any:
    """A numpy scalar counts as the number that it is."""
    return value.item() if isinstance(value, np.generic) else value
