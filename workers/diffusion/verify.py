"""Checks a merged forward against lone forwards, the first time that each kind of batch occurs.

A denoiser may tie its rows together, for example by taking every row's positions from the first.
That fault shows only when the argument differs between requests, and no warm-up example can make
every argument differ. So the check also runs on real batches, whenever one brings a new difference.
"""

import logging
from collections.abc import Callable, Hashable, Iterator
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from ..model.tolerance import agrees
from ..runtime.device.memory import is_out_of_memory
from ..runtime.finite import NonFiniteOutput, require_finite
from .merge import Call, Path, map_tensors

log = logging.getLogger(__name__)

# Sets the model up for a forward of these calls, and leaves their runs unchanged.
Scope = Callable[[list[Call]], AbstractContextManager[object]]


def may_merge(calls: list[Call], scope: Scope) -> bool:
    """Whether a merged forward gives each of these calls its own output."""
    denoiser, layout = calls[0].denoiser, calls[0].layout
    if layout in denoiser.refused:
        return False
    checked = denoiser.checked.get(layout)
    differences = set(_differences(calls, checked or set()))
    if checked is not None and not differences:
        return True
    try:
        same = matches_lone_forwards(calls, scope)
    except NonFiniteOutput:  # one request's overflow says nothing about the model
        return False
    if same:
        denoiser.checked.setdefault(layout, set()).update(differences)
    else:
        denoiser.refused.add(layout)
        log.warning(
            "a merged forward of the %s differs from lone forwards, so such calls now run alone",
            denoiser.part,
        )
    return same


def matches_lone_forwards(calls: list[Call], scope: Scope = lambda _: nullcontext()) -> bool:
    denoiser = calls[0].denoiser

    def forward(batch: list[Call]) -> list[Any]:
        # A forward may change its arguments in place.
        copies = [replace(c, arguments=map_tensors(c.arguments, Tensor.clone)) for c in batch]
        with scope(batch):
            outputs = denoiser.merged(copies)
        return outputs

    def lone() -> list[Any]:
        return [forward([call])[0] for call in calls]

    expected = lone()
    require_finite(expected, "a forward's output")
    try:
        merged = forward(calls)
    except Exception as error:
        if is_out_of_memory(error):
            raise
        log.debug("the merged forward raised", exc_info=True)
        return False
    if same := agrees(merged, expected, lone):
        denoiser.confirm(calls[0], expected[0])
    return same


def _differences(calls: list[Call], known: set[Hashable]) -> Iterator[Hashable]:
    """Yields each per-row argument whose shapes or values differ between the calls."""
    for path in calls[0].per_row:
        by_shape, by_value = (path, "shape"), (path, "value")
        if by_shape in known and by_value in known:
            continue
        first, *others = (_rows_at(call.arguments, path) for call in calls)
        for other in others:
            if [*map(_shape, first)] != [*map(_shape, other)]:
                difference = by_shape
            elif by_value not in known and not all(map(_equal, first, other)):
                difference = by_value
            else:
                continue
            if difference not in known:
                yield difference


def _rows_at(value: Any, path: Path) -> list[Any]:
    for name in path:
        value = value[name]
    return value if isinstance(value, list) else [value]


def _shape(value: Any) -> Any:
    return getattr(value, "shape", None)


def _equal(one: Any, other: Any) -> bool:
    """The batch key has already compared everything that is not a tensor."""
    return not isinstance(one, Tensor) or torch.equal(one, other)
