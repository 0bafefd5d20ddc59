"""A step is one denoiser forward, shared by the requests whose parked calls can merge."""

import logging
from collections import deque
from collections.abc import Hashable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import torch
from msgspec import structs
from transformers import PreTrainedTokenizerBase

from ...stages.diffusion import DiffusionOptions, Wishes
from ...stages.options import check_names
from ...transport.errors import ConfigError, InvalidRequest
from ...transport.messages import Preview, Progress, Ready
from ..engine import ALONE, Job
from ..memory import trim_heap
from ..model import ModelEngine, weight_bytes
from ..outlet import Outlet
from ..scheduler import Limits, Need
from . import cuts
from .ledger import Ledger
from .loading import load_pipe
from .merge import Call
from .outputs import gather
from .pipeline import Pipeline
from .rows import measure_rows
from .run import Run, advance_together
from .speedups import Speedups
from .tracing import TracedRun, needs_tracing
from .trial import Verdict, choose_mode, first_calls, shortened

log = logging.getLogger(__name__)


@dataclass
class Painting:
    """Each of a request's `n` outputs is a call of its own, so that its seed alone recreates it."""

    runs: list[Run]
    wishes: Wishes
    next_runs: list[Run] = field(default_factory=list)  # parked, and in the job's next step
    reported: int = 0


