"""References to tensors, arrays, images and audio that pass through a process undecoded.

The orchestrator keeps a stage's large outputs as references and sends them on to later stages, so
it neither copies their bytes nor imports torch. It resolves only those that the caller gets.
"""

import os
import weakref
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import numpy as np
from msgspec import Struct, structs

from . import blocks
from .shared_memory import Loan, private_view

MIN_REFERENCE_BYTES = 4 * 2**20  # A smaller value is quick to copy, and not worth a descriptor.
# Not a WeakSet, whose length takes a Python call.
_alive: set[weakref.ref["ValueReference"]] = set()


class ValueReference:
    """A value's block as it arrived. Sending one that is in shared memory copies no bytes."""

    def __init__(self, code: int, block: blocks.Block) -> None:
        self.code, self.block = code, block
        self.shape = tuple(block.shape)
        _alive.add(weakref.ref(self, _alive.discard))

    @property
    def nbytes(self) -> int:
        data = self.block.data or b""
        return data.size if isinstance(data, Loan) else len(data)

    def resolve(self) -> Any:
        """Return the value. Changes to it do not reach the reference's other readers."""
        if isinstance(data := self.block.data, Loan):
            view = private_view(data)
            weakref.finalize(view, id, self)  # Keeps the reference alive, and so its segment.
        else:
            view = np.frombuffer(bytearray(data or b""), np.uint8)
        return blocks.join(self.code, self.block, view)


def dereference(value: Any) -> Any:
    """Return `value` with every reference in it resolved. Containers with none are not copied."""
    return _replace(value, ValueReference, ValueReference.resolve) if _alive else value


def as_references(value: Any, known: dict[int, tuple[Any, Any]]) -> Any:
    """Return `value` with each large image, clip or array in it moved to shared memory.

    Sending the result copies nothing, so a server calls this on a thread to spare its event loop.
    `known` remembers the references by the id of their values, so that each is copied once."""

    def refer_to(part: Any) -> Any:
        if isinstance(part, str | int | float | None):
            return part
        if id(part) not in known:
            known[id(part)] = part, _in_shared_memory(part) or part
        return known[id(part)][1]

    return _replace(value, object, refer_to)


def _replace(value: Any, leaf_type: type, convert: Callable[[Any], Any]) -> Any:
    """Apply `convert` to each leaf of `leaf_type`, copying only the containers that change."""
    if isinstance(value, Struct):
        parts: Any = structs.asdict(value).items()
    elif isinstance(value, (list, dict)):
        parts = enumerate(value) if isinstance(value, list) else value.items()
    else:
        return convert(value) if isinstance(value, leaf_type) else value
    changed, relevant = {}, (leaf_type, list, dict, Struct)
    for key, part in parts:
        if isinstance(part, relevant) and (new := _replace(part, leaf_type, convert)) is not part:
            changed[key] = new
    if not changed:
        return value
    if isinstance(value, Struct):
        return structs.replace(value, **changed)
    if isinstance(value, dict):
        return value | changed
    return [changed.get(index, part) for index, part in enumerate(value)]


def _in_shared_memory(value: Any) -> ValueReference | None:
    """Copy a value to a segment of its own. Return None if the codec should handle it as usual."""
    with suppress(OSError, TypeError):
        parts = blocks.split(value, lambda size: None)
        if parts is not None and parts[2].size >= MIN_REFERENCE_BYTES:
            code, block, data = parts
            reference, fd = ValueReference(code, block), os.memfd_create("omnistage")
            weakref.finalize(reference, os.close, fd)
            with open(fd, "wb", closefd=False) as file:
                file.write(data.data)
            # With no `maker`, a reader drops its mapping instead of keeping it for the next value.
            block.data = Loan(os.getpid(), fd, os.fstat(fd).st_ino, data.size, passed_on=True)
            return reference
    return None
