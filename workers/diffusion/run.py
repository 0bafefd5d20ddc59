"""Runs one unmodified pipeline call, parked at each denoiser forward so that forwards can merge.

`intercept` routes the calls to the shared models through the `Run` that makes them. The engine then
moves each run on by itself with `Run.advance`, or several at once with `advance_together`.
"""

import copy
from collections.abc import Hashable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from typing import Any, Self

import numpy as np
import torch

from ..model.parking import park
from ..model.wrapping import Function, wrap_method
from ..nested import leaves
from ..runtime.finite import NonFiniteOutput, require_finite
from . import ip_adapter
from .calls import wrap_calls
from .merge import Call, SharedModel
from .pipeline import Pipeline, media
from .progress import CountingCall
from .slices import BETWEEN_SLICES, Slicer
from .state import GuiderHooks, defer_hooks
from .timings import Timings, timing
from .verify import may_merge


class Run(CountingCall):
    """One call of a stock pipeline, which makes one output from one seed.

    After each `advance`, either `call` is the forward at which the run is parked, or the run is
    `over` and has a `result` or a `failure`. A subclass can watch or replace what the pipeline does
    through `prepare`, `forward` and `component`.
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
        self.slicer: Slicer | None = None

        self.call: Call | None = None
        self.result: Any = None
        self.failure: Exception | None = None
        self.over = False
        self.forwards = 0  # The denoiser forwards so far. A step may take several.
        self.branch: str | None = None  # The current branch of guidance, if the pipeline names it.
        self.cache_state: dict[Hashable, Any] = {}  # What a step cache keeps for this run.
        self.warnings: list[str] = []
        self.truncations: list[str] = []
        self._processors: list[Any] = []  # The attention processors, as this call has left them.
        self.swapped_processors = False  # Whether any of its forwards had processors of its own.
        self._hooks: GuiderHooks | None = None
        # The sum of the denoiser's outputs. It stays on the device, so no step waits to check it.
        self._checksum: torch.Tensor | float = 0.0

    def advance(self, output: Any = None) -> None:
        """Run to the next forward. `output` answers the parked one, which otherwise runs alone."""
        self.pipeline.activate(self.lora)
        state = self.pipeline.state
        others = state.swap_processors(self._processors or state.processors)
        try:
            self.resume(output)
        finally:
            self._processors = state.swap_processors(others)

    def finish(self) -> Self:
        """Run to the end, and raise what the pipeline raises."""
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
                result = self.prepare(arguments)(**arguments)
            require_finite(self._checksum, "the denoiser's output")
            require_finite(media(result), "the pipeline's output")
            self.result = result
        except Exception as error:
            self.failure = error
        finally:
            self.over, self.call, self.on_progress = True, None, None
            self.cache_state.clear()
            if self.result is None:  # It may have ended with its VAE upcast.
                self.pipeline.state.restore_dtypes()

    def prepare(self, arguments: dict[str, Any]) -> Any:
        """Return the stock pipeline that this run calls, and leave only that call's `arguments`."""
        arguments.pop(ip_adapter.SCALES, None)
        pipe, guiders = self.pipeline.private_copy(arguments)
        for guider in guiders:
            defer_hooks(guider, lambda hooks: setattr(self, "_hooks", hooks))
        return pipe

    def component(self, model: SharedModel, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Answer the pipeline's call to an encoder or a decoder."""
        if model.part == "decoder":
            require_finite([self._checksum, args], "the latents")
        call = model.call(args, kwargs, run=self)
        if model.parks and self.may_park() and not self.pipeline.is_borrowed():
            output = self._answer(model.describe(call), args, kwargs)
        else:
            with _scopes([call]), self._slicing(model):
                output = model.forward(*args, **kwargs)
        if model.part == "decoder":  # The pipeline would clamp an infinity to white.
            require_finite(output, "the decoder's output")
        return output

    def forward(self, model: SharedModel, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Answer the pipeline's call to a denoiser."""
        self.forwards += 1
        setup = self.pipeline.state.setup(self._hooks)
        self.swapped_processors |= setup is not None and setup.processors is not None
        settings = {"lora": self.lora, ip_adapter.SCALE: self.arguments.get(ip_adapter.SCALES)}
        call = model.describe(model.call(args, kwargs, run=self, settings=settings, setup=setup))
        if call.key is not None:
            call.key = call.key, self.pipeline.step_key(self.step)
        output = self._answer(call, args, kwargs)
        if self.slicer and self.forwards == 1:
            self.slicer.stepping.add(self)
        for sample in leaves(output, torch.Tensor)[:1]:
            self._checksum = self._checksum + sample.detach().sum(dtype=torch.float32)
        return output

    def may_park(self) -> bool:
        """Return whether other runs may safely go on while this one waits where it is now."""
        # Autocast and grad mode belong to the thread, so they would leak into other runs.
        scoped = torch.is_grad_enabled() or torch.is_autocast_enabled(self.pipeline.device.type)
        return self.parks and not scoped

    def _answer(self, call: Call, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Park at `call`. Return its rows of a merged forward, or else run it alone."""
        self.call = call
        if self.may_park() and (output := park()) is not None:
            return output
        with _scopes([call]), self._slicing(call.model):
            return call.model.alone(call, args, kwargs)

    def _slicing(self, model: SharedModel) -> AbstractContextManager[None]:
        return self.slicer.slicing(self, model) if self.slicer else nullcontext()


def intercept(pipeline: Pipeline) -> None:
    """Route the calls to the pipeline's models through the current `Run`, if there is one.

    Runs park only at the denoisers until the warm-up finds that an encoder or a decoder is worth
    merging too."""

    def route(part: str, name: str, method: str = "forward") -> None:
        def call(stock: Function, /, *args: Any, **kwargs: Any) -> Any:
            if not (run := Run.current()):
                return stock(*args, **kwargs)
            return (run.forward if part == "denoiser" else run.component)(model, args, kwargs)

        module = pipeline.components[name]
        own = wrap_calls(module, call) if part == "denoiser" else wrap_method(module, method, call)
        model = SharedModel(own, name, part, like=getattr(module, method))
        pipeline.shared.append(model)

    for name, module in pipeline.components.items():
        if name in pipeline.denoisers:
            route("denoiser", name)
        elif name in pipeline.text_encoders or name == "vocoder":
            route("decoder" if name == "vocoder" else "text_encoder", name)
        elif hasattr(module, "encode") and hasattr(module, "decode"):
            route("encoder", name, "encode")
            route("decoder", name, "decode")


def advance_together(runs: list[Run]) -> None:
    """Advance runs whose calls have equal keys by one forward. An error leaves all unmoved."""
    if (slicer := runs[0].slicer) and runs[0].call and runs[0].call.key is BETWEEN_SLICES:
        slicer.oldest(runs).advance()
        return
    # Rows with the same adapters go side by side.
    runs = sorted(runs, key=lambda run: [(adapter.id, scale) for adapter, scale in run.lora])
    calls = [run.call for run in runs if run.call]
    runs[0].pipeline.activate(runs[0].lora)
    outputs: list[Any] = [None] * len(runs)
    if len(calls) > 1 and may_merge(calls, rolled_back):
        with _scopes(calls):
            outputs = calls[0].model.merged(calls)
    for run, output in zip(runs, outputs, strict=True):
        run.advance(output)


def first_calls(pipeline: Pipeline, example: dict[str, Any]) -> list[Call]:
    """Run the example just far enough to return its first call to each denoiser that it uses."""
    calls: dict[SharedModel, Call] = {}
    run = Run(pipeline, example, 0)
    run.parks = True
    while not run.over and len(calls) < len(pipeline.denoisers):
        run.advance()
        if run.call:
            calls.setdefault(run.call.model, run.call)
    run.cancel()
    return list(calls.values())


@contextmanager
def _scopes(calls: list[Call]) -> Iterator[None]:
    """Time one forward, and set a denoiser up for it."""
    pipeline, part = calls[0].run.pipeline, calls[0].model.part
    with timing(part, pipeline.device, {call.run.timings for call in calls}), ExitStack() as stack:
        if part == "denoiser":
            for scope in pipeline.scopes:
                stack.enter_context(scope(calls))
            if pipeline.ip_adapters.processors:
                stack.enter_context(pipeline.ip_adapters.scope(calls))
            if setup := calls[0].setup:
                stack.enter_context(pipeline.state.applied(setup))
        yield


class _RollBack(Exception):
    """Ends a forward's scopes as a failure does, so that they keep no state and no timing."""


@contextmanager
def rolled_back(calls: list[Call]) -> Iterator[None]:
    """Set up a forward of `calls` that is only a check, and leaves no trace on their runs."""
    with suppress(_RollBack), _scopes(calls):
        yield
        raise _RollBack


class _CastGuard:
    """Receives NumPy's floating-point warnings. A NaN that is cast to 8 bits is a black pixel."""

    def write(self, warning: str) -> None:
        if "in cast" in warning:
            raise NonFiniteOutput("the picture")
