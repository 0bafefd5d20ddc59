"""A step is one denoiser forward, shared by the requests whose parked calls can merge."""

import logging
from collections import deque
from collections.abc import Hashable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from msgspec import structs
from PIL import Image
from transformers import PreTrainedTokenizerBase

from ...stages.diffusion import DiffusionOptions
from ...stages.options import check_names
from ...transport.errors import ConfigError, InvalidRequest
from ...transport.messages import Progress, Ready
from ..engine import ALONE, Job
from ..memory import trim_heap
from ..model import ModelEngine, weight_bytes
from ..scheduler import Limits, Need
from . import cuts
from .loading import load_pipe
from .pipeline import Pipeline, media
from .run import Run, advance_together, intercept
from .trial import Verdict, choose_mode, measure_rows, shortened

log = logging.getLogger(__name__)


@dataclass
class Painting:
    """Each of a request's `n` outputs is a call of its own, so that its seed alone recreates it."""

    runs: list[Run]
    next_runs: list[Run] = field(default_factory=list)  # parked, and in the job's next step
    reported: int = 0


class DiffusionEngine(ModelEngine[Painting]):
    def __init__(self, options: DiffusionOptions, threads: int) -> None:
        super().__init__(options, threads)
        self._options = options
        pipe = load_pipe(options, self.dtype, self.device, self.load_kwargs)
        self._pipeline = Pipeline(pipe, self.device)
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
        self._open_jobs = 0
        self._recent_sizes: deque[Hashable] = deque(maxlen=16)
        if not options.step_execution:
            self._adopt(Verdict("exclusive", "step_execution is off"))
        elif not intercept(self._pipeline):
            self._adopt(Verdict("exclusive", "none of its components takes a timestep"))
        elif options.max_batch_size == 1:
            self._adopt(Verdict("exclusive", "max_batch_size is 1"))
        else:
            self._undecided = True
        self._warm_up()

    def _warm_up(self) -> None:
        given = self._options.warmup
        example = self._options.defaults | (
            {"prompt": given} if isinstance(given, str) else given or {}
        )
        if given is None and "prompt" in self._pipeline.signature.names:
            example.setdefault("prompt", "night sky")
        try:
            if given is not None or self._undecided:
                check_names(example, self._pipeline.signature)
                self._try(self._pipeline.arguments(example))
        except Exception as error:
            if given is not None:
                raise ConfigError(f"warmup: {error}") from error
            log.info("the first request will be the warm-up example: a guess gave %r", error)

    def _try(self, example: dict[str, Any]) -> None:
        example, first = shortened(self._pipeline, example)
        if self._undecided:
            verdict = choose_mode(self._pipeline, example, first)
            if verdict.mode == "merged":
                self.limits.rows_per_step = self._options.rows_per_step or measure_rows(
                    self._pipeline, example, self._options.max_batch_size
                )
                rows = f"; up to {self.limits.rows_per_step} rows a step"
                verdict = verdict._replace(reason=verdict.reason + rows)
            self._adopt(verdict)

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
        if self._undecided and not self._open_jobs:
            try:
                self._try(arguments)
            except Exception:  # the request's own run reports it
                log.info("this request cannot be the warm-up example", exc_info=True)
        seeds = range(given["seed"], given["seed"] + given.get("n", 1))
        job.state = Painting([Run(self._pipeline, arguments, seed) for seed in seeds])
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
        rows = 0
        for run in job.state.runs:
            if run.over:
                continue
            run.exclusive = self.ready.mode == "exclusive"
            run.on_progress = (lambda: self._report(job)) if job.outlet else None
            run.advance()
            if run.call is None or self.ready.mode != "merged":
                return
            rows += run.call.rows
            if rows + run.call.rows > self.limits.rows_per_step:
                return

    def _report(self, job: Job[Painting]) -> None:
        runs = job.state.runs
        step = sum(run.step for run in runs) // len(runs)
        if job.outlet and step != job.state.reported:
            job.state.reported = step
            # What follows may be long: a whole call, or the decoder.
            job.outlet.emit(Progress(step, runs[0].total), at_once=True)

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
            job.need = Need(key, call.rows * len(job.state.next_runs), steps_left)
        elif all(run.over for run in runs):
            job.output = self._output(job)
        else:
            job.state.next_runs, job.need = [], ALONE

    def _output(self, job: Job[Painting]) -> dict[str, Any]:
        output: dict[str, list[Any]] = {"images": [], "seeds": []}
        for run in job.state.runs:
            made = media(run.result)
            for kind, items in made.items():
                output.setdefault(kind, []).extend(items)
            output["seeds"] += [run.seed] * len(next(iter(made.values())))
            job.warnings += [
                text for text in dict.fromkeys(cuts.warnings_of(run)) if text not in job.warnings
            ]
        if output["images"] and isinstance(image := output["images"][0], Image.Image):
            given = job.params | job.inputs
            for side in ("width", "height"):
                if given.get(side) not in (None, size := getattr(image, side)):
                    job.warnings.append(f"{side} {given[side]} became {size}")
        return output

    def close(self, job: Job[Painting]) -> None:
        self._open_jobs -= 1
        for run in job.state.runs:
            run.cancel()
        if (size := self._options.batch_hint(job.inputs, job.params)) not in self._recent_sizes:
            self._recent_sizes.append(size)
            trim_heap()


load = DiffusionEngine
