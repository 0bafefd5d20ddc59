"""One unmodified pipeline call, in a greenlet that parks at every denoiser forward."""

import copy
import functools
import inspect
from collections.abc import Callable, Hashable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any, Self

import numpy as np
import torch

from ..model.engine import tensors_of
from ..model.parking import Resumable
from ..runtime.finite import NonFiniteOutput, require_finite
from .calls import Function, wrap_calls
from .merge import Call, Denoiser, Digests
from .pipeline import Pipeline, media
from .timings import Timings, timing
from .verify import may_merge

_RUN_IT_YOURSELF = object()


class Run(Resumable):
    """After each `advance`, either `call` is its parked forward or the run is `over`."""

    def __init__(
        self,
        pipeline: Pipeline,
        arguments: dict[str, Any],
        seed: int,
        ledger: Timings | None = None,
    ) -> None:
        super().__init__(pipeline.global_generators)
        self.pipeline = pipeline
        self.arguments = arguments
        self.seed = seed
        self.generator = torch.Generator("cpu").manual_seed(seed)
        self.ledger = ledger or Timings()
        self.parks = pipeline.parks
        self.lora = pipeline.default_lora
        self.cache_salt: str | None = None
        self.caches_prompts = True
        self.exclusive = False  # no other run is under way
        self.on_progress: Callable[[], None] | None = None
        self.call: Call | None = None
        self.result: Any = None
        self.failure: Exception | None = None
        self.over = False
        self.forwards = 0
        self.step = self.total = 0
        self.branch: str | None = None  # of guidance, where the pipeline names it
        self.memory: dict[Hashable, Any] = {}  # what a step cache keeps for it
        self.warnings: list[str] = []
        self.cuts: list[str] = []
        self.changed_the_model = False
        self._digests = Digests()
        # The sum of its denoiser outputs. It stays on the device, so no step waits to check it.
        self._checksum: torch.Tensor | float = 0.0

    def advance(self, output: Any = _RUN_IT_YOURSELF) -> None:
        """Runs to the next forward. Without `output`, it first runs the parked one by itself."""
        self.pipeline.activate(self.lora)
        self.resume(output)

    def finish(self) -> None:
        """Runs to its end with no other run under way, and raises what the call raises."""
        self.exclusive = True
        while not self.over:
            self.advance()
        if self.failure:
            raise self.failure

    def run(self, _: object) -> None:
        for generator in self.pipeline.global_generators:  # some schedulers ignore `generator`
            generator.manual_seed(self.seed)
        try:
            arguments = copy.deepcopy(self.arguments)  # pipelines change theirs in place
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
            self.memory.clear()
            self.clean_up()

    def prepare(self) -> Any:
        return self.pipeline.private_copy(functools.partial(_ProgressBar, self))

    def clean_up(self) -> None:
        if self.result is None or self.changed_the_model:
            self.pipeline.restore()

    def component(self, coder: Denoiser, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """A call to an encoder or a decoder."""
        if coder.part == "decoder":
            require_finite([self._checksum, args], "the latents")
        if coder.parks and self._may_park() and not self.pipeline.is_borrowed():
            self.call = coder.describe(args, kwargs, Digests())
            output = self._park(self.call, args, kwargs)
        else:
            with timing(coder.part, self.pipeline.device, [self.ledger]):
                output = coder.forward(*args, **kwargs)
        if coder.part == "decoder":  # the pipeline would clamp an infinity to white
            require_finite(output, "the decoder's output")
        return output

    def forward(self, denoiser: Denoiser, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        self.forwards += 1
        if self.forwards == 1 and self.pipeline.is_changed():
            self.changed_the_model = True
        call = self.call = denoiser.describe(args, kwargs, self._digests)
        if call.key is not None:
            call.key = call.key, self.pipeline.step_key(self.step), self.lora
        output = self._park(call, args, kwargs)
        for sample in tensors_of(output)[:1]:
            self._checksum = self._checksum + sample.detach().sum(dtype=torch.float32)
        return output

    def _may_park(self) -> bool:
        whole = self.changed_the_model and not self.exclusive  # others must not see the change
        # Autocast and grad mode belong to the thread, so they would leak into other runs.
        scoped = torch.is_grad_enabled() or torch.is_autocast_enabled(self.pipeline.device.type)
        return self.parks and not whole and not scoped

    def _park(self, call: Call, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if self._may_park():
            assert self.parent is not None
            if (output := self.parent.switch()) is not _RUN_IT_YOURSELF:
                return output[0]
        with _scopes([self], call.denoiser.part):
            return call.denoiser.alone(call, args, kwargs)


def advance_together(runs: list[Run]) -> None:
    """One forward for runs whose calls have equal keys. If it raises, none has moved."""
    calls = [run.call for run in runs if run.call]
    runs[0].pipeline.activate(runs[0].lora)
    if len(calls) == 1 or not may_merge(calls, functools.partial(_rehearsal, runs)):
        for run in runs:
            run.advance()
        return
    with _scopes(runs, calls[0].denoiser.part):
        outputs = calls[0].denoiser.merged(calls)
    for run, output in zip(runs, outputs, strict=True):
        run.advance([output])


def _scopes(runs: list[Run], part: str) -> ExitStack:
    pipeline = runs[0].pipeline
    with ExitStack() as stack:
        stack.enter_context(timing(part, pipeline.device, {run.ledger for run in runs}))
        for scope in pipeline.scopes if part == "denoiser" else ():
            stack.enter_context(scope(runs))
        return stack.pop_all()


class _RollBack(Exception):
    """Ends a forward's scopes as a failure does, so that they keep no state and no timing."""


@contextmanager
def _rehearsal(runs: list[Run], calls: list[Call]) -> Iterator[None]:
    with suppress(_RollBack), _scopes([r for r in runs if r.call in calls], calls[0].denoiser.part):
        yield
        raise _RollBack


class _CastGuard:
    """Receives NumPy's floating-point warnings. A NaN that is cast to 8 bits is a black pixel."""

    def write(self, warning: str) -> None:
        if "in cast" in warning:
            raise NonFiniteOutput("the picture")


class _ProgressBar:
    """In place of the pipeline's tqdm: not every pipeline has a callback; a forward is no step."""

    def __init__(self, run: Run, iterable: Any = None, total: int | None = None, **_: Any) -> None:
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


def intercept(pipeline: Pipeline) -> list[Denoiser]:
    """Returns what stands for each component. So far, runs park only at the denoisers."""
    found = []

    def through_run(part: str, like: Function, stock: Function) -> Function:
        found.append(own := Denoiser(stock, list(inspect.signature(like).parameters), part))

        @functools.wraps(like)
        def call(*args: Any, **kwargs: Any) -> Any:
            if not (run := Run.current()):
                return stock(*args, **kwargs)
            return (run.forward if part == "denoiser" else run.component)(own, args, kwargs)

        return call

    for name, module in pipeline.components.items():
        if name in pipeline.denoisers:
            wrap_calls(module, functools.partial(through_run, "denoiser", module.forward))
        elif name in pipeline.text_encoders or name == "vocoder":
            part = "decoder" if name == "vocoder" else "text_encoder"
            module.forward = through_run(part, module.forward, module.forward)
        elif hasattr(module, "encode") and hasattr(module, "decode"):
            module.encode = through_run("encoder", module.encode, module.encode)
            module.decode = through_run("decoder", module.decode, module.decode)
    return found


def first_calls(pipeline: Pipeline, example: dict[str, Any]) -> list[Call]:
    """Of each denoiser that the example uses."""
    calls: dict[Denoiser, Call] = {}
    run = Run(pipeline, example, 0)
    run.exclusive = run.parks = True
    while not run.over and len(calls) < len(pipeline.denoisers):
        run.advance()
        if run.call:
            calls.setdefault(run.call.denoiser, run.call)
    run.cancel()
    return list(calls.values())
