"""Presents several calls' arguments to a module as one batch, padded on the left.

Tensors are concatenated. Any other object, above all a cache, becomes a `_Fanout` that passes each
use on to the calls' own objects. Each request thus keeps a stock cache of its own.

What cannot be presented exactly raises `Unstackable`. In particular, a cache's length reaches the
module as each call's own, so a fault that begins only at late positions cannot hide here."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import accumulate, pairwise
from typing import Any, Literal

import torch
from torch import Tensor

from ...nested import CONTAINERS, children, leaves, map_leaves, rebuilt
from .ragged import Ragged

_PLAIN = (int, float, str, type(None), torch.dtype, torch.device, torch.Size)
# Where a tensor comes from: the module's arguments, a cache's `update`, a cache's attributes `keys`
# and `values`, or the rest of a cache.
Source = Literal["argument", "keys", "stored keys", "state"]
_LARGE = 2**14  # In elements. Cross-attention gets its encoder's states, but reads its cache.
States = dict[Any, Tensor]  # Stacked states, by the addresses and shapes of their rows' views.


class Unstackable(Exception):
    """A module uses its arguments in a way that differs between calls."""


class Stack:
    """Joins and splits the values of calls that have `rows` rows each, during one step.

    `earlier` has the states that the last step stacked, and `states` gets those of this one. A
    tensor that is padded at all gets `extra_padding` more."""

    def __init__(
        self, rows: list[int], earlier: States, states: States, extra_padding: int
    ) -> None:
        self._extra_padding = extra_padding
        self.rows, self.total = rows, sum(rows)
        self.slices = [slice(*pair) for pair in pairwise(accumulate(rows, initial=0))]
        self._earlier, self._states = earlier, states
        # Both tables hold the tensors that they name by id, so that no id is used again.
        self._joined: dict[tuple[int, ...], tuple[Tensor, Sequence[Tensor]]] = {}
        self._padded: dict[int, Sequence[Tensor]] = {}

    def join(self, values: Sequence[Any], source: Source = "argument") -> Any:
        """Return one value for all calls."""
        first = values[0]
        if all(value is first for value in values):
            return first
        if any(type(value) is not type(first) for value in values):
            raise Unstackable(f"only some calls have a {type(first).__name__}")
        if isinstance(first, _PLAIN) and all(value == first for value in values):
            return first
        if type(first) is int or (isinstance(first, Tensor) and not first.ndim):
            return _PerCall.of(self, [torch.as_tensor(value) for value in values])
        if isinstance(first, _PLAIN):
            raise Unstackable(f"a {type(first).__name__} differs between calls")
        if isinstance(first, tuple):
            return rebuilt(first, [self.join(each, source) for each in zip(*values, strict=True)])
        if not isinstance(first, Tensor):
            # `update` returns tensors that are only read, and a dict argument holds more arguments.
            holds_arguments = source == "argument" and (isinstance(first, dict) or callable(first))
            updates = getattr(first, "__name__", "") == "update"
            return _Fanout(
                self, values, "keys" if updates else source if holds_arguments else "state"
            )
        if source == "state":
            return self._shared_state(values)
        if source == "stored keys":
            return self._ragged(values, partial(self._shared_state, values))
        if source == "keys":  # Not remembered, because all layers' keys would then exist twice.
            return self._ragged(values, partial(self._concatenated, values, keys_only=True))
        if (ids := tuple(map(id, values))) not in self._joined:
            join = partial(self._concatenated, values, keys_only=False)
            may_go_unread = first.ndim == 4 or first.numel() > _LARGE
            whole = self._ragged(values, join) if may_go_unread else join()
            self._joined[ids] = whole, values
            if any(value.shape[1:] != whole.shape[1:] for value in values):
                self._padded[id(whole)] = values
        return self._joined[ids][0]

    def _ragged(self, tensors: Sequence[Tensor], join: Callable[[], Tensor]) -> Tensor:
        """Put off `join`, if the tensors' first axis is the batch."""
        counts, *sizes = zip(*(tensor.shape for tensor in tensors), strict=True)
        if [*counts] != self.rows:
            return join()
        padded = (max(each) + self._extra_padding * (min(each) < max(each)) for each in sizes)
        return Ragged(tensors, [self.total, *padded], join)

    def split(self, value: Any) -> Sequence[Any]:
        """Return each call's part of a value that the module made or passed on."""
        if type(value) is _PerCall or type(value) is _Fanout:
            parts: Sequence[Any] = value._each
            return parts
        if type(value) is Ragged and value.whole is None:
            return value.parts
        if isinstance(value, Tensor) and id(value) in self._padded:
            return self._padded[id(value)]
        if isinstance(value, Tensor) and value.ndim and len(value) == self.total:
            parts = value.split_with_sizes(self.rows)
            self._joined[tuple(map(id, parts))] = value, parts
            return parts
        if isinstance(value, CONTAINERS) and value:
            inner = [self.split(child) for _, child in children(value)]
            return [rebuilt(value, own) for own in zip(*inner, strict=True)]
        return [value] * len(self.rows)

    def _shared_state(self, tensors: Sequence[Tensor]) -> Tensor:
        """Stack a cache's tensors, and make each a view of the result.

        A kernel that changes the state in place then changes each call's, and the same calls need
        no copy in the next step."""
        key = tuple((tensor.data_ptr(), tensor.shape) for tensor in tensors)
        if (whole := self._states.get(key, self._earlier.get(key))) is None:
            whole = self._concatenated(tensors, keys_only=True)
            for tensor, rows in zip(tensors, self.slices, strict=True):
                tensor.data = _last(whole[rows], tensor.shape)
            key = tuple((tensor.data_ptr(), tensor.shape) for tensor in tensors)
        self._states[key] = whole
        return whole

    def _concatenated(self, tensors: Sequence[Tensor], keys_only: bool) -> Tensor:
        """Concatenate along the batch axis. With `keys_only`, only keys and values may be padded.

        Other states of a cache that grow, such as an indexer's, are read by absolute position."""
        first, pairs = tensors[0], list(zip(tensors, self.rows, strict=True))
        axes = range(1 if keys_only else first.ndim)
        axis = next((a for a in axes if all(t.shape[a] in (1, n) for t, n in pairs)), None)
        if axis is None:
            raise Unstackable(f"a tensor of shape {tuple(first.shape)} has no batch axis")
        if self.total > len(tensors):  # Beams may share one row of positions.
            before, after = first.shape[:axis], axis + 1
            tensors = [t.expand(*before, n, *t.shape[after:]) for t, n in pairs]
        sizes = [*zip(*{tensor.shape for tensor in tensors}, strict=True)]
        shape = [*map(max, sizes)]
        uneven = [dim for dim, each in enumerate(sizes) if dim != axis and min(each) < shape[dim]]
        if not uneven:
            return torch.cat(list(tensors), axis)
        if axis or len(uneven) > 1 or (keys_only and (first.ndim, uneven) != (4, [2])):
            raise Unstackable(f"a tensor of shape {tuple(first.shape)} cannot be padded")
        shape[uneven[0]] += self._extra_padding
        is_mask = first.is_floating_point() and uneven == [first.ndim - 1]
        whole = first.new_full([self.total, *shape[1:]], is_mask and torch.finfo(first.dtype).min)
        for tensor, rows in zip(tensors, self.slices, strict=True):
            length = tensor.shape[uneven[0]]
            whole[rows].narrow(uneven[0], shape[uneven[0]] - length, length).copy_(tensor)
        return whole


