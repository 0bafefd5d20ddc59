"""Walks, copies and measures the values that stages exchange."""

import copy
import dataclasses
import sys
from collections.abc import Callable, Collection, Mapping
from functools import partial
from typing import Any

import numpy as np
from msgspec import Struct, structs
from PIL import Image

from .audio import Audio, is_tensor
from .references import ValueReference
from .shared_memory import Loan

MAX_VALUE_BYTES = 4 * 2**30
IMMUTABLE = frozenset({str, int, float, bool, bytes, type(None)})
_SAMPLES = 1024  # A longer list's size is estimated from about this many of its items.
_OBJECT_BYTES = 64  # About what Python needs for a small object.


def parts_of(value: Any) -> Collection[Any] | None:
    """Return what a container holds, or None if the codec does not send `value` as a container.

    The parts of a mapping, a Struct or a dataclass come as a dict, by name."""
    if isinstance(value, (dict, list, tuple, set, frozenset)):
        return value
    if isinstance(value, Struct):
        return structs.asdict(value)
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        names = (field.name for field in dataclasses.fields(value))
        return {name: getattr(value, name) for name in names if hasattr(value, name)}
    return dict(value) if isinstance(value, Mapping) else None


def snapshot(value: Any) -> Any:
    """Return a copy that later changes to `value` do not affect, at any depth.

    Immutable parts are shared. So is anything that the codec will refuse, such as an object of
    an unknown type or a list that contains itself, because the codec's error names the field."""
    try:
        return _copy(value)
    except RecursionError:
        return value


def copier(value: Any) -> Callable[[], Any]:
    """Return a function that makes snapshots of `value`, for when many are needed."""
    if type(value) in (list, dict):
        parts = value.values() if isinstance(value, dict) else value
        if IMMUTABLE.issuperset(map(type, parts)):
            return partial(copy.copy, value)
    return partial(snapshot, value)


def _copy(value: Any) -> Any:
    if type(value) in IMMUTABLE:
        return value
    if isinstance(value, (dict, Mapping)):  # `dict` first, because it is quicker to test for.
        copied = {**value}
        for key, part in copied.items():
            if type(part) not in IMMUTABLE:
                copied[key] = _copy(part)
        return copied
    if isinstance(value, (list, tuple)):
        parts = value if IMMUTABLE.issuperset(map(type, value)) else map(_copy, value)
        return list(parts) if isinstance(value, list) else tuple(parts)
    if isinstance(value, (set, bytearray, Image.Image)):
        return value.copy()
    if isinstance(value, memoryview):
        return value.tobytes()
    if isinstance(value, np.ndarray) and value.nbytes <= MAX_VALUE_BYTES:
        return value.copy()
    if _is_dense_tensor(value) and value.nbytes <= MAX_VALUE_BYTES:
        return value.detach().to("cpu", copy=True)
    fields = {"samples": value.samples} if isinstance(value, Audio) else parts_of(value)
    if not isinstance(fields, dict):
        return value
    # A Struct or a dataclass may be frozen, and calling its class would run its checks again.
    force_set = structs.force_setattr if isinstance(value, Struct) else object.__setattr__
    instance = copy.copy(value)
    for name, part in fields.items():
        force_set(instance, name, _copy(part))
    return instance


def size_of(value: Any, *, on_loan: bool = True) -> int:
    """Estimate the bytes that `value` keeps in memory.

    With `on_loan=False`, leave out shared memory that can be passed on without a copy."""
    try:
        return _size(value, on_loan)
    except RecursionError:  # The codec will refuse the value.
        return 0


def _size(value: Any, on_loan: bool) -> int:
    if type(value) in IMMUTABLE:
        return sys.getsizeof(value)
    if isinstance(value, (list, tuple)) and (stride := len(value) // _SAMPLES) > 1:
        return stride * _size(value[::stride], on_loan)
    if isinstance(value, (dict, list, tuple, Struct)):
        parts = value.values() if isinstance(value, dict) else value
        parts = structs.astuple(parts) if isinstance(parts, Struct) else parts
        if IMMUTABLE.issuperset(map(type, parts)):
            return sum(map(sys.getsizeof, parts), _OBJECT_BYTES)
        return sum([_size(part, on_loan) for part in parts], _OBJECT_BYTES)
    if isinstance(value, ValueReference):
        counted = on_loan or not isinstance(value.block.data, Loan)
        return _OBJECT_BYTES + (value.nbytes if counted else 0)
    if isinstance(value, Image.Image):
        return value.width * value.height * len(value.getbands())
    if isinstance(value, Audio):
        return _size(value.samples, on_loan)
    if isinstance(value, np.ndarray) or _is_dense_tensor(value):
        return _OBJECT_BYTES + int(value.nbytes)
    return sys.getsizeof(value)


def _is_dense_tensor(value: Any) -> bool:
    strided = is_tensor(value) and value.layout == sys.modules["torch"].strided
    return strided and not (value.is_meta or value.is_nested)
