"""Turns a request's values into a part of `Need.key`, so that equal values can share a step."""

from collections.abc import Callable, Hashable
from datetime import datetime
from pathlib import PurePath
from typing import Any

_SCALARS = (str, int, float, bytes, PurePath, datetime)


def by_value(value: Any, other: Callable[[Any], Hashable] = id) -> Hashable:
    """Turn plain data into a part of a batch key. `other` is applied to any other value."""
    if value is None or isinstance(value, _SCALARS):
        return type(value).__name__, value
    if isinstance(value, list | tuple):
        return "list", *(by_value(item, other) for item in value)
    if isinstance(value, dict):
        return frozenset((name, by_value(item, other)) for name, item in value.items())
    return other(value)
