"""The diffusion stage's engine. A step is one forward, shared by requests whose calls can merge.

The warm-up gives the stage one of three modes. In `merged`, requests share forwards. In
`interleaved`, they take turns forward by forward. In `exclusive`, one whole call runs at a time.
"""

import logging
from collections import deque
from collections.abc import Hashable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from typing import Any

import torch
from msgspec import structs
from transformers import PreTrainedTokenizerBase

from ...stages.heap import trim_heap
from ...stages.options.common import check_names
from ...stages.types.diffusion import DiffusionOptions
from ...transport.calls import SwapPipeline
from ...transport.errors import ConfigError, InvalidRequest
from ..model.control.engine import ControlledEngine
from ..model.control.lora import Loras
from ..model.control.parameters import Modules
from ..model.engine import LOADING, weight_bytes
from ..runtime.engine import Job
from ..runtime.finite import NonFiniteOutput
from ..runtime.scheduler import Limits
from . import truncation
from .accelerate.speedups import Speedups
from .load.fit import fitting
from .load.lora import load_adapter, load_with_stock_loader
from .load.pipeline import load_pipe, with_pipeline_class
from .merge import Call
from .noise import allow_cpu_generators
from .output.gather import gather
from .output.tracing import TracedRun, needs_tracing
from .parallel.plan import SHARDING_MODES, Plan
from .pipeline import Pipeline
from .request import DiffusionRequest, report_progress
from .run import Run, advance_together
from .timings import Timings
from .warmup.example import WarmUp
from .warmup.guidance import GuidanceCheck
from .warmup.verdict import Verdict

log = logging.getLogger(__name__)
# What a pipeline raises when it trips over an argument that it does not check.
_MISUSES = (TypeError, LookupError, AttributeError, ArithmeticError)


def _each_rows_adapters(loras: Loras, calls: list[Call]) -> AbstractContextManager[None]:
    return loras.by_rows([(call.settings["lora"], call.rows) for call in calls])


