"""Tells whether an RPC changed an object, by a digest of the object before and after."""

import hashlib
import logging
import pickle
import random
import sys
import types
import weakref
import zlib
from collections import deque
from typing import Any

import numpy as np

from ..engine import Engine

_OPAQUE = (type, types.ModuleType, types.FunctionType, logging.Logger, Engine)
_ARRAY_SAMPLES = 2**24
_TENSOR_SAMPLES = 2**10  # Few are needed, as torch also counts a tensor's changes in place.


def state_digest(owner: Any) -> object:
    """Return a digest of `owner`'s attributes at any depth, and its class's and module's variables.

    An object that cannot be walked gets a digest that equals no other."""
    if owner is None:
        return None
    module = sys.modules.get(type(owner).__module__)
    shared = [*vars(type(owner)).items(), *(vars(module).items() if module else ())]
    digest = hashlib.sha256()
    try:
        walker = _Walker(types.SimpleNamespace(write=digest.update), protocol=5)
        walker.dump([_contents(owner), [pair for pair in shared if not pair[0].startswith("__")]])
    except Exception:  # Such as too deep a nesting, or a dict that a thread is changing.
        return object()
    return digest.digest()


class _Walker(pickle.Pickler):
    """Walks an object graph with pickle, which is quick and handles cycles. Nothing is loaded."""

    def reducer_override(self, value: Any) -> Any:
        if value is tuple:  # `tuple` stands in for every other class, below.
            return NotImplemented
        return tuple, (id(value),), None if isinstance(value, _OPAQUE) else _contents(value)


def _contents(value: Any) -> Any:
    """Return what `value` holds as plain containers, which are compared without their identity."""
    torch = sys.modules.get("torch")
    if torch and isinstance(value, torch.Tensor):
        return _tensor_contents(value)
    if torch and isinstance(value, torch.Generator):
        return value.get_state().numpy().tobytes()
    if isinstance(value, np.ndarray):
        sample = value.flat[:: 1 + value.size // _ARRAY_SAMPLES] if value.flags.writeable else b""
        return value.shape, zlib.crc32(sample if isinstance(sample, bytes) else sample.tobytes())
    if isinstance(value, np.random.Generator):
        return repr(value.bit_generator.state)
    if isinstance(value, weakref.ref):  # The handle of a torch hook holds one.
        return [value()]
    if type(value) is random.Random:
        return value.getstate()
    items = value.items() if isinstance(value, dict) else ()
    parts = value if isinstance(value, list | tuple | set | deque) else items
    return list(parts), object.__getstate__(value)


def _tensor_contents(tensor: Any) -> Any:
    version = 0 if tensor.is_inference() else tensor._version
    try:
        flat = tensor.detach().flatten()
        sample = flat[:: 1 + len(flat) // _TENSOR_SAMPLES].double().cpu().numpy().tobytes()
    except (RuntimeError, TypeError):  # The tensor is sparse, quantized or without data.
        sample = b""
    return version, str(tensor.device), str(tensor.dtype), sample
