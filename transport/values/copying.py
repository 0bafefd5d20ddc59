"""Copies and measures the values that stages exchange."""

import copy
import dataclasses
import sys
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import numpy as np
from msgspec import Struct, structs
from PIL import Image

from .audio import Audio
from .references import ValueReference
from .shared_memory import Loan

MAX_VALUE_BYTES = 4 * 2**30
IMMUTABLE = frozenset({str, int, float, bool, bytes, type(None)})
_SAMPLES = 1024  # a longer list's size is estimated from about this many of its items
_OBJECT_BYTES = 64  # about what Python needs for a small object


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
    if isinstance(value, (dict, Mapping)):
        copied = {**value}
        for key, part in copied.items():
            if type(part) not in IMMUTABLE:
                copied[key] = _copy(part)
        return copied
    if isinstance(value, (list, tuple)):
        parts = value if IMMUTABLE.issuperset(map(type, value)) else map(_copy, value)
        return list(parts) if isinstance(value, list) else tuple(parts)
    if isinstance(value, (set, bytearray)):
        return value.copy()
    if isinstance(value, memoryview):
        return value.tobytes()
    if isinstance(value, np.ndarray):
        return value.copy() if value.nbytes <= MAX_VALUE_BYTES else value
    if isinstance(value, Image.Image):
        return value.copy()
    if isinstance(value, Audio):
        clip = copy.copy(value)
        clip.samples = _copy(value.samples)
        return clip
    if _is_dense_tensor(value):
        return value.detach().to("cpu", copy=True) if value.nbytes <= MAX_VALUE_BYTES else value
    if isinstance(value, Struct):
        record = copy.copy(value)
        for name, part in structs.asdict(value).items():
            structs.force_setattr(record, name, _copy(part))
        return record
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        instance = copy.copy(value)
        for field in dataclasses.fields(value):
            if hasattr(value, field.name):
                object.__setattr__(instance, field.name, _copy(getattr(value, field.name)))
        return instance
    return value


def size_of(value: Any, *, on_loan: bool = True) -> int:
    """Estimate the bytes that `value` keeps in memory. With `on_loan=False`, leave out shared
    memory that can be passed on without a copy."""
    try:
        return _size(value, on_loan)
    except RecursionError:  # the codec will refuse it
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
        data = value.block.data or b""
        return _OBJECT_BYTES + (data.size * on_loan if isinstance(data, Loan) else len(data))
    if isinstance(value, Image.Image):
        return value.width * value.height * len(value.getbands())
    if isinstance(value, Audio):
        return _size(value.samples, on_loan)
    if isinstance(value, np.ndarray) or _is_dense_tensor(value):
        return _OBJECT_BYTES + int(value.nbytes)
    return sys.getsizeof(value)


def _is_dense_tensor(value: Any) -> bool:
    torch: Any = sys.modules.get("torch")
    # An inline stage's thread may be half-way through importing torch.
    if not hasattr(torch, "Tensor") or not isinstance(value, torch.Tensor):
        return False
    return value.layout == torch.strided and not (value.is_meta or value.is_nested)
