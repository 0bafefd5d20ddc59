"""Joins several calls' arguments into one batch, and splits the batch's output among the calls.

A value is *per-row* when its first axis, or its length as a list, is the batch. Per-row values are
concatenated and sliced. Every other value is *shared*: all calls have the same one.
"""

from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from functools import partial
from itertools import accumulate, pairwise
from typing import Any

import torch
from torch import Tensor

from ..nested import CONTAINERS, Path, children, map_at, map_leaves, rebuilt

# The path of a forward's output. Its arguments start at the empty path.
OUTPUT: Path = (None,)
# Maps the ids of a tensor's slices to that tensor. It holds the slices, so their ids stay theirs.
Wholes = dict[tuple[int, ...], tuple[Any, list[Any]]]


@dataclass
class RowLayout:
    """Learns which of one function's arguments and outputs are per-row.

    A tensor is per-row if it is as long as the batch, unless its path was ever seen with another
    length: position ids match a batch by coincidence."""

    _shared: set[Path] = field(default_factory=set)

    def is_per_row(self, value: Any, path: Path, rows: int) -> bool:
        """Return whether the value at `path` has a row for each sample, and learn from it."""
        if isinstance(value, Tensor) and length(value) != rows:
            self._shared.add(path)
        return isinstance(value, Tensor) and path not in self._shared

    def observe(self, value: Any, rows: int, path: Path) -> set[Path]:
        """Learn from a value that has `rows` rows, and return its per-row paths."""
        if self.is_per_row(value, path, rows):
            return {path}
        found = (self.observe(child, rows, (*path, key)) for key, child in children(value))
        return set().union(*found)

    def split(
        self, value: Any, sizes: list[int], path: Path, wholes: Wholes | None = None
    ) -> list[Any]:
        """Return one value for each size. `wholes` notes the slices, for `join`."""
        if self.is_per_row(value, path, sum(sizes)):
            slices = [value[start:end] for start, end in pairwise(accumulate(sizes, initial=0))]
            if wholes is not None:
                wholes[tuple(map(id, slices))] = value, slices
            return slices
        if split := [self.split(v, sizes, (*path, key), wholes) for key, v in children(value)]:
            return [rebuilt(value, own) for own in zip(*split, strict=True)]
        return [value] * len(sizes)


def concatenated(values: list[Any]) -> Any:
    """Concatenate tensors or lists."""
    return torch.cat(values) if isinstance(values[0], Tensor) else [r for v in values for r in v]


def join(
    values: list[Any],
    per_row: Collection[Path] | None,
    path: Path = (),
    *,
    wholes: Wholes | None = None,
    concatenate: Callable[[list[Any]], Any] = concatenated,
) -> Any:
    """Concatenate values of one structure at the `per_row` paths; take the rest from the first.

    With None for `per_row`, a tensor is per-row unless all values hold that same object. Slices
    that `wholes` knows are not copied: their original tensor is returned."""
    first = values[0]
    if per_row is None:
        concatenates = isinstance(first, Tensor) and values[-1] is not first
    else:
        concatenates = path in per_row and first is not None
    if concatenates:
        whole = wholes.get(tuple(map(id, values))) if wholes else None
        return whole[0] if whole else concatenate(values)
    if not isinstance(first, CONTAINERS):
        return first
    inner = partial(join, wholes=wholes, concatenate=concatenate)
    keys = (key for key, _ in children(first))
    return rebuilt(first, [inner([v[k] for v in values], per_row, (*path, k)) for k in keys])


def select_rows(value: Any, per_row: Collection[Path], rows: list[int]) -> Any:
    """Keep only these rows, which may repeat, of the values at the `per_row` paths."""
    return map_at(value, per_row, lambda batch: concatenated([batch[r : r + 1] for r in rows]))


def padded_row(output: Any, index: int, lengths: list[int]) -> Any:
    """Return one row of the output for texts that were padded on the right, less its padding.

    Leaves that are not tensors become None, because a KV cache belongs to no single row."""

    def own(value: Any) -> Tensor | None:
        if not isinstance(value, Tensor):
            return None
        if length(value) != len(lengths):
            return value
        row, longest = value[index : index + 1], max(lengths)
        return row[:, : lengths[index]] if row.ndim > 2 and 0 < longest == row.shape[1] else row

    return map_leaves(output, own)


def length(value: Any) -> int | None:
    """Return the rows of a list or a tensor, and None for a scalar or anything else."""
    if isinstance(value, Tensor):
        return value.shape[0] if value.ndim else None
    return len(value) if isinstance(value, list) else None
