"""Copies a pipeline's mutable state for one call, and shares its weights."""

import copy
from types import FunctionType, ModuleType, NoneType
from typing import Any

import torch
from diffusers import DiffusionPipeline
from diffusers.configuration_utils import FrozenDict
from transformers import PreTrainedTokenizerBase, ProcessorMixin

_IMMUTABLE = (NoneType, int, float, str, bytes, type, FunctionType)
# A tokenizer is too large to copy, and each call to it gives all of its settings.
_SHARED = (
    torch.nn.Module,
    torch.nn.Parameter,
    PreTrainedTokenizerBase,
    ProcessorMixin,
    FrozenDict,
    ModuleType,
)


def private_copies(pipe: Any) -> list[Any]:
    """Returns a deep copy of `pipe`, followed by the copies of the pipelines inside it.

    A call keeps its state in schedulers, guiders, inner pipelines and plain attributes, so
    everything is copied except models, tokenizers and objects that cannot be copied."""
    found: dict[int, Any] = {}
    copies: dict[int, Any] = {}
    waiting = [pipe]
    while waiting:
        value = waiting.pop()
        if isinstance(value, _SHARED):
            copies[id(value)] = value
        elif not isinstance(value, _IMMUTABLE) and id(value) not in found:
            found[id(value)] = value
            waiting += _members(value)
    for value in reversed(found.values()):  # members first, so that a failure is theirs alone
        try:
            copy.deepcopy(value, copies)
        except Exception:  # a lock or a native session, for example
            if value is pipe:
                raise
            copies[id(value)] = value
    inner = (each for each in found.values() if isinstance(each, DiffusionPipeline))
    return [copies[id(pipe)], *(copies[id(each)] for each in inner if each is not pipe)]


def _members(value: Any) -> list[Any]:
    items: Any = value if isinstance(value, list | tuple | set) else ()
    if isinstance(value, dict):
        items = value.values()
    return [*items, *getattr(value, "__dict__", {}).values()]
