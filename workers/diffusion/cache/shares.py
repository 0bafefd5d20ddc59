"""Runs a cache's hook once for each request in a forward, on that request's rows and state. The
requests whose hook wants the module computed then share one call to it."""

import copy
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from itertools import takewhile
from typing import Any

import torch
from greenlet import getcurrent, greenlet
from torch import Tensor

from ....transport.errors import ConfigError
from ...runtime.device.memory import is_out_of_memory
from ..calls import Function, wrap_calls
from ..run import Run

# Takes a module's arguments, and returns its output. It may call `Shares.compute` once, which
# stands for the module on those same arguments.
Hook = Function


@dataclass
class Share:
    """One run's rows in the forward under way."""

    run: Run
    rows: int
    branch: Hashable  # each branch of guidance has a state of its own
    changes: dict[Hashable, Any] = field(default_factory=dict)
    calls: int = 0
    computed: int = 0

    def state(self, owner: Hashable, fresh: Any) -> Any:
        """A copy, kept only if the forward succeeds: a failed one is taken again."""
        key = owner, self.branch
        if (state := self.changes.get(key)) is None:
            state = self.changes[key] = copy.copy(self.run.memory.get(key, fresh))
            for name, part in vars(state).items():  # those that hooks change in place
                if isinstance(part, dict | list):
                    setattr(state, name, part.copy())
                elif isinstance(part, Tensor) and not part.ndim:
                    setattr(state, name, part.clone())
        return state


class Shares:
    current: Share  # whose hook is running

    def __init__(self, name: str) -> None:
        self._name = name
        self._present: list[Share] = []
        self._compute: Callable[[], Any] = _ask
        self._failure: Exception | None = None  # a module's own, on its way up through a hook

    @contextmanager
    def scope(self, runs: list[Run]) -> Iterator[None]:
        """Around one forward of a denoiser."""
        shares = [share for run in runs if (share := _share(run))]
        self._present = shares if len(shares) == len(runs) else []
        try:
            yield
        finally:
            self._present, self._compute, self._failure = [], _ask, None
            vars(self).pop("current", None)
        for share in shares:
            share.run.memory |= share.changes
            if share.calls:
                skipped = share.calls - share.computed
                share.run.ledger.counts.update(blocks_run=share.computed, blocks_skipped=skipped)

    def attach(self, module: Any, hook: Hook) -> None:
        wrap_calls(module, lambda stock: partial(self._call, stock, hook, set()))

    def compute(self, *_: Any, **__: Any) -> Any:
        share, compute = self.current, self._compute
        share.computed += 1
        try:
            return compute()
        except Exception as error:
            self._failure = error
            raise
        finally:
            self.current = share

    def own_rows(self, batch: Tensor) -> Tensor:
        """The current request's, of a tensor that has those of all who are present."""
        before = takewhile(lambda share: share is not self.current, self._present)
        return batch.narrow(0, sum(share.rows for share in before), self.current.rows)

    def _call(self, stock: Function, hook: Hook, shared: set[Any], /, *args: Any, **kw: Any) -> Any:
        shares = self._present
        if not shares:
            return stock(*args, **kw)
        rows = _Rows([share.rows for share in shares], shared)
        each = rows.split((args, kw), ())  # also when alone, to learn which arguments are shared
        if len(shares) == 1:
            self._compute = partial(stock, *args, **kw)
            return self._run(hook, shares[0], args, kw)
        if not rows.wholes:
            raise RuntimeError("no argument of a cached module has a row for each sample")

        self._compute = _ask
        hooks = [greenlet(self._run) for _ in shares]
        try:
            outputs = [
                h.switch(hook, s, *own) for h, s, own in zip(hooks, shares, each, strict=True)
            ]
            if asking := [index for index, waiting in enumerate(hooks) if not waiting.dead]:
                if len(asking) < len(shares):
                    args, kw = rows.join([each[index] for index in asking])
                self._present = [shares[index] for index in asking]  # hooked modules may nest
                output = stock(*args, **kw)
                answers = rows.split(output, ("output",), [share.rows for share in self._present])
                self._present = shares
                for index, answer in zip(asking, answers, strict=True):
                    outputs[index] = hooks[index].switch(answer)
        finally:
            for waiting in filter(None, hooks):  # left to the collector, it could wake at any time
                waiting.throw()
        return rows.join(outputs)

    def _run(self, hook: Hook, share: Share, args: Any, kwargs: Any) -> Any:
        self.current = share
        share.calls += 1
        try:
            return hook(*args, **kwargs)
        except Exception as error:
            if error is self._failure or is_out_of_memory(error):
                raise
            problem = f"{type(error).__name__}: {error}"
            raise ConfigError(f"cache: {self._name} does not fit this model: {problem}") from error


def _ask() -> Any:
    parent = getcurrent().parent
    assert parent is not None
    return parent.switch()


def _share(run: Run) -> Share | None:
    """None if its branch cannot be told. An unnamed one is known by its place in the step."""
    call = run.call
    assert call is not None
    if run.branch is None and not run.total:
        return None
    step, place = run.memory.get(call.denoiser, (None, 0))
    place = place + 1 if step == run.step else 0
    branch = run.branch or place, call.rows, call.row_size
    return Share(run, call.rows, branch, {call.denoiser: (run.step, place)})


class _Rows:
    """Splits values by request, and joins them again. Pieces that come back untouched cost no copy.

    As for a denoiser, a tensor is per-row unless it was ever seen with another length."""

    def __init__(self, sizes: list[int], shared: set[Any]) -> None:
        self.wholes: dict[tuple[int, ...], tuple[Tensor, Any]] = {}
        self._sizes = sizes
        self._shared = shared

    def split(self, value: Any, path: tuple[Any, ...], sizes: list[int] | None = None) -> list[Any]:
        sizes = sizes or self._sizes
        if isinstance(value, Tensor):
            if not value.ndim or len(value) != sum(sizes):
                self._shared.add(path)
            if path not in self._shared and len(sizes) > 1:
                pieces = value.split_with_sizes(sizes)
                self.wholes[tuple(map(id, pieces))] = value, pieces
                return list(pieces)
        elif isinstance(value, dict) and value:
            parts = [self.split(part, (*path, name), sizes) for name, part in value.items()]
            return [dict(zip(value, own, strict=True)) for own in zip(*parts, strict=True)]
        elif type(value) in (tuple, list) and value:
            parts = [self.split(part, (*path, index), sizes) for index, part in enumerate(value)]
            return [type(value)(own) for own in zip(*parts, strict=True)]
        return [value] * len(sizes)

    def join(self, values: list[Any]) -> Any:
        first = values[0]
        if isinstance(first, Tensor) and values[-1] is not first:
            whole = self.wholes.get(tuple(map(id, values)))
            return whole[0] if whole else torch.cat(values)
        if isinstance(first, dict):
            return {name: self.join([each[name] for each in values]) for name in first}
        if type(first) in (tuple, list):
            return type(first)(self.join(list(parts)) for parts in zip(*values, strict=True))
        return first
