"""Merges denoiser calls into one forward, and splits its output. Knows no model."""

import hashlib
import inspect
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass, field
from itertools import accumulate, pairwise
from typing import Any

import torch
from torch import Tensor

from ..runtime.engine import by_value
from . import padding

Path = tuple[Hashable, ...]
TIME_ARGUMENTS = ("timestep", "timesteps", "timestep_ratio", "t")
_OUTPUT: Path = (None,)


@dataclass(eq=False)
class Call:
    """One parked forward. Calls with equal keys can merge."""

    denoiser: "Denoiser"
    arguments: dict[str, Any]
    rows: int
    row_size: int = 1  # the elements in a row of its sample
    per_row: set[Path] = field(default_factory=set)
    key: Hashable = None
    layout: Hashable = None  # which arguments it has, and which of them are per row

    @property
    def weight(self) -> float:
        """Its share of a step's rows."""
        unit = self.denoiser.unit
        return self.rows * self.row_size / unit if unit else self.rows


class Digests:
    """One run's shared tensors, by value. Most are the same object at every step."""

    def __init__(self) -> None:
        self._known: dict[Path, tuple[Tensor, int, Hashable]] = {}

    def of(self, tensor: Tensor, path: Path) -> Hashable:
        known = self._known.get(path)
        version = 0 if tensor.is_inference() else tensor._version
        if known is None or known[0] is not tensor or known[1] != version:
            known = self._known[path] = (tensor, version, digest(tensor))
        return known[2]


def digest(tensor: Tensor) -> Hashable:
    data = tensor.detach().cpu().flatten().clone().view(torch.uint8).numpy()
    return tensor.shape, tensor.dtype, hashlib.blake2b(data.data).digest()


