"""Reads what a stock pipeline takes and what it returns."""

import copy
import inspect
from collections.abc import Iterator
from types import NoneType, UnionType
from typing import Any, Union, get_args, get_origin

import numpy as np
import torch
from diffusers import SchedulerMixin

from ...transport.errors import StageError
from ...transport.messages import Signature

_COUNTS = (
    "num_images_per_prompt",
    "num_videos_per_prompt",
    "num_waveforms_per_prompt",
    "batch_size",
)
_MEDIA = {"images": "images", "audios": "audio", "frames": "video", "videos": "video"}


class Pipeline:
    def __init__(self, pipe: Any, device: torch.device) -> None:
        self._pipe = pipe
        self.device = device
        self.modules: list[Any] = [
            c for c in pipe.components.values() if isinstance(c, torch.nn.Module)
        ]
        self._schedulers = [n for n, c in pipe.components.items() if isinstance(c, SchedulerMixin)]
        self._dtypes = [(m, m.dtype) for m in self.modules if hasattr(m, "dtype")]
        self._processors = [
            (layer, layer.processor)
            for module in self.modules
            for layer in module.modules()
            if hasattr(layer, "set_processor")
        ]
        self.global_generators = [torch.default_generator]
        if devices := getattr(torch.get_device_module(device), "default_generators", None):
            self.global_generators.append(devices[device.index or 0])

        # Named parameters only: **kwargs would swallow any misspelling.
        named = {
            name: p
            for name, p in inspect.signature(pipe.__call__).parameters.items()
            if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)
        }
        self.takes_generator = "generator" in named
        self.count_argument = next((name for name in _COUNTS if name in named), None)
        self._parameters = {
            name: p
            for name, p in named.items()
            if name not in ("generator", "return_dict", self.count_argument)
            and not name.startswith("callback")
        }
        given = self._parameters.items()
        self.defaults = {n: p.default for n, p in given if isinstance(p.default, int | float | str)}
        self.signature = Signature(
            frozenset({"seed", "n", *self._parameters}),
            required=frozenset(name for name, p in given if p.default is p.empty),
            numbers=frozenset(name for name, p in given if _kinds(p.annotation) <= {int, float}),
        )

    def arguments(self, given: dict[str, Any]) -> dict[str, Any]:
        """For `__call__`. Tuples cross the wire as lists, and some pipelines need them back."""
        arguments = {name: value for name, value in given.items() if name not in ("seed", "n")}
        for name, value in arguments.items():
            if isinstance(value, list) and _kinds(self._parameters[name].annotation) == {tuple}:
                arguments[name] = tuple(value)
        return arguments

    def private_copy(self) -> Any:
        """Shares the weights. A call's state is in the pipeline's attributes and its scheduler."""
        pipe = copy.copy(self._pipe)
        vars(pipe).update({name: copy.deepcopy(getattr(pipe, name)) for name in self._schedulers})
        return pipe

    def is_changed(self) -> bool:
        """Whether a call has swapped the shared model's attention processors, as PAG does."""
        return any(layer.processor is not own for layer, own in self._processors)

    def restore(self) -> None:
        """Undoes what a call that ended early may have left on the shared model."""
        for layer, own in self._processors:
            if layer.processor is not own:
                layer.set_processor(own)
        for module, dtype in self._dtypes:
            if module.dtype != dtype:
                module.to(dtype)


def media(result: Any) -> dict[str, list[Any]]:
    """A pipeline's output, as lists of images, audio clips and videos."""
    found = {
        ours: list(_pictures(value) if ours == "images" else value)
        for theirs, ours in _MEDIA.items()
        if (value := getattr(result, theirs, None)) is not None
    }
    if not found:
        raise StageError(f"the pipeline's {type(result).__name__} has no images, audios or frames")
    return found


def _pictures(batch: Any) -> Iterator[Any]:
    for item in batch:
        nested = isinstance(item, list | tuple) or (isinstance(item, np.ndarray) and item.ndim > 3)
        yield from _pictures(item) if nested else [item]


def _kinds(annotation: Any) -> set[Any]:
    union = get_origin(annotation) in (Union, UnionType)
    options = get_args(annotation) if union else [annotation]
    return {get_origin(option) or option for option in options} - {NoneType}