class DiffusionEngine(ControlledEngine[DiffusionRequest]):
    """Loads a diffusers pipeline, warms it up, and advances its requests one forward at a time."""

    _loras: Loras

    def __init__(self, options: DiffusionOptions, threads: int) -> None:
        super().__init__(options, threads)
        if options.offload and self.device.type == "cpu":
            raise ConfigError("offload: needs an accelerator, and this stage runs on the CPU")
        if self.device.type != "cpu":
            allow_cpu_generators()
        loads_on_cpu = options.offload or SHARDING_MODES.intersection(options.parallel.modes)
        home = torch.device("cpu") if loads_on_cpu else self.device
        self._load = partial(load_pipe, options, self.dtype, home, self.load_kwargs)
        with LOADING:
            pipe = self._first_pipe = self.model = self._load()
        pipeline = self._pipeline = Pipeline(pipe, self.device)
        plan = Plan(options.parallel, pipeline) if options.rank_count > 1 else None
        loras = self._loras = Loras(options, pipeline.components, partial(load_adapter, pipe))
        pipeline.parks = options.step_execution
        pipeline.activate, pipeline.adapts = loras.activate, loras.layers.adapts
        pipeline.scopes.append(partial(_each_rows_adapters, loras))
        self._speedups = Speedups(options, pipeline, plan)
        self.methods = self._speedups.methods
        if self._speedups.offload:
            loras.rewiring = self._speedups.offload.pause
        for component in pipe.components.values():
            if isinstance(component, PreTrainedTokenizerBase):
                truncation.detect_in(component)
        self.limits = Limits(1)
        self._take_control(pipeline.components)
        self.controls = {**self.controls, SwapPipeline: self._swap}
        self._open_jobs = 0
        self._recent_sizes: deque[Hashable] = deque(maxlen=16)
        with fitting(lambda: pipeline.components, self.device):
            self._serve(pipe, options)

    def open(self, job: Job[DiffusionRequest]) -> None:
        """Check a request and create its runs. It may also serve as the warm-up example."""
        pipeline, given = self._pipeline, job.params | job.inputs
        check_names(given, pipeline.signature)  # The pipeline may have been swapped meanwhile.
        self._options.check_values(given, pipeline.signature)
        pipeline.ip_adapters.check_scale(given, self._options.defaults.get("ip_adapter_scale"))
        arguments, params = pipeline.arguments(given), pipeline.own_params(given)
        if job.outlet is None:
            params = structs.replace(params, preview_every=None)
        traced = needs_tracing(pipeline, arguments.get("scheduler", pipeline.scheduler), params)
        new_run = partial(TracedRun, wanted=params) if traced else Run
        chosen = self._loras.select(params.lora)
        if not self._open_jobs and self._warm_up.wanted:
            with self._default_adapter():
                self._warm_up.offer(arguments)
            self._apply_verdict()
        timings = Timings()
        seeds = range(given["seed"], given["seed"] + params.n)
        runs = [new_run(pipeline, arguments, seed, timings) for seed in seeds]
        for run in runs:
            run.lora, run.cache_salt, run.slicer = chosen, job.cache_salt, self._speedups.slicer
        job.state, job.adapters = DiffusionRequest(runs, params), frozenset(dict(chosen))
        job.settled_params = {k: v for k, v in pipeline.defaults.items() if k not in given}
        self._open_jobs += 1

    def step(self, jobs: list[Job[DiffusionRequest]]) -> None:
        """Take one forward for the jobs' parked runs, or else start a lone job's next runs."""
        runs = [run for job in jobs for run in job.state.next_runs]
        if not runs:
            self._start(jobs[0])
        elif len(jobs) > 1:
            advance_together(runs)
        else:
            jobs[0].state.step_alone()
        if self._findings != self._count_findings():  # A check of a merged forward has failed.
            self._apply_verdict()
        for job in jobs:
            try:
                self._after_step(job)
            except Exception as error:
                job.error = error

    def close(self, job: Job[DiffusionRequest]) -> None:
        self._open_jobs -= 1
        for run in job.state.runs:
            run.cancel()
        if job.state.lora_acquired:
            self._loras.release(job.state.runs[0].lora)
        # The heap's freed blocks seldom suit another picture size, so a new size trims them.
        if (size := self._options.batch_hint(job.inputs, job.params)) not in self._recent_sizes:
            self._recent_sizes.append(size)
            trim_heap()

    def mark(self, job: Job[DiffusionRequest]) -> int:
        return sum(run.forwards for run in job.state.runs)

    def _start(self, job: Job[DiffusionRequest]) -> None:
        """Start a request's next runs. Its first step also loads its adapters."""
        request = job.state
        if not request.lora_acquired:
            self._loras.acquire(request.runs[0].lora)
            request.lora_acquired = True
            self._check_guidance(job)
        on_progress = partial(report_progress, job) if job.outlet else None
        request.start(self._merges, self.limits.rows_per_step, on_progress)

    def _check_guidance(self, job: Job[DiffusionRequest]) -> None:
        """Refuse guidance that would be ignored. Only warn if the stage's own config gives it."""
        warmup = self._options.warmup
        configured = {*self._options.defaults, *(warmup if isinstance(warmup, dict) else ())}
        for name in self._guidance.ignored(job.state.runs[0].arguments):
            problem = (
                f"{name}: has no effect, because {type(self.model).__name__} does not use it with "
                "this model and these arguments"
            )
            if name not in configured:
                raise InvalidRequest(f"{problem}. Leave it out, or turn guidance on")
            job.warnings.append(problem)

    def _after_step(self, job: Job[DiffusionRequest]) -> None:
        """Give the job its next need or its output, or raise its error."""
        request, runs = job.state, job.state.runs
        for run in runs:
            if run.failure:
                raise run.failure if run.forwards else self._failure_to_start(job, run.failure)
        if (need := request.plan_step(self._merges, self.limits.rows_per_step)) is not None:
            job.need = need
        else:
            job.output = gather(runs, job.params | job.inputs, job.warnings)
            job.output["weight_version"] = self._weights.version
            job.seconds, job.counts = runs[0].timings.seconds(), dict(runs[0].timings.counts)

    def _failure_to_start(self, job: Job[DiffusionRequest], failure: Exception) -> Exception:
        """Return the error for a run that failed before its first forward."""
        settled: dict[str, Any] = self._pipeline.defaults | job.params | job.inputs
        strength, steps = settled.get("strength"), settled.get("num_inference_steps")
        if isinstance(strength, int | float) and steps and 0 <= strength * steps < 1:
            return InvalidRequest(
                f"strength: {strength} of {steps} steps leaves no step to take; raise `strength` "
                "or `num_inference_steps`"
            )
        if isinstance(failure, ValueError):  # This is what a pipeline's own input checks raise.
            return InvalidRequest(str(failure))
        usual = {"prompt", "seed", *self._options.defaults}
        own = ", ".join(sorted({*job.params, *job.inputs} - usual))
        if own and isinstance(failure, _MISUSES) and not isinstance(failure, NonFiniteOutput):
            problem = f"{type(failure).__name__}: {failure}"
            return InvalidRequest(f"the pipeline could not start with {own}: {problem}")
        return failure

    def _serve(self, pipe: Any, options: DiffusionOptions) -> None:
        """Start serving `pipe`: report what it takes, and warm it up if there is an example."""
        pipeline = self._pipeline
        pipeline.adopt(pipe)
        self._guidance = GuidanceCheck(pipeline)
        self._set_ready(
            pipeline.signature,
            "exclusive",
            weight_bytes=weight_bytes(pipeline.modules),
            takes_lora=pipeline.takes_lora,
            schemas=pipeline.schemas,
            makes=pipeline.makes,
        )
        with self._default_adapter():
            self._warm_up = WarmUp(options, pipeline, self._speedups)
        self.model, self._options = pipe, options
        self._apply_verdict()

    def _apply_verdict(self) -> None:
        """Apply the warm-up's verdict to the scheduler's limits, and report it."""
        verdict = self._warm_up.verdict
        if self._pipeline.state.has_stateful_hooks:  # An extension may add them after the warm-up.
            verdict = Verdict("exclusive", "its model has hooks that keep state between forwards")
        self._merges, self._findings = bool(verdict.calls), self._count_findings()
        self.limits.rows_per_step = verdict.rows
        self._set_batch_size(1 if verdict.mode == "exclusive" else self._options.max_batch_size)
        if verdict.reason != self.ready.reason:
            self.ready = structs.replace(self.ready, mode=verdict.mode, reason=verdict.reason)
            log.info("mode %s: %s", verdict.mode, verdict.reason)

    def _count_findings(self) -> int:
        return sum(len(m.refused) + len(m.layout.tied) for m in self._pipeline.shared)

    @contextmanager
    def _default_adapter(self) -> Iterator[None]:
        """Keep the stage's default adapter loaded for the warm-up's runs."""
        chosen = self._pipeline.default_lora = self._loras.select(None)
        self._loras.acquire(chosen)
        try:
            yield
        finally:
            self._loras.release(chosen)

    def _swap(self, call: SwapPipeline) -> dict[str, str]:
        """Serve another pipeline class on the same models, or else go on with the old one."""
        options = structs.replace(self._options, warmup=call.warmup)
        try:
            pipe = with_pipeline_class(self._first_pipe, call.pipeline_class)
            self._pipeline.adopt(pipe)
            check_names([*options.defaults, *(options.inputs or ())], self._pipeline.signature)
            self._serve(pipe, options)
        except Exception as error:
            self._pipeline.state.restore_dtypes()
            self._serve(self.model, self._options)
            if isinstance(error, ConfigError | InvalidRequest):
                problem = f"{call.pipeline_class} cannot serve this stage: {error}"
                raise InvalidRequest(problem) from error
            raise
        return {"mode": self.ready.mode, "reason": self.ready.reason}

    def _load_again(self) -> Modules:
        pipe = self._load()
        if (adapter := self._loras.startup_adapter) and adapter.changes_model:
            load_with_stock_loader(pipe, adapter)
        return {name: getattr(pipe, name) for name in self._pipeline.components}

    def _let_go(self) -> None:
        self._speedups.prompts.clear()
        if self._speedups.offload:
            self._speedups.offload.suspend()

    def _take_up(self) -> None:
        if self._speedups.offload:
            self._speedups.offload.resume()
        self._pipeline.settle()
        self._apply_verdict()
