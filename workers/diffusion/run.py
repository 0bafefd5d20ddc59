"""One unmodified pipeline call, in a greenlet that parks at every denoiser forward."""

import copy
import functools
import inspect
from collections.abc import Callable, Iterator
from typing import Any, Self

import torch
from greenlet import getcurrent, greenlet

from .merge import TIME_ARGUMENTS, Call, Denoiser, Digests
from .pipeline import Pipeline

_RUN_IT_YOURSELF = object()


class Run(greenlet):
    """After each `advance`, either `call` is its parked forward or the run is `over`."""

    def __init__(self, pipeline: Pipeline, arguments: dict[str, Any], seed: int) -> None:
        super().__init__()
        self.seed = seed
        self.exclusive = False  # no other run is under way
        self.on_progress: Callable[[], None] | None = None
        self.call: Call | None = None
        self.result: Any = None
        self.failure: Exception | None = None
        self.over = False
        self.forwards = 0
        self.step = self.total = 0
        self.warnings: list[str] = []
        self.cuts: list[str] = []
        self.changed_the_model = False
        self._pipeline = pipeline
        self._arguments = arguments
        self._digests = Digests()
        self._random_state: list[torch.Tensor] | None = None

    def advance(self, output: Any = _RUN_IT_YOURSELF) -> None:
        """Runs to the next forward. Without `output`, it first runs the parked one by itself."""
        # The global generators count as the run's own: some schedulers ignore `generator`.
        generators = self._pipeline.global_generators
        for generator, state in zip(generators, self._random_state or (), strict=False):
            generator.set_state(state)
        self.call = None
        self.switch(output)
        self._random_state = [generator.get_state() for generator in generators]

    def cancel(self) -> None:
        if self:  # started, and not finished
            self.throw()

    def run(self, _: object) -> None:
        for generator in self._pipeline.global_generators:
            generator.manual_seed(self.seed)
        try:
            pipe = self._pipeline.private_copy()
            vars(pipe)["progress_bar"] = functools.partial(_ProgressBar, self)
            arguments = {
                name: copy.copy(value) if isinstance(value, dict | list) else value
                for name, value in self._arguments.items()
            }
            if self._pipeline.takes_generator:
                arguments["generator"] = torch.Generator("cpu").manual_seed(self.seed)
            self.result = pipe(**arguments)
        except Exception as error:
            self.failure = error
        finally:
            self.over, self.on_progress = True, None
            if self.result is None or self.changed_the_model:
                self._pipeline.restore()

    def forward(self, denoiser: Denoiser, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        self.forwards += 1
        if self.forwards == 1 and self._pipeline.is_changed():
            self.changed_the_model = True
        whole = self.changed_the_model and not self.exclusive  # others must not see the change
        # Autocast and grad mode belong to the thread, so they would leak into other runs.
        scoped = torch.is_grad_enabled() or torch.is_autocast_enabled(self._pipeline.device.type)
        if whole or scoped:
            return denoiser.forward(*args, **kwargs)
        call = self.call = denoiser.describe(args, kwargs, self._digests)
        assert self.parent is not None
        output = self.parent.switch()
        if output is _RUN_IT_YOURSELF:
            output = denoiser.forward(*args, **kwargs)
            denoiser.observe(output, call.rows)
            return output
        return output[0]


def advance_together(runs: list[Run]) -> None:
    """One forward for runs whose calls have equal keys. If it raises, none has moved."""
    calls = [run.call for run in runs if run.call]
    if len(calls) == 1:
        runs[0].advance()
        return
    for run, output in zip(runs, calls[0].denoiser.merged(calls), strict=True):
        run.advance([output])


def intercept(pipeline: Pipeline) -> bool:
    """Makes runs park at each component whose forward takes a timestep; False if there is none."""
    found = False
    for module in pipeline.modules:
        if any(name in inspect.signature(module.forward).parameters for name in TIME_ARGUMENTS):
            module.forward = _parking(Denoiser(module.forward))
            found = True
    return found


def _parking(denoiser: Denoiser) -> Callable[..., Any]:
    @functools.wraps(denoiser.forward)
    def forward(*args: Any, **kwargs: Any) -> Any:
        if isinstance(run := getcurrent(), Run):
            return run.forward(denoiser, args, kwargs)
        return denoiser.forward(*args, **kwargs)

    return forward


class _ProgressBar:
    """In place of the pipeline's tqdm: not every pipeline has a callback; a forward is no step."""

    def __init__(self, run: Run, iterable: Any = None, total: int | None = None) -> None:
        self._run = run
        self._items = [] if iterable is None else list(iterable)
        run.step, run.total = 0, total or len(self._items)

    def __iter__(self) -> Iterator[Any]:
        for item in self._items:
            yield item
            self.update()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        pass

    def update(self, n: int = 1) -> None:
        self._run.step += n
        if self._run.on_progress:
            self._run.on_progress()

    def __getattr__(self, name: str) -> Callable[..., None]:
        return lambda *args, **kwargs: None  # the rest of tqdm is about drawing
