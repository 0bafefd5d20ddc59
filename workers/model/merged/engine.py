"""The base class of engines whose requests are stock calls of `generate`, batched at every step."""

import threading
from abc import abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial
from itertools import count
from typing import Any

import torch
from msgspec import structs
from torch import nn

from ....stages.options.common import ModelOptions
from ....transport.messages import Signature, StageEvent
from ...runtime.engine import ALONE, Job
from ...runtime.scheduler import Limits, Need
from ..control.engine import ControlledEngine
from ..control.parameters import Modules
from ..engine import LOADING, global_generators
from ..linear import prepack, unpack
from ..native.library import start_loading
from ..parking import park
from .merger import Merger, layers_of
from .module_state import ModuleState
from .shortcuts import take_shortcuts
from .steps import Observer, SteppedCall, cut_into_steps
from .verdicts import Verdicts

# The positions that a step's prompts and encoders may read together. A CPU gains nothing from more.
_STEP_LENGTH = {True: 1024, False: 2**15}
_TRIAL_STEPS = 5
_STEPPING = threading.Lock()  # Inline stages share torch's global generators, so they take turns.


@dataclass
class Generation:
    """A request's call, and what must outlast the call if that has to start again."""

    call: SteppedCall = field(init=False)
    alone: bool = False  # The call was in a step that failed, so it shares no more.
    made: int = 0  # The events that this call has made.
    sent: int = 0  # The most events that any of the request's calls has made.
    chunks: list[Any] = field(default_factory=list)  # The streamed input so far.


