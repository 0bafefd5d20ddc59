"""Describes where a model's arguments hold their rows, and lists the alternatives to a wrong guess.

No signature says which arguments have a row for each sample. So a `Layout` guesses from lengths,
and verify.py replaces a guess that gives a wrong output by the first alternative that is right.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from ..nested import CONTAINERS, Path, children

TIME_ARGUMENTS = ("timestep", "timesteps", "timestep_ratio", "t")


@dataclass(frozen=True, eq=False)
class Layout:
    """Says which arguments are per-row, and in which order a merged batch has its rows."""

    # Overrides the guess for a path. With True, a tensor may have several entries for each row, as
    # when a video's frames are folded into the batch. With False, the value is shared.
    per_row: Mapping[Path, bool] = field(default_factory=dict)
    # Every call's first row comes first, then every call's second, and so on. A model that cuts
    # its batch into branches of guidance needs this order, as PAG's attention processors do.
    by_branch: bool = False
    # The arguments and settings that must be equal in a batch, although they are per-row.
    tied: frozenset[str] = frozenset()

    def is_per_row(self, value: Any, path: Path, rows: int) -> bool:
        """Return whether this argument has an entry for each row, or one that stands for all."""
        known = self.per_row.get(path)
        if known is False:
            return False
        if isinstance(value, Tensor):
            shape = value.shape
            if not shape or shape[0] == 1:
                return len(shape) > 1 or is_time(path) or (rows == 1 and bool(shape))
            return shape[0] == rows or (bool(known) and shape[0] > 0 and shape[0] % rows == 0)
        if isinstance(value, list):
            # A list of whole batches has an item for each ControlNet or adapter, not for each row.
            batches = all(isinstance(v, Tensor) and v.ndim > 2 and len(v) == rows for v in value)
            return len(value) == rows and (bool(known) or not batches)
        return is_time(path) and isinstance(value, int | float)

    def alternatives(self, arguments: dict[str, Any], rows: int) -> Iterator["Layout"]:
        """Yield each layout that differs from this one in one respect, the likeliest first.

        `arguments` are those in doubt. A path that has an override keeps it."""
        # Tensors of one length are folded together, and an argument's parts are shared together.
        to_split: dict[Any, list[Path]] = defaultdict(list)
        to_share: dict[Any, list[Path]] = defaultdict(list)
        for path, value, per_row in self._walk(arguments, (), rows):
            if path in self.per_row:
                continue
            if per_row:
                to_share[path[0]].append(path)
            elif isinstance(value, list) and len(value) == rows:
                to_split[path].append(path)
            elif isinstance(value, Tensor) and value.ndim > 1 and len(value) % rows == 0:
                to_split[len(value)].append(path)
        if rows > 1 and not self.by_branch:
            yield replace(self, by_branch=True)
        # Sharing the timestep would keep requests at different steps apart, so it comes last.
        shared = sorted(to_share.values(), key=lambda paths: is_time(paths[0]))
        for per_row, groups in ((True, to_split.values()), (False, shared)):
            for paths in groups:
                yield replace(self, per_row={**self.per_row, **dict.fromkeys(paths, per_row)})

    def _walk(self, value: Any, path: Path, rows: int) -> Iterator[tuple[Path, Any, bool]]:
        for key, child in children(value):
            yield (*path, key), child, (per_row := self.is_per_row(child, (*path, key), rows))
            if not per_row and isinstance(child, CONTAINERS):
                yield from self._walk(child, (*path, key), rows)


class RowScales:
    """Stands in for a number that a model multiplies a batch by, and gives each row its own."""

    def __init__(self, scales: list[float], sizes: list[int], by_branch: bool) -> None:
        rows = torch.tensor([s for s, size in zip(scales, sizes, strict=True) for _ in range(size)])
        self._scales = transposed(rows, len(sizes), sizes[0]) if by_branch else rows

    def __mul__(self, batch: Tensor) -> Tensor:
        self._scales = scales = self._scales.to(batch.device, non_blocking=True)
        rows = torch.unflatten(batch, 0, (len(scales), -1))
        return (rows * scales.view(-1, *[1] * batch.ndim)).to(batch.dtype).flatten(0, 1)

    __rmul__ = __mul__


def row_scales(values: list[Any], sizes: list[int], by_branch: bool) -> Any:
    """Join calls' scales, which may be in nested lists. Only those that differ become per-row."""
    if all(value == values[0] for value in values):
        return values[0]
    if isinstance(values[0], list | tuple):
        return [row_scales(list(each), sizes, by_branch) for each in zip(*values, strict=True)]
    return RowScales(values, sizes, by_branch)


def transposed(batch: Tensor, outer: int, inner: int) -> Tensor:
    """Reorder `outer` groups of `inner` rows into `inner` groups of `outer` rows."""
    return torch.unflatten(batch, 0, (outer, inner, -1)).transpose(0, 1).flatten(0, 2)


def is_time(path: Path) -> bool:
    return len(path) == 1 and path[0] in TIME_ARGUMENTS
