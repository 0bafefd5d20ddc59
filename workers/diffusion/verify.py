"""Checks a merged forward against lone forwards, the first time that each kind of batch occurs.

A denoiser may tie its rows together, for example by taking every row's positions from the first.
That fault shows only when the argument differs between requests, and no warm-up example can make
every argument differ. So the check also runs on real batches, whenever one brings a new difference.
"""

import logging
from collections.abc import Callable, Hashable, Iterator
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from functools import reduce
from operator import getitem
from typing import Any

from torch import Tensor

from ..model.tolerance import Mismatch, verified
from ..nested import leaves, map_leaves
from ..runtime.finite import NonFiniteOutput, require_finite
from .merge import Call

log = logging.getLogger(__name__)

# Sets the model up for a forward of these calls, and leaves their runs unchanged.
Scope = Callable[[list[Call]], AbstractContextManager[object]]


def may_merge(calls: list[Call], scope: Scope) -> bool:
    """Return whether a merged forward gives each of these calls its own output."""
    model, kind = calls[0].model, calls[0].kind
    if kind in model.refused:
        return False
    known = model.checked.get(kind, set())
    differences = set(_differences(calls, known))
    if kind in model.checked and differences <= known:
        return True
    try:
        verify_merge(calls, scope)
    except NonFiniteOutput:  # One request's overflow says nothing about the model.
        return False
    except Mismatch as how:
        model.refused.add(kind)
        log.warning("a merged forward of the %s %s, so such calls run alone", model.part, how)
        return False
    model.checked[kind] = known | differences
    return True


def verify_merge(calls: list[Call], scope: Scope = nullcontext) -> None:
    """Run the calls one by one and then merged, and raise `Mismatch` if the outputs differ."""

    def forward(batch: list[Call]) -> list[Any]:
        # The arguments are cloned because a forward may change them in place.
        own = [replace(c, arguments=map_leaves(c.arguments, Tensor.clone, Tensor)) for c in batch]
        with scope(batch):
            return batch[0].model.merged(own)

    def one_by_one() -> list[Any]:
        return [forward([call])[0] for call in calls]

    expected = one_by_one()
    require_finite(expected, "a forward's output")
    verified(lambda: forward(calls), expected, one_by_one)
    calls[0].model.confirm(calls[0], expected[0])


def _differences(calls: list[Call], known: set[Hashable]) -> Iterator[Hashable]:
    """Yield each per-row argument whose shapes or values differ between the calls.

    Comparing values waits for the device, so a difference in `known` is not looked for again. The
    batch key has already compared everything that is not a tensor."""
    for path in calls[0].per_row:
        arguments: list[Any] = [call.arguments for call in calls]
        first, *others = (leaves(reduce(getitem, path, each), Tensor) for each in arguments)
        for other in others:
            if [each.shape for each in first] != [each.shape for each in other]:
                yield path, "shape"
            elif (path, "value") not in known and not all(map(Tensor.equal, first, other)):
                yield path, "value"
