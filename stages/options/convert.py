"""Turns plain data into a struct, with errors that name the key and the nearest valid name."""

import re
from collections.abc import Iterator, Mapping
from typing import Any, TypeVar

import msgspec
import numpy as np
from msgspec import inspect

from ...transport.errors import OmniError, unknown

S = TypeVar("S", bound=msgspec.Struct)


def convert(
    data: Mapping[str, Any], kind: type[S], error: type[OmniError], *, strict: bool = True
) -> S:
    """Convert `data` to `kind`, or raise `error` with a message that starts with the bad key."""
    for key in data:
        if key not in kind.__struct_fields__:
            raise error(f"{key}: {unknown('key', key, kind.__struct_fields__)}")
    try:
        return msgspec.convert({k: plain(v) for k, v in data.items()}, kind, strict=strict)
    except msgspec.ValidationError as refusal:
        for misnamed in _misnamed(data, inspect.type_info(kind), []):
            raise error(misnamed) from None
        problem, _, location = str(refusal).partition(" - at ")
        problem = problem.replace("Object missing required field", "missing")
        if (path := re.search(r"\$\.([^`]+)", location)) is None:
            raise error(problem) from None
        where = _with_key(path[1], data, kind, strict)
        raise error(f"{where}: {problem[0].lower()}{problem[1:]}") from None


def _with_key(path: str, data: Mapping[str, Any], kind: type[msgspec.Struct], strict: bool) -> str:
    """Put the real key into an error path, where msgspec writes only `inputs[...]`."""
    name, dots, rest = path.partition("[...]")
    entries = data.get(name)
    for key, entry in entries.items() if dots and isinstance(entries, Mapping) else ():
        field = next(each for each in msgspec.structs.fields(kind) if each.encode_name == name)
        try:
            msgspec.convert({key: entry}, field.type, strict=strict)
        except msgspec.ValidationError:
            return f"{name}.{key}{rest}"
    return path


def _misnamed(value: Any, kind: inspect.Type, path: list[str]) -> Iterator[str]:
    """Yield a message for each key, tag or choice, at any depth, that is not a valid one."""
    kinds = kind.types if isinstance(kind, inspect.UnionType) else (kind,)
    structs = [each for each in kinds if isinstance(each, inspect.StructType)]
    if len(structs) > 1 and isinstance(value, Mapping):
        field, tags = str(structs[0].tag_field), {str(each.tag): each for each in structs}
        if (tag := str(value.get(field))) not in tags:
            problem = unknown(field, tag, tags) if field in value else f"one of {', '.join(tags)}"
            yield f"{'.'.join([*path, field])}: {problem}"
            return
        kinds = (tags[tag],)
    for each in kinds:
        if isinstance(each, inspect.LiteralType) and isinstance(value, str):
            if value not in each.values:
                valid = [*map(str, each.values), *["true", "false"] * (inspect.BoolType() in kinds)]
                yield f"{'.'.join(path)}: {unknown(path[-1], value, valid)}"
        elif isinstance(each, inspect.StructType) and isinstance(value, Mapping):
            fields = {field.encode_name: field.type for field in each.fields}
            for key, item in value.items():
                if key in fields:
                    yield from _misnamed(item, fields[key], [*path, key])
                elif each.forbid_unknown_fields and key != each.tag_field:
                    yield f"{'.'.join([*path, str(key)])}: {unknown('key', key, fields)}"
        elif isinstance(each, inspect.ListType) and isinstance(value, list):
            for index, item in enumerate(value):
                yield from _misnamed(item, each.item_type, [*path[:-1], f"{path[-1]}[{index}]"])
        elif isinstance(each, inspect.DictType) and isinstance(value, Mapping):
            for key, item in value.items():
                yield from _misnamed(item, each.value_type, [*path, str(key)])


def plain(value: Any) -> Any:
    """Convert a numpy scalar to a Python number, and return any other value unchanged."""
    return value.item() if isinstance(value, np.generic) else value
