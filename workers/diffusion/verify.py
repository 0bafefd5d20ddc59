"""Checks a merged forward against lone forwards, the first time that each kind of batch occurs.

A denoiser may tie its rows together, for example by taking every row's positions from the first.
That fault shows only when the argument differs between requests, and no warm-up example can make
every argument differ. So the check also runs on real batches, whenever one brings a new difference.

A failed check gives up as little as it can. It tries other layouts, then requires the argument at
fault to be equal in a batch, and only then stops that kind of call from merging.
"""

import logging
import textwrap
from collections import deque
from collections.abc import Callable, Hashable, Iterator
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from typing import Any

from torch import Tensor

from ..model.rows import length
from ..model.tolerance import Mismatch, verified
from ..nested import Path, children, leaves, map_leaves, value_at
from ..runtime.finite import NonFiniteOutput, require_finite
from . import padding
from .merge import Call
from .objects import as_dicts, is_record

log = logging.getLogger(__name__)

# Sets the model up for a forward of these calls, and leaves their runs unchanged.
Scope = Callable[[list[Call]], AbstractContextManager[object]]
_MOST_LAYOUTS = 32  # Most wrong layouts raise in the first layers, so they cost little.
_PLAIN = (Tensor, int, float, str, type, type(None))


def may_merge(calls: list[Call], scope: Scope) -> bool:
    """Return whether a merged forward gives each of these calls its own output."""
    model, kind = calls[0].model, calls[0].kind
    if kind in model.refused or calls[0].layout is not model.layout:
        return False
    known = model.checked.get(kind, set())
    differences = set(_differences(calls, known))
    if kind in model.checked and differences <= known:
        return True
    try:
        if _mismatch(calls, scope) and not _recover(calls, scope):
            return False
    except NonFiniteOutput:  # One request's overflow says nothing about the model.
        return False
    model.checked[kind] = known | differences
    return True


def find_layout(call: Call, scope: Scope = nullcontext) -> Call | None:
    """Give the model a layout in which two copies of `call` merge, and return it described anew.

    If there is none, the model refuses this kind of call, and the result is None."""
    model, given = call.model, call.model.layout
    expected = _lone_outputs([call], scope) * 2
    # The present layout has two turns, so that a passing error does not lead to a worse one.
    layouts, seen, failures = deque([given, given]), set(), list[str]()
    try:
        while layouts and len(failures) < _MOST_LAYOUTS:
            layout = model.layout = layouts.popleft()
            described = model.describe(replace(call))
            if not (how := _mismatch([described] * 2, scope, expected)):
                if layout is not given:
                    model.adopt(given := layout)
                return described
            failures.append(how)
            for other in layout.alternatives(call.arguments, call.rows):
                key = frozenset(other.per_row.items()), other.by_branch
                # A step cache expects each run's rows to be side by side.
                if key not in seen and not (other.by_branch and model.steady):
                    seen.add(key)
                    layouts.append(other)
    finally:
        model.layout = given
    _refuse(call, failures[1])
    return None


def verify_merge(calls: list[Call], scope: Scope, expected: list[Any] | None = None) -> None:
    """Run the calls one by one and then merged, and raise `Mismatch` if the outputs differ."""
    model, lone = calls[0].model, expected or _lone_outputs(calls, scope)
    if opaque := [leaf for leaf in leaves(lone[0]) if not isinstance(leaf, _PLAIN)]:
        raise Mismatch(f"returns a {type(opaque[0]).__name__}, which cannot be split into rows")

    def merged() -> list[Any]:
        output = _forward(calls, scope)
        model.outputs |= set(_per_row_outputs(output, lone))
        return model.split(output, calls)

    known = set(model.outputs)
    try:
        verified(merged, lone, lambda: _lone_outputs(calls, scope))
    except Exception:
        model.outputs = known
        raise


def _mismatch(calls: list[Call], scope: Scope, expected: Any = None) -> str | None:
    """Return how a merged forward is wrong, if it is."""
    try:
        verify_merge(calls, scope, expected)
    except Mismatch as how:
        return textwrap.shorten(str(how), 300)
    return None