class Denoiser:
    """A tensor or list is per-row if it is as long as the batch, unless that argument was ever seen
    with another length: position ids and residual lists match the batch by coincidence. Once a
    merged forward has proved an argument per-row, one odd request no longer changes that."""

    def __init__(
        self, forward: Callable[..., Any], names: list[str] | None = None, part: str = "denoiser"
    ) -> None:
        self.forward = forward
        self.part = part  # a text encoder's or a decoder's calls merge in the same way
        self.steady = False  # a run's shapes must not depend on its neighbours: a cache keeps them
        self._names = names or list(inspect.signature(forward).parameters)
        self.forget()

    def forget(self) -> None:
        """All that a warm-up finds out."""
        self.parks = self.part == "denoiser"
        self.unit = 0.0  # the elements that count as one row of a step; 0 for a row of any size
        # Runs a forward in parts of its rows, given its arguments, those per row, and their rows.
        self.by_rows: Callable[[dict[str, Any], set[Path], int], Any] | None = None
        self.ragged = False  # texts of different lengths may share a forward
        # For each layout of a call, the differences between rows that a merged forward got right.
        self.checked: dict[Hashable, set[Hashable]] = {}
        self.refused: set[Hashable] = set()  # the layouts whose merged forward was wrong
        self._shared: set[Path] = set()
        self._proven: set[Path] = set()

    def confirm(self, call: Call, output: Any) -> None:
        """Records that this call and its output were merged and split correctly."""
        self._proven |= call.per_row | self.observe(output, call.rows)

    def rows(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> int:
        sample = args[0] if args else kwargs.get(self._names[0])
        return (isinstance(sample, Tensor | list) and _length(sample)) or 0

    def describe(self, args: tuple[Any, ...], kwargs: dict[str, Any], digests: Digests) -> Call:
        arguments = dict(zip(self._names, args, strict=False)) | kwargs
        if not self.rows(args, kwargs):
            return Call(self, arguments, 1)
        sample = arguments[self._names[0]]
        size = sample[0].numel() if isinstance(sample[0], Tensor) else 1
        call = Call(self, arguments, len(sample), max(size, 1))
        for name in TIME_ARGUMENTS:
            time = arguments.get(name)
            if isinstance(time, int | float) or (isinstance(time, Tensor) and time.numel() == 1):
                time = torch.as_tensor(time, device=sample[0].device)
                arguments[name] = time.expand(call.rows, *time.shape[1:])
        text = None
        if self.ragged and (mask := padding.mask_name(arguments, call.rows)):
            text = padding.key(arguments, self.steady)
            call.per_row |= {(padding.TEXT,), (mask,)}
            arguments = {k: v for k, v in arguments.items() if k not in (padding.TEXT, mask)}
        key = self, text, self._key(arguments, (), call, digests)
        given = frozenset(name for name, value in arguments.items() if value is not None)
        call.layout = given, frozenset(call.per_row)
        call.key = None if call.layout in self.refused else key
        return call

    def _is_per_row(self, value: Any, path: Path, rows: int) -> bool:
        if not isinstance(value, Tensor | list):
            return False
        fits = _length(value) == rows
        if not fits and path not in self._proven:
            self._shared.add(path)
        return fits and path not in self._shared

    def _key(self, value: Any, path: Path, call: Call, digests: Digests) -> Hashable:
        if self._is_per_row(value, path, call.rows):
            call.per_row.add(path)
            if isinstance(value, Tensor):
                return "rows", value.shape[1:], value.dtype
            if self.ragged and not self.steady and padding.is_texts(value, path, self._names[0]):
                return "rows", frozenset((row.shape[1:], row.dtype) for row in value)
            return "rows", frozenset(by_value(row, _shape_or_id) for row in value)
        if isinstance(value, Tensor):
            return digests.of(value, path)
        if isinstance(value, dict | list | tuple):
            return tuple((k, self._key(v, (*path, k), call, digests)) for k, v in _items(value))
        return by_value(value)

    def observe(self, output: Any, rows: int, path: Path = _OUTPUT) -> set[Path]:
        """Learns which parts of an output are shared, and returns those that are per row."""
        if self._is_per_row(output, path, rows):
            return {path}
        parts = _items(output) if isinstance(output, dict | list | tuple) else ()
        return {own for name, part in parts for own in self.observe(part, rows, (*path, name))}

    @staticmethod
    def joined(outputs: list[Any], per_row: set[Path]) -> Any:
        return _join(outputs, _OUTPUT, per_row) if len(outputs) > 1 else outputs[0]

    def merged(self, calls: list[Call]) -> list[Any]:
        """One forward; returns each call's part of its output."""
        edges = [0, *accumulate(call.rows for call in calls)]
        arguments = _join(self._padded(calls), (), calls[0].per_row)
        if self.by_rows and edges[-1] > 1:
            output = self.by_rows(arguments, calls[0].per_row, edges[-1])
        else:
            output = self.forward(**arguments)
        return self._split(output, _OUTPUT, edges)

    def alone(self, call: Call, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """With the arguments as the pipeline gave them, unless a cache needs them padded."""
        if self.by_rows and call.rows > 1:
            return self.by_rows(call.arguments, call.per_row, call.rows)
        if self.steady and self.ragged:
            args, kwargs = (), self._padded([call])[0]
        output = self.forward(*args, **kwargs)
        self.observe(output, call.rows)
        return output

    def _padded(self, calls: list[Call]) -> list[dict[str, Any]]:
        each = [call.arguments for call in calls]
        mask = self.ragged and padding.mask_name(each[0], calls[0].rows)
        return padding.padded(each, mask, self.steady) if mask else each

    def with_another_text(self, call: Call) -> Call | None:
        """The call with a text of another length, if it has one that could be padded."""
        arguments = padding.with_another_text(call.arguments, call.rows, self._names[0])
        return None if arguments is None else self.describe((), arguments, Digests())

    def _split(self, value: Any, path: Path, edges: list[int]) -> list[Any]:
        if self._is_per_row(value, path, edges[-1]):
            return [value[start:end] for start, end in pairwise(edges)]
        if isinstance(value, dict | list | tuple) and value:
            parts = [self._split(part, (*path, name), edges) for name, part in _items(value)]
            return [_rebuilt(value, list(own)) for own in zip(*parts, strict=True)]
        return [value] * (len(edges) - 1)


def _join(values: list[Any], path: Path, per_row: set[Path]) -> Any:
    first = values[0]
    if path in per_row and first is not None:
        return torch.cat(values) if isinstance(first, Tensor) else [r for v in values for r in v]
    if isinstance(first, dict | list | tuple):
        parts = [
            _join([v[name] for v in values], (*path, name), per_row) for name, _ in _items(first)
        ]
        return _rebuilt(first, parts)
    return first


def select_rows(whole: Any, per_row: set[Path], rows: list[int], *, output: bool = False) -> Any:
    """Of a forward's arguments, or of its output. `rows` rise, and the last may repeat."""

    def select(value: Any, path: Path) -> Any:
        if path in per_row and value is not None:
            if isinstance(value, list):
                return [value[row] for row in rows]
            own = value[rows[0] : rows[-1] + 1]
            return (
                torch.cat([own, *[own[-1:]] * (len(rows) - len(own))])
                if len(own) < len(rows)
                else own
            )
        if isinstance(value, dict | list | tuple):
            return _rebuilt(value, [select(part, (*path, name)) for name, part in _items(value)])
        return value

    return select(whole, _OUTPUT if output else ())


def map_tensors(value: Any, function: Callable[..., Any]) -> Any:
    """In the order of `tensors_of`."""
    if isinstance(value, dict | list | tuple):
        return _rebuilt(value, [map_tensors(part, function) for _, part in _items(value)])
    return function(value) if isinstance(value, Tensor) else value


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
