"""A step is one denoiser forward, shared by the requests whose parked calls can merge."""

import logging
from collections import deque
from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from msgspec import structs
from transformers import PreTrainedTokenizerBase

from ...stages.options.common import check_names
from ...stages.queue import spare_slots
from ...stages.types.diffusion import DiffusionOptions
from ...transport.errors import ConfigError, InvalidRequest
from ...transport.messages import Ready
from ..model.control.engine import ControlledEngine
from ..model.control.lora import Loras
from ..model.control.parameters import Modules
from ..model.engine import LOADING, weight_bytes
from ..runtime.device.memory import trim_heap
from ..runtime.engine import Job
from ..runtime.finite import NonFiniteOutput
from ..runtime.scheduler import Limits
from . import truncation
from .accelerate.speedups import Speedups
from .load import lora
from .load.pipeline import load_pipe
from .load.swap import rebuilt
from .output.gather import gather
from .output.tracing import TracedRun, needs_tracing
from .parallel.plan import Plan
from .pipeline import Pipeline
from .request import DiffusionRequest, report_progress
from .run import Run, advance_together
from .timings import Timings
from .warmup.example import WarmUp
from .warmup.guidance import Effects
from .warmup.trial import Verdict

__all__ = ["DiffusionEngine", "DiffusionRequest"]

log = logging.getLogger(__name__)
# How a pipeline trips over an argument that it does not check.
_MISUSES = (TypeError, LookupError, AttributeError, ArithmeticError)


class DiffusionEngine(ControlledEngine[DiffusionRequest]):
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
                truncation.watch(component)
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
        self._effects = Effects(pipeline)
        self._verdict: Verdict | None = None
        self.limits.max_batch_size, self.limits.spare = 1, 0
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
        if self._verdict:
            self._adopt(self._verdict)

    def _adopt(self, verdict: Verdict) -> None:
        self._verdict = verdict
        if self._pipeline.has_stateful_hooks:  # an extension may add them after the trial
            verdict = Verdict("exclusive", "its model has hooks that keep state between forwards")
        self.limits.rows_per_step = verdict.rows
        self.limits.max_batch_size = (
            1 if verdict.mode == "exclusive" else self._options.max_batch_size
        )
        self.limits.spare = spare_slots(self.limits.max_batch_size)
        if verdict.reason != self.ready.reason:
            self.ready = structs.replace(self.ready, mode=verdict.mode, reason=verdict.reason)
            log.info("mode %s: %s", verdict.mode, verdict.reason)

    def open(self, job: Job[DiffusionRequest]) -> None:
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
        ledger = Timings()
        runs = [
            TracedRun(self._pipeline, arguments, seed, ledger, wishes)
            if traced
            else Run(self._pipeline, arguments, seed, ledger)
            for seed in range(given["seed"], given["seed"] + wishes.n)
        ]
        for run in runs:
            run.lora, run.cache_salt = chosen, job.cache_salt
        job.state, job.adapters = DiffusionRequest(runs, wishes, chosen), frozenset(dict(chosen))
        job.settled_params = {k: v for k, v in self._pipeline.defaults.items() if k not in given}
        self._open_jobs += 1

    def step(self, jobs: list[Job[DiffusionRequest]]) -> None:
        runs = [run for job in jobs for run in job.state.next_runs]
        if not runs:
            self._start(jobs[0])
        elif len(jobs) > 1:
            advance_together(runs)
        else:
            jobs[0].state.step_alone()
        for job in jobs:
            try:
                self._settle(job)
            except Exception as error:
                job.error = error

    def mark(self, job: Job[DiffusionRequest]) -> int:
        return sum(run.forwards for run in job.state.runs)

    def _start(self, job: Job[DiffusionRequest]) -> None:
        painting = job.state
        if not painting.acquired:
            self._loras.acquire(painting.lora)
            painting.acquired = True
            self._check_effects(job)
        on_progress = partial(report_progress, job) if job.outlet else None
        painting.start(self.ready.mode, self.limits.rows_per_step, on_progress)

    def _check_effects(self, job: Job[DiffusionRequest]) -> None:
        """Refuses guidance that would be ignored, unless the stage's own config gives it."""
        warmup = self._options.warmup
        configured = {*self._options.defaults, *(warmup if isinstance(warmup, dict) else ())}
        for name in self._effects.ignored(job.state.runs[0].arguments):
            problem = (
                f"{name}: has no effect, because {type(self.model).__name__} does not use it with "
                "this model and these arguments"
            )
            if name not in configured:
                raise InvalidRequest(f"{problem}. Leave it out, or turn guidance on")
            job.warnings.append(problem)

    def _settle(self, job: Job[DiffusionRequest]) -> None:
        """Gives the job its error, its output or its next need."""
        painting, runs = job.state, job.state.runs
        for run in runs:
            if run.failure and not run.forwards:
                self._check_start(job, run.failure)
            if run.failure:
                raise run.failure
        if (need := painting.plan_step(self.ready.mode, self.limits.rows_per_step)) is not None:
            job.need = need
        else:
            job.output = gather(runs, painting.wishes, job.params | job.inputs, job.warnings)
            job.output["weight_version"] = self._weights.version
            job.seconds, job.counts = runs[0].ledger.seconds(), dict(runs[0].ledger.counts)

    def _check_start(self, job: Job[DiffusionRequest], failure: Exception) -> None:
        """A failure before the first forward may be the request's fault."""
        settled: dict[str, Any] = self._pipeline.defaults | job.params | job.inputs
        strength, steps = settled.get("strength"), settled.get("num_inference_steps")
        if isinstance(strength, int | float) and steps and 0 <= strength * steps < 1:
            raise InvalidRequest(
                f"strength: {strength} of {steps} steps leaves no step to take; raise `strength` "
                "or `num_inference_steps`"
            )
        if isinstance(failure, ValueError):
            raise InvalidRequest(str(failure))  # from the pipeline's own input checks
        usual = {"prompt", "seed", *self._options.defaults}
        own = ", ".join(sorted({*job.params, *job.inputs} - usual))
        if own and isinstance(failure, _MISUSES) and not isinstance(failure, NonFiniteOutput):
            problem = f"{type(failure).__name__}: {failure}"
            raise InvalidRequest(f"the pipeline could not start with {own}: {problem}")

    def close(self, job: Job[DiffusionRequest]) -> None:
        self._open_jobs -= 1
        for run in job.state.runs:
            run.cancel()
        if job.state.acquired:
            self._loras.release(job.state.lora)
        if (size := self._options.batch_hint(job.inputs, job.params)) not in self._recent_sizes:
            self._recent_sizes.append(size)
            trim_heap()
