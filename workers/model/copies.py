"""Gives each call its own copy of a stock pipeline's mutable state, and shares the weights.

A pipeline keeps a call's state in schedulers, guiders, inner pipelines and plain attributes, so
calls that overlap on one pipeline object would corrupt each other.
"""

import copy
from types import FunctionType, ModuleType, NoneType
from typing import Any

from torch.nn import Module, Parameter
from transformers import PreTrainedTokenizerBase, ProcessorMixin

from ..nested import children

_IMMUTABLE = (NoneType, int, float, str, bytes, type, FunctionType)
# A tokenizer is too large to copy, and each call to it gives all of its settings.
_SHARED = (Module, Parameter, PreTrainedTokenizerBase, ProcessorMixin, ModuleType)


def private_copies(pipeline: Any, *shared: type, swaps: dict[int, Any] | None = None) -> list[Any]:
    """Return a deep copy of `pipeline`, followed by the copies of the objects inside it.

    Models, tokenizers, objects of the `shared` classes and objects that cannot be copied are
    shared with the original. `swaps` maps an object's id to what the copy has in its place."""
    found: dict[int, Any] = {}
    copies: dict[int, Any] = dict(swaps or {})
    waiting = [pipeline]
    while waiting:
        value = waiting.pop()
        if isinstance(value, _SHARED + shared):
            copies[id(value)] = value
        elif not isinstance(value, _IMMUTABLE) and id(value) not in found:
            found[id(value)] = value
            waiting += value if isinstance(value, set) else (child for _, child in children(value))
            waiting += getattr(value, "__dict__", {}).values()
    inside = []
    # Members go first, so that one that cannot be copied does not fail the object that holds it.
    for value in reversed([*found.values()][1:]):
        try:
            inside.append(copy.deepcopy(value, copies))
        except Exception:  # A lock or a native session, for example.
            copies[id(value)] = value
    return [copy.deepcopy(pipeline, copies), *inside]