def _recover(calls: list[Call], scope: Scope) -> bool:
    """Learn from a failed check. Return whether the calls can merge after all."""
    first, model = calls[0], calls[0].model
    if not find_layout(first, scope) or model.layout is not first.layout:
        return False
    differences = set(_differences(calls, set()))
    names = sorted({name for name, _ in differences})  # Every rank must take them in one order.
    batches = {name: _differing_in(name, calls) for name in names}
    faults = {name for name, batch in batches.items() if batch[1:] and _mismatch(batch, scope)}
    padded = {name for name in faults if (name, "shape") in differences}
    if model.names[0] in faults:
        _refuse(first, f"lets the rows of `{model.names[0]}` affect each other")
    elif padded and model.ragged and not model.steady:
        model.ragged = False
        model.adopt(replace(model.layout))
    elif faults:
        model.adopt(replace(model.layout, tied=model.layout.tied | faults))
        log.warning("the %s merges only calls with equal %s", model.name, ", ".join(sorted(faults)))
    elif how := _mismatch(calls, scope):
        _refuse(first, how)
    else:
        return True
    return False


def _refuse(call: Call, how: str) -> None:
    call.model.refused[call.kind] = how
    log.warning("a merged forward of the %s %s, so such calls run alone", call.model.name, how)


def _differing_in(name: str, calls: list[Call]) -> list[Call]:
    """Return copies of the first call, which differ only in having each call's value of `name`."""
    first = calls[0]
    if name in first.settings:
        return [replace(first, settings=first.settings | {name: c.settings[name]}) for c in calls]
    mask = first.model.ragged and padding.mask_name(first.arguments, first.rows)
    names = [padding.TEXT, mask] if mask and name in (padding.TEXT, mask) else [name]
    values = ({n: call.arguments[n] for n in names} for call in calls if call.rows == first.rows)
    return [replace(first, arguments=first.arguments | each) for each in values]


def _forward(calls: list[Call], scope: Scope) -> Any:
    # The arguments are cloned because a forward may change them in place.
    own = [replace(c, arguments=map_leaves(c.arguments, Tensor.clone, Tensor)) for c in calls]
    with scope(own):
        return calls[0].model.joined_forward(own)


def _lone_outputs(calls: list[Call], scope: Scope) -> list[Any]:
    outputs = [_forward([call], scope) for call in calls]
    if any(map(is_record, leaves(outputs))):
        calls[0].model.has_records, outputs = True, as_dicts(outputs)
    require_finite(outputs, "a forward's output")
    return outputs


def _per_row_outputs(whole: Any, parts: list[Any], path: Path = ()) -> Iterator[Path]:
    """Yield the paths at which a merged output is as long as its lone outputs together."""
    if length(whole) and length(whole) == sum(length(part) or 0 for part in parts):
        yield path
    else:
        for key, child in children(whole):
            yield from _per_row_outputs(child, [part[key] for part in parts], (*path, key))


def _differences(calls: list[Call], known: set[Hashable]) -> Iterator[tuple[str, Hashable]]:
    """Yield the name of each argument or setting that differs between the calls, and how it does.

    Comparing values waits for the device, so a difference in `known` is not looked for again. The
    batch key has already compared everything that is left out here."""
    first, others = calls[0], calls[1:]
    for path in first.per_row:
        name, own = str(path[0]), value_at(first.arguments, path)
        for other in others:
            value = value_at(other.arguments, path)
            if _row_shapes(own) != _row_shapes(value):
                yield name, "shape"
            elif getattr(own, "dtype", None) != getattr(value, "dtype", None):
                yield name, "dtype"
            elif (name, path) not in known and not _equal(own, value):
                yield name, path
    for name in first.scales:
        if any(other.arguments[name] != first.arguments[name] for other in others):
            yield name, "value"
    for name, value in first.settings.items():
        if any(other.settings[name] != value for other in others):
            # Each LoRA has its own layers, and so is checked by itself.
            adapters = {a.id for c in calls for a, _ in c.settings[name]} if name == "lora" else ()
            yield from ((name, each) for each in adapters or ["value"])


def _row_shapes(value: Any) -> Any:
    if isinstance(value, Tensor):
        return value.shape[1:]
    return {each.shape for each in leaves(value, Tensor)}


def _equal(one: Any, other: Any) -> bool:
    if isinstance(one, int | float) or length(one) != length(other):
        return one is other
    return all(map(Tensor.equal, leaves(one, Tensor), leaves(other, Tensor)))
