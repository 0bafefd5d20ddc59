"""Decides which calls to a pipeline's component can share a forward, and runs that forward.

Nothing here knows any model. Calls can merge when their per-row arguments have the same shape in
each row, and their shared arguments are equal. layout.py says which arguments are which.
"""

import hashlib
import inspect
from collections.abc import Callable, Hashable, MutableMapping
from dataclasses import dataclass, field
from functools import partial
from itertools import accumulate, pairwise
from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from ..model.rows import concatenated, join, length
from ..model.wrapping import Function
from ..nested import CONTAINERS, Path, children, leaves, map_at, map_leaves
from ..runtime.batch_keys import by_value
from . import padding
from .layout import Layout, is_time, row_scales, transposed
from .objects import as_dicts, as_objects
from .state import Setup


@dataclass(eq=False)
class Call:
    """One parked forward. Calls with equal keys can merge, and a key of None merges with none."""

    model: "SharedModel"
    arguments: dict[str, Any]
    rows: int
    run: Any = None  # The `Run` that makes the call.
    # What the request sets on the model itself, such as its LoRA. Each row may have its own.
    settings: dict[str, Any] = field(default_factory=dict)
    setup: Setup | None = None  # What else its run does to the model, which all rows share.

    # `SharedModel.describe` sets these.
    row_size: int = 1  # The number of elements in one row of the first argument.
    layout: Layout | None = None  # The model's layout at that time.
    per_row: set[Path] = field(default_factory=set)
    scales: set[str] = field(default_factory=set)  # The arguments that `row_scales` joins.
    keys: dict[str, Hashable] = field(default_factory=dict)  # Each argument's part of `key`.
    kind: Hashable = None  # Which arguments the call has, and which of them are per-row.
    key: Hashable = None

    @property
    def weight(self) -> float:
        """The rows that this call counts for against a step's limit."""
        unit = self.model.unit
        return self.rows * self.row_size / unit if unit else self.rows


