"""Decides which calls to a pipeline's component can share a forward, and runs that forward.

Nothing here knows any model. Calls can merge when their per-row arguments have the same shape in
each row, and their shared arguments are equal. model/rows.py does the joining and splitting.
"""

import hashlib
import inspect
from collections.abc import Callable, Hashable, MutableMapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from ..model.rows import RowLayout, join, length
from ..nested import CONTAINERS, Path, children
from ..runtime.batch_keys import by_value
from . import padding
from .calls import Function

# A component whose forward takes one of these is a denoiser.
TIME_ARGUMENTS = ("timestep", "timesteps", "timestep_ratio", "t")


@dataclass(eq=False)
class Call:
    """One parked forward. Calls with equal keys can merge, and a key of None merges with none."""

    model: "SharedModel"
    arguments: dict[str, Any]
    rows: int
    row_size: int = 1  # The number of elements in one row of the first argument.
    per_row: set[Path] = field(default_factory=set)
    key: Hashable = None
    kind: Hashable = None  # Which arguments the call has, and which of them are per-row.

    @property
    def weight(self) -> float:
        """The rows that this call counts for against a step's limit."""
        unit = self.model.unit
        return self.rows * self.row_size / unit if unit else self.rows


class SharedModel:
    """A model that all runs share, with what has been learnt about merging the calls to it.

    `part` is "denoiser", "text_encoder", "encoder" or "decoder"; all merge in the same way.
    `like` has the signature of `forward`, if that is a wrapper which hides it."""

    def __init__(self, forward: Function, part: str = "denoiser", like: Any = None) -> None:
        self.forward = forward
        self.part = part
        # A step cache keeps a run's tensors, so their shapes must not depend on the run's batch.
        self.steady = False
        self.names = list(inspect.signature(like or forward).parameters)  # The sample is first.
        # Most shared tensors are the same object at every step, so each is hashed only once.
        self._digests: MutableMapping[Tensor, tuple[int, Hashable]] = WeakIdKeyDictionary()
        self.forget()

    def forget(self) -> None:
        """Reset everything that a warm-up finds out."""
        self.parks = self.part == "denoiser"
        self.layout = RowLayout()
        self.unit = 0.0  # The elements that count as one row of a step; 0 for a row of any size.
        self.ragged = False  # Whether texts of different lengths may share a forward.
        # Splits a forward over ranks, given its arguments, the per-row paths and the row count.
        self.by_rows: Callable[[dict[str, Any], set[Path], int], Any] | None = None
        # For each `Call.kind`, the differences between rows that a merged forward got right.
        self.checked: dict[Hashable, set[Hashable]] = {}
        self.refused: set[Hashable] = set()  # The kinds whose merged forward was wrong.

    def confirm(self, call: Call, output: Any) -> None:
        """Note that this call and its output were merged and split correctly."""
        self.layout.proven |= call.per_row | self.layout.observe(output, call.rows)

    def rows(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> int:
        """Return a call's batch size, which is its first argument's length, or 0 if it has none."""
        return length(args[0] if args else kwargs.get(self.names[0])) or 0

    def describe(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Call:
        """Work out a call's per-row arguments and its batch key."""
        arguments = dict(zip(self.names, args, strict=False)) | kwargs
        if not (rows := self.rows(args, kwargs)):
            return Call(self, arguments, 1)
        row = arguments[self.names[0]][0]
        call = Call(self, arguments, rows, max(row.numel(), 1) if isinstance(row, Tensor) else 1)
        # One timestep for each row lets requests at different steps share a forward.
        for name in TIME_ARGUMENTS:
            time = arguments.get(name)
            if isinstance(time, int | float) or (isinstance(time, Tensor) and time.numel() == 1):
                time = torch.as_tensor(time, device=row.device)
                arguments[name] = time.expand(rows, *time.shape[1:])
        text = None
        if self.ragged and (mask := padding.mask_name(arguments, rows)):
            text = padding.key(arguments, self.steady)
            call.per_row |= {(padding.TEXT,), (mask,)}
            arguments = {k: v for k, v in arguments.items() if k not in (padding.TEXT, mask)}
        key = self, text, self._key(arguments, (), call)
        given = frozenset(name for name, value in arguments.items() if value is not None)
        call.kind = given, frozenset(call.per_row)
        call.key = None if call.kind in self.refused else key
        return call

    def merged(self, calls: list[Call]) -> list[Any]:
        """Run one forward for all of these calls, and return each call's rows of the output."""
        sizes = [call.rows for call in calls]
        arguments = join(self._padded(calls), calls[0].per_row)
        if self.by_rows and sum(sizes) > 1:
            output = self.by_rows(arguments, calls[0].per_row, sum(sizes))
        else:
            output = self.forward(**arguments)
        return self.layout.split(output, sizes)

    def alone(self, call: Call, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Run one call with the pipeline's own arguments, unless a step cache needs them padded."""
        if self.by_rows and call.rows > 1:
            return self.by_rows(call.arguments, call.per_row, call.rows)
        if self.steady and self.ragged:
            args, kwargs = (), self._padded([call])[0]
        output = self.forward(*args, **kwargs)
        self.layout.observe(output, call.rows)
        return output

    def _padded(self, calls: list[Call]) -> list[dict[str, Any]]:
        each = [call.arguments for call in calls]
        mask = self.ragged and padding.mask_name(each[0], calls[0].rows)
        return padding.padded(each, mask, self.steady) if mask else each

    def _key(self, value: Any, path: Path, call: Call) -> Hashable:
        """Key a per-row value by its shape and a shared one by its content. Fills `per_row`."""
        if self.layout.is_per_row(value, path, call.rows):
            call.per_row.add(path)
            if isinstance(value, Tensor):
                return "rows", value.shape[1:], value.dtype
            if self.ragged and not self.steady and padding.is_texts(value, path, self.names[0]):
                return "rows", frozenset((row.shape[1:], row.dtype) for row in value)
            return "rows", frozenset(by_value(row, _shape_or_id) for row in value)
        if isinstance(value, Tensor):
            version = 0 if value.is_inference() else value._version  # Counts in-place changes.
            if (known := self._digests.get(value)) is None or known[0] != version:
                known = self._digests[value] = version, digest(value)
            return known[1]
        if isinstance(value, CONTAINERS):
            return tuple((k, self._key(v, (*path, k), call)) for k, v in children(value))
        return by_value(value)


def digest(tensor: Tensor) -> Hashable:
    """Return a key that is equal for tensors of equal shape, dtype and content."""
    data = tensor.detach().cpu().flatten().clone().view(torch.uint8).numpy()
    return tensor.shape, tensor.dtype, hashlib.blake2b(data.data).digest()


def _shape_or_id(value: Any) -> Hashable:
    return (value.shape, value.dtype) if isinstance(value, Tensor) else id(value)