class DiffusionEngine(ModelEngine[Painting]):
    def __init__(self, options: DiffusionOptions, threads: int) -> None:
        super().__init__(options, threads)
        self._options = options
        if options.offload and self.device.type == "cpu":
            raise ConfigError("offload: needs an accelerator, and this stage runs on the CPU")
        home = torch.device("cpu") if options.offload else self.device
        pipe = load_pipe(options, self.dtype, home, self.load_kwargs)
        self._pipeline = Pipeline(pipe, self.device)
        self._pipeline.parks = options.step_execution
        self._speedups = Speedups(options, self._pipeline)
        self.methods = self._speedups.methods
        for component in pipe.components.values():
            if isinstance(component, PreTrainedTokenizerBase):
                cuts.watch(component)
        self.limits = Limits(1)
        self.ready = Ready(
            self._pipeline.signature,
            "exclusive",
            "until a first request has served as the example",
            self.revision,
            weight_bytes(self._pipeline.modules),
            shares_threads=self.device.type == "cpu",
        )
        self._undecided = False
        self._row_size = 0
        self._open_jobs = 0
        self._recent_sizes: deque[Hashable] = deque(maxlen=16)
        if not options.step_execution:
            self._adopt(Verdict("exclusive", "step_execution is off"))
        elif not self._pipeline.denoisers:
            self._adopt(Verdict("exclusive", "none of its components takes a timestep"))
        elif options.max_batch_size == 1:
            self._adopt(Verdict("exclusive", "max_batch_size is 1"))
        else:
            self._undecided = True
        self._warm_up()

    def _warm_up(self) -> None:
        options, given = self._options, self._options.warmup
        example = options.defaults | ({"prompt": given} if isinstance(given, str) else given or {})
        if given is None and "prompt" in self._pipeline.signature.names:
            example.setdefault("prompt", "night sky")
        sped_up = options.cache or options.compile or options.attention or options.offload
        self._untried = bool(given is not None or self._undecided or sped_up)
        try:
            if self._untried:
                check_names(example, self._pipeline.signature)
                self._try(self._pipeline.arguments(example))
        except ConfigError:
            raise
        except Exception as error:
            if given is not None:
                raise ConfigError(f"warmup: {error}") from error
            log.info("the first request will be the warm-up example: a guess gave %r", error)

    def _try(self, example: dict[str, Any]) -> None:
        options, pipeline = self._options, self._pipeline
        short, first = shortened(pipeline, example)
        self._speedups.calibrate(example, first)
        verdict = choose_mode(pipeline, short, first) if self._undecided else None
        if verdict and verdict.mode == "merged":
            calls = first_calls(pipeline, short)
            for call in calls if options.compile else ():
                for requests in (1, 2, 3):
                    call.denoiser.merged([call] * requests)
            if not (rows := options.rows_per_step):
                rows = measure_rows(calls[-1], self.device, options.max_batch_size)
                self._row_size = calls[-1].row_size
            self.limits.rows_per_step = rows
            verdict = verdict._replace(reason=f"{verdict.reason}; up to {rows} rows a step")
        if verdict:
            self._adopt(verdict)
        self._speedups.forget_examples()
        self._untried = False

    def _adopt(self, verdict: Verdict) -> None:
        self._undecided = False
        self.limits.max_batch_size = (
            1 if verdict.mode == "exclusive" else self._options.max_batch_size
        )
        self.ready = structs.replace(self.ready, mode=verdict.mode, reason=verdict.reason)
        log.info("mode %s: %s", *verdict)

    def open(self, job: Job[Painting]) -> None:
        given = job.params | job.inputs
        self._options.check_values(given, self._pipeline.signature)
        arguments = self._pipeline.arguments(given)
        wishes = self._pipeline.wishes(given)
        if job.outlet is None:
            wishes = structs.replace(wishes, preview_every=None)
        traced = needs_tracing(self._pipeline, wishes)
        if self._untried and not self._open_jobs:
            try:
                self._try(arguments)
            except Exception:  # the request's own run reports it
                log.info("this request cannot be the warm-up example", exc_info=True)
        ledger = Ledger()
        runs = [
            TracedRun(self._pipeline, arguments, seed, ledger, wishes)
            if traced
            else Run(self._pipeline, arguments, seed, ledger)
            for seed in range(given["seed"], given["seed"] + wishes.n)
        ]
        job.state = Painting(runs, wishes)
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

    def _advance_own(self, runs: list[Run]) -> None:
        """One request's outputs may still fit one at a time."""
        with suppress(Exception):
            advance_together(runs)
            return
        for run in runs:
            run.advance()

    def _start(self, job: Job[Painting]) -> None:
        """Starts as many of the job's runs as one forward has rows for."""
        rows = 0.0
        for run in job.state.runs:
            if run.over:
                continue
            run.exclusive = self.ready.mode == "exclusive"
            run.on_progress = (lambda: self._report(job)) if job.outlet else None
            run.advance()
            if run.call is None or self.ready.mode != "merged":
                return
            rows += self._rows(run.call)
            if rows + self._rows(run.call) > self.limits.rows_per_step:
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
            if run.failure:
                raise run.failure
        parked = [(run, run.call) for run in runs if run.call]
        if parked:
            lead, call = parked[0]
            key = call.key if self.ready.mode == "merged" else None
            alike = [run for run, other in parked if key is not None and other.key == key]
            job.state.next_runs = alike or [lead]
            unstarted = sum(not run.over for run in runs) - len(parked)
            steps_left = lead.total - lead.step + lead.total * unstarted // len(parked)
            job.need = Need(key, self._rows(call) * len(job.state.next_runs), steps_left)
        elif all(run.over for run in runs):
            job.output = gather(runs, job.state.wishes, job.params | job.inputs, job.warnings)
            job.seconds, job.counts = runs[0].ledger.seconds(), dict(runs[0].ledger.counts)
        else:
            job.state.next_runs, job.need = [], ALONE

    def _rows(self, call: Call) -> float:
        """A measured limit is in rows of the example's size; a larger picture counts for more."""
        return call.rows * (call.row_size / self._row_size if self._row_size else 1)

    def unpause(self, job: Job[Painting]) -> None:
        """It never paused: previews are dropped while their reader is behind."""

    def close(self, job: Job[Painting]) -> None:
        self._open_jobs -= 1
        for run in job.state.runs:
            run.cancel()
        if (size := self._options.batch_hint(job.inputs, job.params)) not in self._recent_sizes:
            self._recent_sizes.append(size)
            trim_heap()


load = DiffusionEngine
