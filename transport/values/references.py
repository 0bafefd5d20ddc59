"""Tensors, arrays, images and sounds that pass through a process unopened."""

import weakref
from typing import Any

import numpy as np
from msgspec import Struct, structs

from . import blocks
from .blocks import Block
from .shared_memory import Loan, private_view

_alive: set[weakref.ref["ValueReference"]] = set()  # not a WeakSet, whose length takes a call


class ValueReference:
    """A block as it arrived. If its bytes are in shared memory, sending it on sends their place."""

    def __init__(self, code: int, block: Block) -> None:
        self.code = code
        self.block = block
        self.shape = tuple(block.shape)
        _alive.add(weakref.ref(self, _alive.discard))

    def open(self) -> Any:
        """What is written to the value does not reach the parcel's other readers."""
        if isinstance(data := self.block.data, Loan):
            view = private_view(data)
            weakref.finalize(view, id, self)  # keeps the parcel, and so the segment
        else:
            view = np.frombuffer(bytearray(data or b""), np.uint8)
        return blocks.join(self.code, self.block, view)


def opened(value: Any) -> Any:
    """With every parcel in it opened. A container that holds none stays the object that it is."""
    return _opened(value) if _alive else value


_HOLDERS = (ValueReference, list, dict, Struct)


def _opened(value: Any) -> Any:
    if isinstance(value, ValueReference):
        return value.open()
    if isinstance(value, Struct):
        parts: Any = structs.asdict(value).items()
    elif isinstance(value, list | dict):
        parts = enumerate(value) if isinstance(value, list) else value.items()
    else:
        return value
    changed = {}
    for key, part in parts:
        if isinstance(part, _HOLDERS) and (new := _opened(part)) is not part:
            changed[key] = new
    if not changed:
        return value
    if isinstance(value, Struct):
        return structs.replace(value, **changed)
    if isinstance(value, dict):
        return value | changed
    return [changed.get(index, part) for index, part in enumerate(value)]
