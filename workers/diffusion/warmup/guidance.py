"""Finds guidance arguments that a pipeline accepts and then ignores.

A distilled model takes `guidance_scale` and never reads it, and many pipelines drop
`negative_prompt` unless another argument turns guidance on. The rule differs for each pipeline,
so the call is run twice with the denoiser stubbed out, to see whether the argument reaches it.
"""

import re
from collections.abc import Hashable
from typing import Any

import torch
from torch import Tensor

from ...nested import leaves, map_leaves
from ...runtime.batch_keys import by_value
from ..merge import SharedModel
from ..pipeline import Pipeline, is_guidance, media
from ..run import Run

_MOST_ANSWERS = 1024


class GuidanceCheck:
    """Tests guidance arguments and caches the answers: a test costs the encoders and a forward."""

    def __init__(self, pipeline: Pipeline) -> None:
        self._pipeline = pipeline
        self._answers: set[Hashable] = set()  # Holds the keys that `_matters` builds.

    def ignored(self, arguments: dict[str, Any]) -> list[str]:
        """Return the names of the arguments that ask for guidance and change nothing."""
        given = {name: value for name, value in arguments.items() if value is not None}
        return [
            n for n, value in given.items() if _probes(n, value) and not self._matters(n, given)
        ]

    def _matters(self, name: str, given: dict[str, Any]) -> bool:
        # An effect is assumed for all similar requests. Its absence refuses a request, so that
        # answer is reused only where every number is the same.
        numbers = {k: v for k, v in given.items() if isinstance(v, int | float) and k != name}
        guided = frozenset(k for k, v in numbers.items() if is_guidance(k) and v > 1)
        similar = name, frozenset(given), guided
        same = similar, frozenset(numbers.items())
        if similar not in self._answers and same not in self._answers:
            if len(self._answers) >= _MOST_ANSWERS:
                self._answers.clear()
            shapes: dict[Hashable, Any] = {}
            variants = (given | {name: value} for value in _probes(name, given[name]))
            one, other = (_DryRun(self._pipeline, each, shapes).trace() for each in variants)
            self._answers.add(same if one and one == other else similar)
        return similar in self._answers


def _probes(name: str, value: Any) -> list[Any]:
    """Return two values that must give different results, or none if no guidance is asked for."""
    if is_guidance(name) and isinstance(value, int | float) and value > 1:
        return [value, value + 1]
    if re.fullmatch(r"negative_prompt(_\d)?", name) and isinstance(value, str) and value:
        return ["sea", "dark forest at night"]
    return []


class _ReachedDecoder(Exception):
    """Ends a dry run before it decodes."""


class _DryRun(Run):
    """Answers each forward with noise, and notes what the denoisers and the decoder are given.

    `shapes` keeps one real output for each input shape, as the pattern for that noise."""

    def __init__(self, pipeline: Pipeline, arguments: Any, shapes: dict[Hashable, Any]) -> None:
        super().__init__(pipeline, arguments, seed=0)
        self.parks = self.caches_prompts = False
        self._shapes = shapes
        self._noise = torch.Generator().manual_seed(0)
        self._seen: list[Any] = []

    def trace(self) -> list[Any]:
        """Run, and return a summary of what was seen; empty if the call cannot run in this way."""
        self.advance()
        if not self.forwards or not isinstance(self.failure, _ReachedDecoder | None):
            return []
        return [*self._seen, by_value(media(self.result), _summary)]

    def component(self, model: SharedModel, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if model.part != "decoder":
            return super().component(model, args, kwargs)
        self._seen.append(by_value([args, kwargs], _summary))
        raise _ReachedDecoder

    def forward(self, model: SharedModel, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        self.forwards += 1
        self._seen.append(by_value([args, kwargs], _summary))
        key = model, *(tensor.shape for tensor in leaves([args, kwargs], Tensor)[:1])
        if key not in self._shapes:
            self._shapes[key] = model.forward(*args, **kwargs)
        return map_leaves(self._shapes[key], self._random_like, Tensor)

    def _random_like(self, tensor: Tensor) -> Tensor:
        if not tensor.is_floating_point():
            return tensor
        return torch.randn(tensor.shape, generator=self._noise).to(tensor)


def _summary(value: Any) -> Hashable:
    """Summarise a tensor. Any other object might carry the argument, so it never compares equal."""
    if isinstance(value, Tensor):
        return value.shape, value.detach().cpu().sum(dtype=torch.complex128).item()
    return None if isinstance(value, torch.Generator) else object()