class SharedModel:
    """A model that all runs share, with what has been learnt about merging the calls to it.

    `part` is "denoiser", "text_encoder", "encoder" or "decoder"; all merge in the same way.
    `like` has the signature of `forward`, if that is a wrapper which hides it."""

    def __init__(
        self, forward: Function, name: str = "model", part: str = "denoiser", like: Any = None
    ) -> None:
        self.forward = forward
        self.name, self.part = name, part
        # A step cache keeps a run's tensors, so their shapes must not depend on the run's batch.
        self.steady = False
        # Whether rows may differ in adapters and scales. A step cache and ranks regroup the rows
        # inside a forward, and compiled code would be compiled again for each mixture.
        self.mixes = True
        self.names = list(inspect.signature(like or forward).parameters)  # The sample is first.
        # Most shared tensors are the same object at every step, so each is hashed only once.
        self._digests: MutableMapping[Tensor, tuple[int, Hashable]] = WeakIdKeyDictionary()
        self.forget()

    def forget(self) -> None:
        """Reset everything that a warm-up finds out."""
        self.parks = self.part == "denoiser"
        self.infers = False  # Whether its forwards run in torch's inference mode.
        self.has_records = False  # Whether it returns objects that `as_dicts` has to open.
        self.outputs: set[Path] = set()  # The per-row parts of the output.
        self.unit = 0.0  # The elements that count as one row of a step; 0 for a row of any size.
        self.ragged = False  # Whether texts of different lengths may share a forward.
        # Splits a forward over ranks, given its arguments, the per-row paths and the row count.
        self.by_rows: Callable[[dict[str, Any], set[Path], int], Any] | None = None
        self.adopt(Layout({(self.names[0],): True}))

    def adopt(self, layout: Layout) -> None:
        """Use another layout, under which nothing has been checked yet."""
        self.layout = layout
        # For each `Call.kind`, the differences between rows that a merged forward got right.
        self.checked: dict[Hashable, set[Hashable]] = {}
        self.refused: dict[Hashable, str] = {}  # How a kind's merged forward was wrong.

    def call(self, args: tuple[Any, ...], kwargs: dict[str, Any], **fields: Any) -> Call:
        """Return an undescribed call. Its rows are the length of its first argument, or 0."""
        arguments = dict(zip(self.names, args, strict=False)) | kwargs
        arguments = as_dicts(arguments) if self.has_records else arguments
        return Call(self, arguments, length(arguments.get(self.names[0])) or 0, **fields)

    def describe(self, call: Call) -> Call:
        """Work out a call's per-row arguments and its batch key, and return the call."""
        arguments, layout = call.arguments, self.layout
        if not call.rows:
            call.rows = 1
            return call
        sample = arguments[self.names[0]]
        batch, rows = (sample, call.rows) if isinstance(sample, Tensor) else (sample[0], 1)
        call.row_size = max(batch.numel() // rows, 1) if isinstance(batch, Tensor) else 1
        call.layout = layout
        call.per_row, call.scales, keys = set(), set(), dict[str, Hashable]()
        if self.ragged and (mask := padding.mask_name(arguments, call.rows)):
            keys = {padding.TEXT: ("rows", padding.key(arguments, self.steady)), mask: None}
            call.per_row = {(name,) for name in keys}
        for name, value in arguments.items():
            if value is None or name in keys:
                continue
            if self.mixes and name.endswith("conditioning_scale") and _is_scale(value):
                call.scales.add(name)
                keys[name] = by_value(map_leaves(value, lambda _: None))
            else:
                keys[name] = self._key(value, (name,), call)
        call.kind = frozenset(keys), frozenset(call.per_row), call.setup
        values = arguments | call.settings
        for name in layout.tied if self.mixes else {*layout.tied, *call.settings}:
            keys[name] = "equal", by_value(values.get(name), self._content)
        call.keys = keys
        key = self, layout, frozenset(keys.items()), call.kind, layout.by_branch and call.rows
        call.key = None if call.kind in self.refused else key
        return call

    def merged(self, calls: list[Call]) -> list[Any]:
        """Run one forward for all of these calls, and return each call's rows of the output."""
        outputs = self.split(self.joined_forward(calls), calls)
        return [*map(as_objects, outputs)] if self.has_records else outputs

    def alone(self, call: Call, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Run one call with the pipeline's own arguments, unless they must be padded or split."""
        if not self.has_records and (self.by_rows or (self.steady and self.ragged)):
            return self.joined_forward([call])
        return self._forward(args, kwargs)

    def joined_forward(self, calls: list[Call]) -> Any:
        """Run one forward on the calls' joined arguments, and return its whole output."""
        first, sizes = calls[0], [call.rows for call in calls]
        each = [call.arguments for call in calls]
        if self.ragged and (mask := padding.mask_name(each[0], first.rows)):
            each = padding.padded(each, mask, self.steady)
        if len(calls) == 1 and not (self.by_rows and first.rows > 1):
            # The containers are copied because a UNet empties its list of residuals.
            return self._forward_of_dicts(join(each, ()), joined=False)
        by_branch = self.layout.by_branch
        join_rows = partial(
            _join_rows, sizes=sizes, by_branch=by_branch, like=each[0][self.names[0]]
        )
        arguments = join(each, first.per_row, concatenate=join_rows)
        for name in first.scales:
            arguments[name] = row_scales([given[name] for given in each], sizes, by_branch)
        if self.by_rows:
            return self.by_rows(arguments, first.per_row, sum(sizes))
        return self._forward_of_dicts(arguments, joined=True)

    def _forward_of_dicts(self, arguments: dict[str, Any], *, joined: bool) -> Any:
        """Run a forward whose records, if it has any, are dicts before and after."""
        if not self.has_records:
            return self._forward((), arguments)
        given, before = as_objects(arguments), _states(arguments)
        output = self._forward((), given)
        if joined and _states(as_dicts(given)) != before:
            raise RuntimeError("the model changes its arguments, which are copies in a batch")
        return as_dicts(output)

    def _forward(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if not self.infers or torch.is_grad_enabled():
            return self.forward(*args, **kwargs)
        with torch.inference_mode():
            output = self.forward(*args, **kwargs)
        return map_leaves(output, Tensor.clone, Tensor)  # A pipeline may change these in place.

    def split(self, output: Any, calls: list[Call]) -> list[Any]:
        """Return each call's rows of a merged forward's output."""
        if len(calls) == 1:
            return [output]
        if self.layout.by_branch:
            by_call = partial(transposed, outer=calls[0].rows, inner=len(calls))
            output = map_at(output, self.outputs, by_call)
        ends = list(accumulate((call.rows for call in calls), initial=0))
        slicers = (partial(_slice, start, end, ends[-1]) for start, end in pairwise(ends))
        return [map_at(output, self.outputs, slicer) for slicer in slicers]

    def _key(self, value: Any, path: Path, call: Call) -> Hashable:
        """Key a per-row value by its shape and a shared one by its content. Fills `per_row`."""
        if not self.layout.is_per_row(value, path, call.rows):
            if isinstance(value, CONTAINERS):
                return tuple((k, self._key(v, (*path, k), call)) for k, v in children(value))
            return by_value(value, self._content)
        call.per_row.add(path)
        if isinstance(value, list):
            if self.ragged and not self.steady and padding.is_texts(value, path, self.names[0]):
                return "rows", frozenset((row.shape[1:], row.dtype) for row in value)
            rows = tuple(by_value(row, _shape_or_id) for row in value)
            return "rows", rows[0] if len(set(rows)) == 1 else rows
        if not isinstance(value, Tensor):
            return "rows", (), None, 1
        # Schedulers count time in integers or in floats, and `torch.cat` promotes those exactly.
        dtype = None if is_time(path) and value.itemsize >= 4 else value.dtype
        shape = value.shape
        return "rows", shape[1:], dtype, max(1, shape[0] // call.rows) if shape else 1

    def _content(self, value: Any) -> Hashable:
        """Key a tensor by its content, and any other object by its identity."""
        if not isinstance(value, Tensor):
            return id(value)
        version = _version(value)
        if (known := self._digests.get(value)) is None or known[0] != version:
            known = self._digests[value] = version, digest(value)
        return known[1]


def digest(tensor: Tensor) -> Hashable:
    """Return a key that is equal for tensors of equal shape, dtype and content."""
    data = tensor.detach().cpu().flatten().clone().view(torch.uint8).numpy()
    return tensor.shape, tensor.dtype, hashlib.blake2b(data.data).digest()


def _join_rows(values: list[Any], sizes: list[int], by_branch: bool, like: Any) -> Any:
    """Concatenate the calls' values, repeating each that stands for all of its call's rows."""
    if isinstance(values[0], list):
        return concatenated(values)
    parts = []
    for value, rows in zip(values, sizes, strict=True):
        if not isinstance(value, Tensor) or not value.ndim:  # A timestep may be on the CPU.
            value = torch.as_tensor(value, device=like[0].device).expand(rows)
        parts.append(value if len(value) >= rows else value.expand(rows, *value.shape[1:]))
    batch = torch.cat(parts)
    return transposed(batch, len(sizes), sizes[0]) if by_branch else batch


def _states(value: Any) -> list[Hashable]:
    return [
        (id(leaf), _version(leaf)) if isinstance(leaf, Tensor) else id(leaf)
        for leaf in leaves(value)
    ]


def _version(tensor: Tensor) -> int:
    """Return a count of the tensor's in-place changes."""
    return 0 if tensor.is_inference() else int(tensor._version)


def _slice(start: int, end: int, rows: int, batch: Any) -> Any:
    entries = len(batch) // rows
    return batch[start * entries : end * entries]


def _is_scale(value: Any) -> bool:
    return all(map(_is_scale, value)) if isinstance(value, list) else isinstance(value, int | float)


def _shape_or_id(value: Any) -> Hashable:
    return (value.shape, value.dtype) if isinstance(value, Tensor) else id(value)
