"""Runs a step cache's hook once for each run in a merged forward, on that run's rows and state.

A hook takes a module's arguments and returns its output. It may call `HookRunner.compute` once,
which stands for the module on those same arguments. Hooks park there, and the runs whose hooks
asked then share one call to the module.
"""

import copy
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import takewhile
from typing import Any

from torch import Tensor

from ....transport.errors import ConfigError
from ...model.parking import ParkedCall, park
from ...model.rows import OUTPUT, RowLayout, Wholes, join
from ...model.wrapping import Function
from ...runtime.device.memory import is_out_of_memory
from ..calls import wrap_calls
from ..merge import Call
from ..run import Run


@dataclass
class RunSlice:
    """One run's rows in the current forward, and what the forward does to its cache state."""

    run: Run
    rows: int
    branch: Hashable  # Each branch of guidance has a state of its own.
    changes: dict[Hashable, Any]
    calls: int = 0
    computed: int = 0

    def state(self, owner: Hashable, fresh: Any) -> Any:
        """Return a copy of the run's state for `owner`, which starts as `fresh`.

        The copy replaces the state only if the forward succeeds, since a failed one is retried."""
        key = owner, self.branch
        if (state := self.changes.get(key)) is None:
            state = self.changes[key] = copy.copy(self.run.cache_state.get(key, fresh))
            for name, value in vars(state).items():  # Hooks change these kinds in place.
                if isinstance(value, dict | list):
                    setattr(state, name, value.copy())
                elif isinstance(value, Tensor) and not value.ndim:
                    setattr(state, name, value.clone())
        return state


class HookRunner:
    """Calls the hooks of the step cache `name` for each run in a forward."""

    current: RunSlice  # The slice whose hook is running.

    def __init__(self, name: str) -> None:
        self._name = name
        self._present: list[RunSlice] = []  # Those whose rows are in the current module's batch.
        self._compute: Callable[[], Any] = park
        self._failure: Exception | None = None  # A module's own error, on its way through a hook.

    @contextmanager
    def scope(self, calls: list[Call]) -> Iterator[None]:
        """Surround one forward of a denoiser, and keep the runs' new states if it succeeds."""
        slices = [own for call in calls if (own := _slice_of(call))]
        self._present = slices if len(slices) == len(calls) else []
        try:
            yield
        finally:
            self._present, self._compute, self._failure = [], park, None
            vars(self).pop("current", None)
        for own in slices:
            own.run.cache_state |= own.changes
            if own.calls:
                skipped = own.calls - own.computed
                own.run.timings.counts.update(blocks_run=own.computed, blocks_skipped=skipped)

    def attach(self, module: Any, hook: Function) -> None:
        """Make the calls to `module` go through `hook`, once for each run."""
        wrap_calls(module, partial(self._call, hook, RowLayout()))

    def compute(self, *_: Any, **__: Any) -> Any:
        """Return the hooked module's output for the current run's rows."""
        own = self.current
        own.computed += 1
        try:
            return self._compute()
        except Exception as error:
            self._failure = error
            raise
        finally:
            self.current = own

    def own_rows(self, batch: Tensor) -> Tensor:
        """Return the current run's rows of a tensor that has the rows of all present runs."""
        before = takewhile(lambda other: other is not self.current, self._present)
        return batch.narrow(0, sum(other.rows for other in before), self.current.rows)

    def _call(
        self, hook: Function, layout: RowLayout, stock: Function, /, *args: Any, **kwargs: Any
    ) -> Any:
        """Split a module's call among the runs' hooks, and join what the hooks return."""
        slices = self._present
        if not slices:
            return stock(*args, **kwargs)
        if len(slices) == 1:
            layout.observe((args, kwargs), slices[0].rows, ())  # Learns which arguments are shared.
            self._compute = partial(stock, *args, **kwargs)
            return self._run(hook, slices[0], args, kwargs)
        wholes: Wholes = {}  # Rows that come back from the hooks untouched then cost no copy.
        given = layout.split((args, kwargs), [own.rows for own in slices], (), wholes)
        if not wholes:
            raise RuntimeError("no argument of a cached module has a row for each sample")

        self._compute = park
        hooks = [ParkedCall(partial(self._run, hook, s, *given[i])) for i, s in enumerate(slices)]
        try:
            outputs = [call.resume() for call in hooks]
            if asking := [index for index, call in enumerate(hooks) if not call.dead]:
                if len(asking) < len(slices):
                    args, kwargs = join([given[index] for index in asking], None)
                self._present = [slices[index] for index in asking]  # Hooked modules may nest.
                sizes = [own.rows for own in self._present]
                answers = layout.split(stock(*args, **kwargs), sizes, OUTPUT, wholes)
                self._present = slices
                for index, answer in zip(asking, answers, strict=True):
                    outputs[index] = hooks[index].resume(answer)
        finally:
            for call in hooks:
                call.cancel()
        return join(outputs, None, OUTPUT, wholes=wholes)

    def _run(self, hook: Function, own: RunSlice, args: Any, kwargs: Any) -> Any:
        """Call the hook for one run. An error of the hook's own means that the cache is unfit."""
        self.current = own
        own.calls += 1
        try:
            return hook(*args, **kwargs)
        except Exception as error:
            if error is self._failure or is_out_of_memory(error):
                raise
            problem = f"{type(error).__name__}: {error}"
            raise ConfigError(f"cache: {self._name} does not fit this model: {problem}") from error


def _slice_of(call: Call) -> RunSlice | None:
    """Return the run's slice, or None if its branch of guidance cannot be told.

    A branch that the pipeline does not name is known by its position among the step's forwards."""
    run = call.run
    if run.branch is None and not run.total:
        return None
    step, position = run.cache_state.get(call.model, (None, 0))
    position = position + 1 if step == run.step else 0
    branch = run.branch or position, call.rows, call.row_size
    return RunSlice(run, call.rows, branch, {call.model: (run.step, position)})
