"""A step is one denoiser forward, shared by the requests whose parked calls can merge."""

import logging
from collections import deque
from collections.abc import Hashable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from typing import Any

import torch
from msgspec import structs
from transformers import PreTrainedTokenizerBase

from ...stages.diffusion import DiffusionOptions, Wishes
from ...stages.options import check_names
from ...transport.errors import ConfigError, InvalidRequest
from ...transport.messages import Preview, Progress, Ready
from ..control import ControlledEngine
from ..engine import ALONE, Job
from ..lora import Loras, Selection
from ..memory import trim_heap
from ..model import LOADING, weight_bytes
from ..outlet import Outlet
from ..scheduler import Limits, Need
from ..weights import Modules
from . import cuts, lora
from .ledger import Ledger
from .loading import load_pipe
from .outputs import gather
from .parallel.plan import Plan
from .pipeline import Pipeline
from .run import Run, advance_together
from .speedups import Speedups
from .swap import rebuilt
from .tracing import TracedRun, needs_tracing
from .trial import Verdict
from .warm_up import WarmUp

log = logging.getLogger(__name__)
# How a pipeline trips over an argument that it does not check.
_MISUSES = (TypeError, LookupError, AttributeError, ArithmeticError)


@dataclass
class Painting:
    """Each of a request's `n` outputs is a call of its own, so that its seed alone recreates it."""

    runs: list[Run]
    wishes: Wishes
    lora: Selection
    acquired: bool = False
    next_runs: list[Run] = field(default_factory=list)  # parked, and in the job's next step
    reported: int = 0