def _last(padded: Tensor, shape: torch.Size) -> Tensor:
    return padded[
        tuple(slice(size - own, None) for size, own in zip(padded.shape, shape, strict=True))
    ]


class _Fanout:
    """Stands for one object of each call. Each use goes to all of them, and the results join."""

    __slots__ = ("_each", "_source", "_stack")
    _each: Sequence[Any]
    _source: Source
    _stack: Stack

    def __init__(self, stack: Stack, each: Sequence[Any], source: Source) -> None:
        for name, value in (("_each", each), ("_source", source), ("_stack", stack)):
            object.__setattr__(self, name, value)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self._each[0])

    def _apply(self, function: Any, *args: Any, **kwargs: Any) -> Any:
        given = self._stack.split((self, args, kwargs))
        return self._stack.join([function(own, *a, **k) for own, a, k in given], self._source)

    def __getattr__(self, name: str) -> Any:
        stored = self._source == "state" and name in ("keys", "values")
        values = [getattr(own, name) for own in self._each]
        return self._stack.join(values, "stored keys" if stored else self._source)

    def __setattr__(self, name: str, value: Any) -> None:
        self._apply(setattr, name, value)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._apply(lambda own, *a, **k: own(*a, **k), *args, **kwargs)

    def __getitem__(self, key: Any) -> Any:
        return self._stack.join([own[key] for own in self._each], self._source)

    def __setitem__(self, key: Any, value: Any) -> None:
        self.__getattr__("__setitem__")(key, value)

    def __iter__(self) -> Iterator[Any]:
        return (self._stack.join(each, self._source) for each in zip(*self._each, strict=True))

    def __len__(self) -> int:
        return int(self._apply(len))

    def __bool__(self) -> bool:
        return bool(self._apply(bool))


class _PerCall(Tensor):
    """A value that differs between calls and has no batch axis, such as a cache's length.

    Each operation on it is done once for each call. A result that has a row for every token of the
    batch becomes an ordinary tensor, in which each call has its own rows."""

    _each: Sequence[Tensor]
    _stack: Stack

    @classmethod
    def of(cls, stack: Stack, each: Sequence[Tensor]) -> "_PerCall":
        made = torch.empty(0).as_subclass(cls)
        made._each, made._stack = each, stack
        return made

    def _own(self, call: int) -> Tensor:
        return self._each[call]

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        given = args, kwargs or {}
        stack = leaves(given, cls)[0]._stack
        results = []
        for call in range(len(stack.rows)):
            own_args, own_kwargs = map_leaves(given, partial(cls._own, call=call), cls)
            results.append(func(*own_args, **own_kwargs))
        first = results[0]
        if first is None or (args and first is args[0]):
            raise Unstackable("it writes a value that differs between calls into the batch")
        if not isinstance(first, Tensor):
            if any(result != first for result in results):
                raise Unstackable("it reads its cache's length as one number")
            return first
        if first.ndim > 2 and first.shape[:2] == (stack.total, 1):
            return torch.cat([own[rows] for own, rows in zip(results, stack.slices, strict=True)])
        return cls.of(stack, results)
