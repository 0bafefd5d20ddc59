"""Walks values that are nested in dicts, lists and tuples, such as a forward's arguments.

Subclasses count as containers too, so a model's output object keeps its class. torch's pytree
treats unregistered subclasses as leaves, and stages that run without torch also need this walk.
"""

from collections.abc import Callable, Collection, Hashable, Iterable
from functools import reduce
from operator import getitem
from typing import Any

# The keys and indices that lead from the outermost container to one value.
Path = tuple[Hashable, ...]
CONTAINERS = (dict, list, tuple)


def children(value: Any) -> Iterable[tuple[Any, Any]]:
    """Return a container's keys or indices with their values, and nothing for a leaf."""
    if isinstance(value, dict):
        return value.items()
    return enumerate(value) if isinstance(value, CONTAINERS) else ()


def rebuilt(like: Any, values: Iterable[Any]) -> Any:
    """Return a container with the class and keys of `like`, holding `values`."""
    if not isinstance(like, dict):
        return like._make(values) if hasattr(like, "_make") else type(like)(values)
    named = dict(zip(like, values, strict=True))
    return named if type(like) is dict else type(like)(**named)


def leaves(value: Any, kind: Any = object) -> list[Any]:
    """Return the values of this `kind` at any depth, in order."""
    if isinstance(value, CONTAINERS):
        return [leaf for _, child in children(value) for leaf in leaves(child, kind)]
    return [value] if isinstance(value, kind) else []


def map_leaves(value: Any, function: Callable[[Any], Any], kind: Any = object) -> Any:
    """Return `value` with `function` applied to each leaf of this `kind`, in `leaves` order."""
    if isinstance(value, CONTAINERS):
        return rebuilt(value, [map_leaves(child, function, kind) for _, child in children(value)])
    return function(value) if isinstance(value, kind) else value


def map_at(
    value: Any, paths: Collection[Path], function: Callable[[Any], Any], path: Path = ()
) -> Any:
    """Return `value` with `function` applied at these paths, except where there is None."""
    if path in paths:
        return value if value is None else function(value)
    if not isinstance(value, CONTAINERS):
        return value
    return rebuilt(value, [map_at(v, paths, function, (*path, k)) for k, v in children(value)])


def value_at(value: Any, path: Path) -> Any:
    return reduce(getitem, path, value)