class DiffusionEngine(ControlledEngine[Painting]):
    def __init__(self, options: DiffusionOptions, threads: int) -> None:
        super().__init__(options, threads)
        self._options = options
        if options.offload and self.device.type == "cpu":
            raise ConfigError("offload: needs an accelerator, and this stage runs on the CPU")
        plan = Plan(options.parallel, self.device) if options.rank_count > 1 else None
        self._loads_on_cpu = bool(options.offload or (plan and plan.shards))
        with LOADING:
            pipe = self._first_pipe = self.model = self._load()
        if plan:
            plan.apply(pipe)
        pipeline = self._pipeline = Pipeline(pipe, self.device)
        loras = self._loras = Loras(options, pipeline.components, lora.DiffusionLoader(pipe))
        pipeline.parks = options.step_execution
        pipeline.activate, pipeline.adapts = loras.activate, loras.layers.adapts
        self._speedups = Speedups(options, pipeline)
        if plan:
            self._speedups.spread(plan, pipeline)
        self.methods = self._speedups.methods
        if self._speedups.offload:
            loras.rewiring = self._speedups.offload.pause
        for component in pipe.components.values():
            if isinstance(component, PreTrainedTokenizerBase):
                cuts.watch(component)
        self.limits = Limits(1)
        self._take_control(pipeline.components)
        self.controls = {**self.controls, "swap_pipeline": self._swap}
        self._open_jobs = 0
        self._recent_sizes: deque[Hashable] = deque(maxlen=16)
        self._serve(pipe, options)

    def _load(self) -> Any:
        home = torch.device("cpu") if self._loads_on_cpu else self.device
        return load_pipe(self._options, self.dtype, home, self.load_kwargs)

    def _serve(self, pipe: Any, options: DiffusionOptions) -> None:
        pipeline = self._pipeline
        pipeline.adopt(pipe)
        self._speedups.forget_pipeline()
        self.limits.max_batch_size = 1
        self.ready = Ready(
            pipeline.signature,
            "exclusive",
            "until a first request has served as the example",
            self.revision,
            weight_bytes(pipeline.modules),
            shares_threads=self.device.type == "cpu",
            takes_lora=pipeline.takes_lora,
            schemas=pipeline.schemas,
            makes=pipeline.makes,
        )
        with self._default_adapter():
            self._warm_up = WarmUp(options, pipeline, self._speedups, self._adopt)
        self.model, self._options = pipe, options

    @contextmanager
    def _default_adapter(self) -> Iterator[None]:
        """For the warm-up's runs."""
        chosen = self._pipeline.default_lora = self._loras.select(None)
        self._loras.acquire(chosen)
        try:
            yield
        finally:
            self._loras.release(chosen)

    def _swap(self, name: str, warmup: Any) -> dict[str, str]:
        options = structs.replace(self._options, warmup=warmup)
        try:
            pipe = rebuilt(self._first_pipe, name)
            self._pipeline.adopt(pipe)
            check_names([*options.defaults, *(options.inputs or ())], self._pipeline.signature)
            self._serve(pipe, options)
        except Exception as error:
            self._pipeline.restore()
            self._serve(self.model, self._options)
            if isinstance(error, ConfigError | InvalidRequest):
                raise InvalidRequest(f"{name} cannot serve this stage: {error}") from error
            raise
        return {"mode": self.ready.mode, "reason": self.ready.reason}

    def _load_again(self) -> Modules:
        pipe = self._load()
        if (first := self._loras.first) and first.changes_model:
            lora.read(pipe, first, lambda _: None)
        return {name: getattr(pipe, name) for name in self._pipeline.components}

    def _let_go(self) -> None:
        self._speedups.forget_prompts()
        if self._speedups.offload:
            self._speedups.offload.suspend()

    def _take_up(self) -> None:
        if self._speedups.offload:
            self._speedups.offload.resume()
        self._pipeline.settle()

    def _adopt(self, verdict: Verdict) -> None:
        self.limits.rows_per_step = verdict.rows
        self.limits.max_batch_size = (
            1 if verdict.mode == "exclusive" else self._options.max_batch_size
        )
        self.ready = structs.replace(self.ready, mode=verdict.mode, reason=verdict.reason)
        log.info("mode %s: %s", verdict.mode, verdict.reason)

    def open(self, job: Job[Painting]) -> None:
        given = job.params | job.inputs
        check_names(given, self._pipeline.signature)  # it may have waited through a swap
        self._options.check_values(given, self._pipeline.signature)
        arguments = self._pipeline.arguments(given)
        wishes = self._pipeline.wishes(given)
        if job.outlet is None:
            wishes = structs.replace(wishes, preview_every=None)
        traced = needs_tracing(self._pipeline, wishes)
        chosen = self._loras.select(wishes.lora)
        if self._warm_up.wanted and not self._open_jobs:
            try:
                with self._default_adapter():
                    self._warm_up.run(arguments)
            except ConfigError:
                raise
            except Exception:  # the request's own run reports it
                log.info("this request cannot be the warm-up example", exc_info=True)
        ledger = Ledger()
        runs = [
            TracedRun(self._pipeline, arguments, seed, ledger, wishes)
            if traced
            else Run(self._pipeline, arguments, seed, ledger)
            for seed in range(given["seed"], given["seed"] + wishes.n)
        ]
        for run in runs:
            run.lora = chosen
        job.state, job.adapters = Painting(runs, wishes, chosen), frozenset(dict(chosen))
        job.settled_params = {k: v for k, v in self._pipeline.defaults.items() if k not in given}
        self._open_jobs += 1

    def step(self, jobs: list[Job[Painting]]) -> None:
        runs = [run for job in jobs for run in job.state.next_runs]
        if not runs:
            self._start(jobs[0])
        elif len(jobs) > 1:
            advance_together(runs)
        else:
            self._advance_own(runs)
        for job in jobs:
            try:
                self._settle(job)
            except Exception as error:
                job.error = error

    def mark(self, job: Job[Painting]) -> int:
        return sum(run.forwards for run in job.state.runs)

    def _advance_own(self, runs: list[Run]) -> None:
        """One request's outputs may still fit one at a time."""
        with suppress(Exception):
            advance_together(runs)
            return
        for run in runs:
            run.advance()

    def _start(self, job: Job[Painting]) -> None:
        """Starts as many of the job's runs as one forward has rows for."""
        if not job.state.acquired:
            self._loras.acquire(job.state.lora)
            job.state.acquired = True
        rows = 0.0
        for run in job.state.runs:
            if run.over or run.call:
                continue
            run.exclusive = self.ready.mode == "exclusive"
            run.on_progress = (lambda: self._report(job)) if job.outlet else None
            run.advance()
            if run.call is None or self.ready.mode != "merged":
                return
            rows += run.call.weight
            if rows + run.call.weight > self.limits.rows_per_step:
                return

    def _report(self, job: Job[Painting]) -> None:
        runs = job.state.runs
        step = sum(run.step for run in runs) // len(runs)
        if job.outlet and step != job.state.reported:
            job.state.reported = step
            # What follows may be long: a whole call, or the decoder.
            job.outlet.emit(Progress(step, runs[0].total), at_once=True)
            every = job.state.wishes.preview_every
            if every and step % every == 0 and step < runs[0].total and not job.outlet.full:
                self._preview(job, job.outlet, step)

    def _preview(self, job: Job[Painting], outlet: Outlet, step: int) -> None:
        traced = (run for run in job.state.runs if isinstance(run, TracedRun))
        try:
            images = [image for run in traced for image in run.previews()]
        except Exception as error:  # the picture itself may still come
            job.state.wishes = structs.replace(job.state.wishes, preview_every=None)
            job.warnings.append(f"previews stopped: {type(error).__name__}: {error}")
        else:
            outlet.emit(Preview(images, step=step), paced=True, at_once=True)

    def _settle(self, job: Job[Painting]) -> None:
        """Gives the job its error, its output or its next need."""
        runs = job.state.runs
        for run in runs:
            if isinstance(run.failure, ValueError) and not run.forwards:
                raise InvalidRequest(str(run.failure))  # from the pipeline's own input checks
            if isinstance(run.failure, _MISUSES) and not run.forwards:
                usual = {"prompt", "seed", *self._options.defaults}
                if own := ", ".join(sorted({*job.params, *job.inputs} - usual)):
                    problem = f"{type(run.failure).__name__}: {run.failure}"
                    raise InvalidRequest(f"the pipeline could not start with {own}: {problem}")
            if run.failure:
                raise run.failure
        parked = [(run, run.call) for run in runs if run.call]
        if parked:
            # Those at an encoder catch up, and those at the decoder leave, before the next step.
            lead, call = min(parked, key=lambda each: each[1].denoiser.part == "denoiser")
            key = call.key if self.ready.mode == "merged" else None
            alike = [run for run, other in parked if key is not None and other.key == key]
            fit = self.limits.rows_per_step / call.weight
            job.state.next_runs = [run for i, run in enumerate(alike, 1) if i <= fit] or [lead]
            count, minor = len(job.state.next_runs), call.denoiser.part != "denoiser"
            later = sum(not run.over for run in runs) - count
            steps_left = 0 if minor else lead.total - lead.step + lead.total * later // count
            job.need = Need(key, call.weight * count, steps_left, minor)
            unstarted = any(not run.over and not run.call for run in runs)
            first_step = key is not None and not minor and lead.forwards == 1
            if unstarted and first_step and len(parked) + 1 <= fit:  # an encoder took fewer
                job.state.next_runs, job.need = [], ALONE
        elif all(run.over for run in runs):
            job.output = gather(runs, job.state.wishes, job.params | job.inputs, job.warnings)
            job.output["weight_version"] = self._weights.version
            job.seconds, job.counts = runs[0].ledger.seconds(), dict(runs[0].ledger.counts)
        else:
            job.state.next_runs, job.need = [], ALONE

    def close(self, job: Job[Painting]) -> None:
        self._open_jobs -= 1
        for run in job.state.runs:
            run.cancel()
        if job.state.acquired:
            self._loras.release(job.state.lora)
        if (size := self._options.batch_hint(job.inputs, job.params)) not in self._recent_sizes:
            self._recent_sizes.append(size)
            trim_heap()
