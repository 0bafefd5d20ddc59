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
    """The error's message starts with the key at fault, where there is one."""
    for key in data:
        if key not in kind.__struct_fields__:
            raise error(f"{key}: {unknown('key', key, kind.__struct_fields__)}")
    try:
        return msgspec.convert(
            {key: plain(value) for key, value in data.items()}, kind, strict=strict
        )
    except msgspec.ValidationError as refusal:
        for misnamed in _misnamed(data, inspect.type_info(kind), []):
            raise error(misnamed) from None
        problem, _, place = str(refusal).partition(" - at ")
        problem = problem.replace("Object missing required field", "missing")
        if (path := re.search(r"\$\.([^`]+)", place)) is None:
            raise error(problem) from None
        where = _with_key(path[1], data, kind, strict)
        raise error(f"{where}: {problem[0].lower()}{problem[1:]}") from None


def _with_key(path: str, data: Mapping[str, Any], kind: type[msgspec.Struct], strict: bool) -> str:
    """msgspec writes `inputs[...]` for whichever entry of a mapping it refused."""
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
    """The keys, tags and choices at any depth that are not among the valid ones."""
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
            for key, part in value.items():
                if key in fields:
                    yield from _misnamed(part, fields[key], [*path, key])
                elif each.forbid_unknown_fields and key != each.tag_field:
                    yield f"{'.'.join([*path, str(key)])}: {unknown('key', key, fields)}"
        elif isinstance(each, inspect.ListType) and isinstance(value, list):
            for index, part in enumerate(value):
                yield from _misnamed(part, each.item_type, [*path[:-1], f"{path[-1]}[{index}]"])
        elif isinstance(each, inspect.DictType) and isinstance(value, Mapping):
            for key, part in value.items():
                yield from _misnamed(part, each.value_type, [*path, str(key)])


def plain(value: Any) -> Any:
    """A numpy scalar counts as the number that it is."""
    return value.item() if isinstance(value, np.generic) else value
