"""Turns the objects in which a model keeps tensors, such as a KV cache, into dicts and back.

As a dict, such an object's tensors can be joined and split like any others."""

from typing import Any

from torch.nn import Module

from ..nested import CONTAINERS, children, map_leaves, rebuilt

_CLASS = "__class__"


def is_record(value: Any) -> bool:
    """Return whether this is an object of a model's own that only holds values."""
    of_a_model = type(value).__module__.startswith("diffusers.models.")
    return of_a_model and hasattr(value, "__dict__") and not isinstance(value, Module)


def as_dicts(value: Any) -> Any:
    def fields(leaf: Any) -> Any:
        return {_CLASS: type(leaf), **as_dicts(vars(leaf))} if is_record(leaf) else leaf

    return map_leaves(value, fields)


def as_objects(value: Any) -> Any:
    """Reverse `as_dicts`."""
    if not isinstance(value, CONTAINERS):
        return value
    value = rebuilt(value, [as_objects(child) for _, child in children(value)])
    if type(value) is not dict or _CLASS not in value:
        return value
    record = object.__new__(value.pop(_CLASS))
    vars(record).update(value)
    return record
