"""Writes large values to shared memory ahead of time, so that sending them copies nothing."""

import os
import weakref
from contextlib import suppress
from typing import Any

from . import blocks
from .references import ValueReference
from .shared_memory import Loan

SEALED_BYTES = 4 * 2**20  # a smaller value is quick to copy, and not worth a descriptor


def sealed(value: Any, known: dict[int, tuple[Any, Any]]) -> Any:
    """Return `value` with a parcel for each large picture, sound or array. Any thread may call it.

    `known` remembers the parcels, so that a value which occurs again is not copied again."""
    if isinstance(value, dict):
        return {key: sealed(part, known) for key, part in value.items()}
    if isinstance(value, list):
        return [sealed(part, known) for part in value]
    if isinstance(value, str | int | float | None):
        return value
    if id(value) not in known:
        known[id(value)] = value, _parcel(value) or value
    return known[id(value)][1]


def _parcel(value: Any) -> ValueReference | None:
    """Return None for a value that the codec is to send or refuse as usual."""
    with suppress(OSError, TypeError):
        parts = blocks.split(value, lambda size: None)
        if parts is None or parts[2].size < SEALED_BYTES:
            return None
        code, block, data = parts
        parcel, fd = ValueReference(code, block), os.memfd_create("omnistage")
        weakref.finalize(parcel, os.close, fd)
        with open(fd, "wb", closefd=False) as file:
            file.write(data.data)
        # With no maker, a reader drops its mapping instead of keeping it for the next value.
        block.data = Loan(os.getpid(), fd, os.fstat(fd).st_ino, data.size, passed_on=True)
        return parcel
    return None