class GenerateEngine(ControlledEngine[Generation]):
    """Runs each request as one call of `run`, which may use the model as a script would.

    The call is paused for each token, and shares the model's layers with other calls. It starts as
    if after `torch.manual_seed` with the request's `seed`. A subclass calls `serve` once."""

    def __init__(self, options: ModelOptions, threads: int) -> None:
        super().__init__(options, threads)
        self.generators = global_generators(self.device)
        self.limits = Limits(1, _STEP_LENGTH[self.device.type == "cpu"])
        self._set_batch_size(options.max_batch_size)
        if self.device.type == "cpu" and self.dtype == torch.float32:
            start_loading()

    @abstractmethod
    def load(self) -> Any:
        """Load and return the model. This is called again to wake from a sleep of level 2."""

    @abstractmethod
    def run(self, job: Job[Generation]) -> dict[str, Any]:
        """Serve a request, and return its output's fields. It may be run again after a failure."""

    def serve(self, signature: Signature, mode: str = "", reason: str = "", **ready: Any) -> None:
        """Load the model, unless `model` is set, and make the stage ready."""
        if self.model is None:
            with LOADING:
                self.model = self.load()
        self._mode = mode
        self._merger = Merger(self.model, layers_of(self.model), ModuleState(self.model))
        self._merger.verdicts = Verdicts()
        self._reported: set[nn.Module] = set()  # The demoted modules that `ready` accounts for.
        if not mode:
            cut_into_steps(self.model)
            take_shortcuts(self.model)
        self._take_up()
        self._take_control({"": self.model})
        self._set_ready(signature, mode or "layers", reason, **ready)

    def try_out(self, *functions: Callable[[], Any]) -> None:
        """Take a few steps of these calls, each a step behind the last, and then drop them.

        That warms the model up, and lets `health()` say from the start what cannot be shared."""
        calls = [SteppedCall(function, self.generators, 0) for function in functions]
        together = 0  # The steps after which all calls were decoding.
        for step in range(1, len(calls) + _TRIAL_STEPS):
            if running := [call for call in calls[:step] if not call.dead]:
                needs = self._advance(running)
                together += sum(need is not None and not need.rows for need in needs) == len(calls)
        with torch.inference_mode():
            for call in calls:
                call.cancel()
        if len(calls) > 1 and together > 1 and not (self._merger.stacked or self._reported):
            self.ready = structs.replace(self.ready, mode="linear")
            self.explain("only linear layers are shared, as no list of layers takes a `Cache`")

    def explain(self, note: str) -> None:
        """Add to the reason that `health()` shows."""
        reason = "; ".join(filter(None, (self.ready.reason, note)))
        self.ready = structs.replace(self.ready, reason=reason)

    # For use within `run`.

    def observe(self, job: Job[Generation], observer: Observer) -> None:
        """Show the call's decoding loops to `observer`."""
        job.state.call.observer = observer

    def emit(self, job: Job[Generation], event: StageEvent) -> None:
        """Stream an event, unless nobody reads the stream or an earlier call has sent this one."""
        state = job.state
        state.made += 1
        if job.outlet and state.made > state.sent:
            state.sent = state.made
            job.outlet.emit(event)

    def pause(self, need: Need) -> None:
        """End the call's step here. If `serve` was given a `mode`, steps end only at such calls."""
        park(need)

    def received(self, job: Job[Generation]) -> Iterator[Any]:
        """Yield the chunks of the job's streamed input. Other requests go on while this waits."""
        chunks, inlet = job.state.chunks, job.inlet
        assert inlet is not None
        for index in count():
            if index == len(chunks):
                while inlet.starved:
                    park(None)
                chunks += inlet.take()
            if index == len(chunks):  # The stream has ended.
                return
            yield chunks[index]

    # The engine's interface.

    def open(self, job: Job[Generation]) -> None:
        job.state = Generation()
        self._start(job)
        self.step([job])  # This only reaches the first forward, so a bad request fails at once.
        if job.error:
            raise job.error
        job.counts = None if self._mode else {"steps": 0, "stacked_steps": 0}
        if job.output is not None:
            job.output, job.need = None, ALONE

    def step(self, jobs: list[Job[Generation]]) -> None:
        running = [job for job in jobs if not job.state.call.dead]
        try:
            needs = self._advance([job.state.call for job in running]) if running else []
        except Exception:
            for job in running:
                job.state.alone = True
                self._start(job)
            raise
        for job, need in zip(running, needs, strict=True):
            job.need = need._replace(key=None) if need and job.state.alone else need
            if job.counts:
                job.counts["steps"] += 1
                job.counts["stacked_steps"] += job.state.call.was_stacked
        for job in jobs:
            job.output, job.error = job.state.call.result, job.state.call.failure

    @torch.inference_mode()
    def close(self, job: Job[Generation]) -> None:
        job.state.call.cancel()
        self._merger.forget()

    def _start(self, job: Job[Generation]) -> None:
        seeds = (job.inputs.get("seed"), job.params.get("seed"), 0)
        seed = next(seed for seed in seeds if seed is not None)
        job.state.call = SteppedCall(partial(self.run, job), self.generators, seed)
        job.state.made, job.warnings = 0, []

    @torch.inference_mode()
    def _advance(self, calls: list[SteppedCall]) -> list[Any]:
        for call in calls:
            call.stack_key = True
        try:
            with _STEPPING:
                return self._merger.advance(calls)
        finally:
            if len(self._merger.demoted) > len(self._reported):
                self._report_demoted()

    def _report_demoted(self) -> None:
        """Tell `health()` which layers are not shared whole, and why."""
        merger, paths = self._merger, {m: path for path, m in self.model.named_modules()}
        new = [m for m in merger.layers if m in merger.demoted and m not in self._reported]
        self._reported.update(merger.demoted)
        if new:
            why = merger.demoted[new[0]]
            self.explain(f"{paths[new[0]]} and layers like it are shared only in part, as {why}")
            if merger.stacked.isdisjoint(merger.stackable.keys() & merger.layers):
                self.ready = structs.replace(self.ready, mode="linear")

    def _load_again(self) -> Modules:
        return {"": self.load()}

    def _let_go(self) -> None:
        unpack(self.model)

    def _take_up(self) -> None:
        if not self._mode:
            prepack(self.model)
