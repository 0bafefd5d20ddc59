"""Merges denoiser calls into one forward, and splits its output. Knows no model."""

import hashlib
import inspect
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass, field
from itertools import accumulate, pairwise
from typing import Any

import torch
from torch import Tensor

from ..engine import by_value

Path = tuple[Hashable, ...]
TIME_ARGUMENTS = ("timestep", "timesteps", "timestep_ratio", "t")
_OUTPUT: Path = (None,)


@dataclass(eq=False)
class Call:
    """One parked forward. Calls with equal keys can merge."""

    denoiser: "Denoiser"
    arguments: dict[str, Any]
    rows: int
    per_row: set[Path] = field(default_factory=set)
    key: Hashable = None


class Digests:
    """One run's shared tensors, by value. Most are the same object at every step."""

    def __init__(self) -> None:
        self._known: dict[Path, tuple[Tensor, int, Hashable]] = {}

    def of(self, tensor: Tensor, path: Path) -> Hashable:
        known = self._known.get(path)
        version = 0 if tensor.is_inference() else tensor._version
        if known is None or known[0] is not tensor or known[1] != version:
            data = tensor.detach().cpu().flatten().clone().view(torch.uint8).numpy()
            digest = (tensor.shape, tensor.dtype, hashlib.blake2b(data.data).digest())
            known = self._known[path] = (tensor, version, digest)
        return known[2]


class Denoiser:
    """A tensor or list is per-row if it is as long as the batch, unless that argument was ever seen
    with another length: position ids and residual lists match the batch by coincidence."""

    def __init__(self, forward: Callable[..., Any]) -> None:
        self.forward = forward
        self._names = list(inspect.signature(forward).parameters)
        self._shared: set[Path] = set()

    def describe(self, args: tuple[Any, ...], kwargs: dict[str, Any], digests: Digests) -> Call:
        arguments = dict(zip(self._names, args, strict=False)) | kwargs
        sample = arguments.get(self._names[0])
        if not isinstance(sample, Tensor | list) or not _length(sample):
            return Call(self, arguments, 1)
        call = Call(self, arguments, len(sample))
        for name in TIME_ARGUMENTS:
            time = arguments.get(name)
            if isinstance(time, int | float) or (isinstance(time, Tensor) and time.numel() == 1):
                time = torch.as_tensor(time, device=sample[0].device)
                arguments[name] = time.expand(call.rows, *time.shape[1:])
        call.key = self, self._key(arguments, (), call, digests)
        return call

    def _is_per_row(self, value: Any, path: Path, rows: int) -> bool:
        if not isinstance(value, Tensor | list):
            return False
        if _length(value) != rows:
            self._shared.add(path)
        return path not in self._shared

    def _key(self, value: Any, path: Path, call: Call, digests: Digests) -> Hashable:
        if self._is_per_row(value, path, call.rows):
            call.per_row.add(path)
            if isinstance(value, Tensor):
                return "rows", value.shape[1:], value.dtype
            return "rows", frozenset(by_value(row, _shape_or_id) for row in value)
        if isinstance(value, Tensor):
            return digests.of(value, path)
        if isinstance(value, dict | list | tuple):
            return tuple((k, self._key(v, (*path, k), call, digests)) for k, v in _items(value))
        return by_value(value)

    def observe(self, output: Any, rows: int, path: Path = _OUTPUT) -> None:
        """Learns which parts of an output are shared, from a call that ran alone."""
        if not self._is_per_row(output, path, rows) and isinstance(output, dict | list | tuple):
            for name, part in _items(output):
                self.observe(part, rows, (*path, name))

    def merged(self, calls: list[Call]) -> list[Any]:
        """One forward; returns each call's part of its output."""
        arguments = _join([call.arguments for call in calls], (), calls[0].per_row)
        edges = [0, *accumulate(call.rows for call in calls)]
        return self._split(self.forward(**arguments), _OUTPUT, edges)

    def _split(self, value: Any, path: Path, edges: list[int]) -> list[Any]:
        if self._is_per_row(value, path, edges[-1]):
            return [value[start:end] for start, end in pairwise(edges)]
        if isinstance(value, dict | list | tuple) and value:
            parts = [self._split(part, (*path, name), edges) for name, part in _items(value)]
            return [_rebuilt(value, list(own)) for own in zip(*parts, strict=True)]
        return [value] * (len(edges) - 1)


def _join(values: list[Any], path: Path, per_row: set[Path]) -> Any:
    first = values[0]
    if path in per_row:
        return torch.cat(values) if isinstance(first, Tensor) else [r for v in values for r in v]
    if isinstance(first, dict | list | tuple):
        parts = [
            _join([v[name] for v in values], (*path, name), per_row) for name, _ in _items(first)
        ]
        return _rebuilt(first, parts)
    return first


def _items(container: Any) -> Iterator[tuple[Any, Any]]:
    return iter(container.items()) if isinstance(container, dict) else enumerate(container)


def _rebuilt(like: Any, parts: list[Any]) -> Any:
    if not isinstance(like, dict):
        return like._make(parts) if hasattr(like, "_make") else type(like)(parts)
    named = dict(zip(like, parts, strict=True))
    return named if type(like) is dict else type(like)(**named)


def _length(value: Tensor | list[Any]) -> int | None:
    return len(value) if isinstance(value, list) or value.ndim else None


def _shape_or_id(value: Any) -> Hashable:
    return (value.shape, value.dtype) if isinstance(value, Tensor) else id(value)
