"""Runs one unmodified pipeline call, parked at each denoiser forward so that forwards can merge.

`intercept` routes the calls to the shared models through the `Run` that makes them. The engine then
moves each run on by itself with `Run.advance`, or several at once with `advance_together`.
"""

import copy
from collections.abc import Callable, Hashable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from functools import partial
from typing import Any, Self

import numpy as np
import torch

from ..model.parking import ParkedCall, park
from ..nested import leaves
from ..runtime.finite import NonFiniteOutput, require_finite
from .calls import Function, wrap_calls, wrap_method
from .merge import Call, SharedModel
from .pipeline import Pipeline, media
from .timings import Timings, timing
from .verify import may_merge


class Run(ParkedCall):
    """One call of a stock pipeline, which makes one output from one seed.

    After each `advance`, either `call` is the forward at which the run is parked, or the run is
    `over` and has a `result` or a `failure`. A subclass can watch or replace what the pipeline does
    through `prepare`, `forward`, `component` and `clean_up`.
    """

    def __init__(
        self,
        pipeline: Pipeline,
        arguments: dict[str, Any],
        seed: int,
        timings: Timings | None = None,
    ) -> None:
        super().__init__(generators=pipeline.global_generators, seed=seed)
        self.pipeline = pipeline
        self.arguments = arguments
        self.generator = torch.Generator("cpu").manual_seed(seed)
        self.timings = timings or Timings()

        # The run's owner may set these before the first `advance`.
        self.parks = pipeline.parks
        self.lora = pipeline.default_lora
        self.cache_salt: str | None = None
        self.caches_prompts = True
        self.exclusive = False  # True if no other run is under way.
        self.on_progress: Callable[[], None] | None = None

        self.call: Call | None = None
        self.result: Any = None
        self.failure: Exception | None = None
        self.over = False
        self.forwards = 0  # The denoiser forwards so far. A step may take several.
        self.step = self.total = 0
        self.branch: str | None = None  # The current branch of guidance, if the pipeline names it.
        self.cache_state: dict[Hashable, Any] = {}  # What a step cache keeps for this run.
        self.warnings: list[str] = []
        self.truncations: list[str] = []
        self.changed_the_model = False
        # The sum of the denoiser's outputs. It stays on the device, so no step waits to check it.
        self._checksum: torch.Tensor | float = 0.0

    def advance(self, output: Any = None) -> None:
        """Run to the next forward. `output` answers the parked one, which otherwise runs alone."""
        self.pipeline.activate(self.lora)
        self.resume(output)

    def finish(self) -> Self:
        """Run to the end with no other run under way, and raise what the pipeline raises."""
        self.exclusive = True
        while not self.over:
            self.advance()
        if self.failure:
            raise self.failure
        return self

    def run(self) -> None:
        """Make the whole pipeline call. The first `advance` starts this."""
        try:
            arguments = copy.deepcopy(self.arguments)  # Pipelines change theirs in place.
            if self.pipeline.takes_generator:
                arguments["generator"] = self.generator
            with np.errstate(invalid="log", call=_CastGuard()):
                result = self.prepare()(**arguments)
            require_finite(self._checksum, "the denoiser's output")
            require_finite(media(result), "the pipeline's output")
            self.result = result
        except Exception as error:
            self.failure = error
        finally:
            self.over, self.call, self.on_progress = True, None, None
            self.cache_state.clear()
            self.clean_up()

    def prepare(self) -> Any:
        """Return the stock pipeline object that this run calls."""
        return self.pipeline.private_copy(partial(_ProgressBar, self))

    def clean_up(self) -> None:
        """Undo what the call left on the shared models, if it ended early or changed them."""
        if self.result is None or self.changed_the_model:
            self.pipeline.restore()

    def component(self, model: SharedModel, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Answer the pipeline's call to an encoder or a decoder."""
        if model.part == "decoder":
            require_finite([self._checksum, args], "the latents")
        if model.parks and self._may_park() and not self.pipeline.is_borrowed():
            output = self._answer(model.describe(args, kwargs), args, kwargs)
        else:
            with _scopes([self], model.part):
                output = model.forward(*args, **kwargs)
        if model.part == "decoder":  # The pipeline would clamp an infinity to white.
            require_finite(output, "the decoder's output")
        return output

    def forward(self, model: SharedModel, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Answer the pipeline's call to a denoiser."""
        self.forwards += 1
        if self.forwards == 1 and self.pipeline.is_changed():
            self.changed_the_model = True
        call = model.describe(args, kwargs)
        if call.key is not None:
            call.key = call.key, self.pipeline.step_key(self.step), self.lora
        output = self._answer(call, args, kwargs)
        for sample in leaves(output, torch.Tensor)[:1]:
            self._checksum = self._checksum + sample.detach().sum(dtype=torch.float32)
        return output

    def _may_park(self) -> bool:
        """Return whether other runs may safely go on while this one waits where it is now."""
        # Other runs must not see a model that this call has changed.
        hides_change = self.changed_the_model and not self.exclusive
        # Autocast and grad mode belong to the thread, so they would leak into other runs.
        scoped = torch.is_grad_enabled() or torch.is_autocast_enabled(self.pipeline.device.type)
        return self.parks and not hides_change and not scoped

    def _answer(self, call: Call, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Park at `call`. Return its rows of a merged forward, or else run it alone."""
        self.call = call
        if self._may_park() and (output := park()) is not None:
            return output
        with _scopes([self], call.model.part):
            return call.model.alone(call, args, kwargs)


def intercept(pipeline: Pipeline) -> None:
    """Route the calls to the pipeline's models through the current `Run`, if there is one.

    Runs park only at the denoisers until the warm-up finds that an encoder or a decoder is worth
    merging too."""

    def route(part: str, module: Any, method: str = "forward") -> None:
        def call(stock: Function, /, *args: Any, **kwargs: Any) -> Any:
            if not (run := Run.current()):
                return stock(*args, **kwargs)
            return (run.forward if part == "denoiser" else run.component)(model, args, kwargs)

        own = wrap_calls(module, call) if part == "denoiser" else wrap_method(module, method, call)
        model = SharedModel(own, part, like=getattr(module, method))
        pipeline.shared.append(model)

    for name, module in pipeline.components.items():
        if name in pipeline.denoisers:
            route("denoiser", module)
        elif name in pipeline.text_encoders or name == "vocoder":
            route("decoder" if name == "vocoder" else "text_encoder", module)
        elif hasattr(module, "encode") and hasattr(module, "decode"):
            route("encoder", module, "encode")
            route("decoder", module, "decode")


def advance_together(runs: list[Run]) -> None:
    """Advance runs whose calls have equal keys by one forward. An error leaves all unmoved."""
    calls = [run.call for run in runs if run.call]
    runs[0].pipeline.activate(runs[0].lora)
    outputs: list[Any] = [None] * len(runs)
    if len(calls) > 1 and may_merge(calls, partial(_rolled_back, runs)):
        with _scopes(runs, calls[0].model.part):
            outputs = calls[0].model.merged(calls)
    for run, output in zip(runs, outputs, strict=True):
        run.advance(output)


def first_calls(pipeline: Pipeline, example: dict[str, Any]) -> list[Call]:
    """Run the example just far enough to return its first call to each denoiser that it uses."""
    calls: dict[SharedModel, Call] = {}
    run = Run(pipeline, example, 0)
    run.exclusive = run.parks = True
    while not run.over and len(calls) < len(pipeline.denoisers):
        run.advance()
        if run.call:
            calls.setdefault(run.call.model, run.call)
    run.cancel()
    return list(calls.values())


@contextmanager
def _scopes(runs: list[Run], part: str) -> Iterator[None]:
    """Time one forward of these runs, and set up the step cache and attention for a denoiser's."""
    pipeline = runs[0].pipeline
    with timing(part, pipeline.device, {run.timings for run in runs}), ExitStack() as stack:
        for scope in pipeline.scopes if part == "denoiser" else ():
            stack.enter_context(scope(runs))
        yield


class _RollBack(Exception):
    """Ends a forward's scopes as a failure does, so that they keep no state and no timing."""


@contextmanager
def _rolled_back(runs: list[Run], calls: list[Call]) -> Iterator[None]:
    """Set up a forward of `calls` that is only a check, and leaves no trace on their runs."""
    with suppress(_RollBack), _scopes([r for r in runs if r.call in calls], calls[0].model.part):
        yield
        raise _RollBack


class _CastGuard:
    """Receives NumPy's floating-point warnings. A NaN that is cast to 8 bits is a black pixel."""

    def write(self, warning: str) -> None:
        if "in cast" in warning:
            raise NonFiniteOutput("the picture")


class _ProgressBar(AbstractContextManager["_ProgressBar"]):
    """Counts a run's steps by standing in for the pipeline's tqdm.

    Nothing else can count them: not every pipeline has a callback, and a step may take several
    forwards."""

    def __init__(self, run: Run, iterable: Any = None, total: int | None = None, **_: Any) -> None:
        self._run = run
        self._items = [] if iterable is None else list(iterable)
        run.step, run.total = 0, total or len(self._items)

    def __iter__(self) -> Iterator[Any]:
        for item in self._items:
            yield item
            self.update()

    def __exit__(self, *_: object) -> None:
        """There is no bar to close."""

    def update(self, n: int = 1) -> None:
        self._run.step += n
        if self._run.on_progress:
            self._run.on_progress()

    def __getattr__(self, name: str) -> Callable[..., None]:
        return lambda *args, **kwargs: None  # The rest of tqdm only draws.
