"""Turns a config that was written in Python into the plain data that a file would hold."""

import os
from collections.abc import Mapping
from typing import Any

from msgspec import NODEFAULT, Struct, structs

from ...stages.callables import name_of
from ...stages.options.common import StageOptions
from ...stages.pickles import Pickle, pickled
from ...stages.types import STAGE_TYPES
from ...transport.errors import ConfigError
from ...transport.values.copying import snapshot


def as_plain(value: Any, pickles: list[Pickle], path: str = "") -> Any:
    """Return a copy with a mapping for each struct of options, and a name for each callable.

    The callables are added to `pickles`. `path` has the keys that lead to `value`."""
    key = path.rpartition(".")[2]
    is_option = path.count(".") >= 2
    if is_option and (key in ("defaults", "warmup") or key.endswith("kwargs")):
        return snapshot(value)  # These hold the user's own values, which are never pickled.
    if isinstance(value, Struct) and not callable(value):
        value = _given_fields(value, path)
    if isinstance(value, Mapping):
        prefix = path and f"{path}."
        return {name: as_plain(part, pickles, f"{prefix}{name}") for name, part in value.items()}
    if isinstance(value, list):
        return [as_plain(part, pickles, path) for part in value]
    if is_option and callable(value) and key != "type":
        try:
            name, pickle = pickled(value)
        except ConfigError as error:
            raise ConfigError(f"{path}: {error}") from error.__cause__
        pickles.append(pickle)
        return name
    if path.count(".") == 1 and path.startswith("stages.") and callable(value):
        return as_plain({"type": "function", "call": value}, pickles, path)
    return os.fspath(value) if isinstance(value, os.PathLike) else snapshot(value)


def _given_fields(options: Struct, path: str) -> dict[str, Any]:
    """Return the fields that differ from their defaults, and the struct's `type` if it has one."""
    given = {}
    for field in structs.fields(options):
        made = field.default_factory
        default, value = (
            field.default if made is NODEFAULT else made(),
            getattr(options, field.name),
        )
        is_empty = default in ({}, []) and type(value) is type(default) and not value
        if not (is_empty or value is default or (type(value) in (int, float) and value == default)):
            given[field.encode_name] = value
    kind, tag = type(options), options.__struct_config__.tag
    if isinstance(options, StageOptions) and STAGE_TYPES.get(options.type) is not kind:
        if kind.__module__ == "__main__" or "<locals>" in kind.__qualname__:
            raise ConfigError(f"{path}: a stage type must be in a module that can be imported")
        tag = name_of(kind)
    return given if tag is None else {"type": tag, **given}
