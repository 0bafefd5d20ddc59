"""One request's runs: which of them start, which take the next step, and how far they have got."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field

from msgspec import structs

from ...stages.types.diffusion import Wishes
from ...transport.messages import Preview, Progress
from ..model.control.lora import Selection
from ..runtime.engine import ALONE, Job
from ..runtime.outlet import Outlet
from ..runtime.scheduler import Need
from .output.tracing import TracedRun
from .run import Run, advance_together


@dataclass
class DiffusionRequest:
    """Each of a request's `n` outputs is a call of its own, so that its seed alone recreates it."""

    runs: list[Run]
    wishes: Wishes
    lora: Selection
    acquired: bool = False
    next_runs: list[Run] = field(default_factory=list)  # parked, and in the job's next step
    reported: int = 0

    def start(self, mode: str, most_rows: float, on_progress: Callable[[], None] | None) -> None:
        """Starts as many of its runs as one forward has rows for."""
        rows = 0.0
        for run in self.runs:
            if run.over or run.call:
                continue
            run.exclusive, run.on_progress = mode == "exclusive", on_progress
            run.advance()
            if run.call is None or mode != "merged":
                return
            rows += run.call.weight
            if rows + run.call.weight > most_rows:
                return

    def step_alone(self) -> None:
        """If its runs fail together, they may still fit one at a time."""
        with suppress(Exception):
            advance_together(self.next_runs)
            return
        for run in self.next_runs:
            run.advance()

    def plan_step(self, mode: str, most_rows: float) -> Need | None:
        """Picks `next_runs`, which is empty for a step that starts runs. None once all are over."""
        runs = self.runs
        parked = [(run, run.call) for run in runs if run.call]
        if not parked:
            self.next_runs = []
            return None if all(run.over for run in runs) else ALONE
        # Those at an encoder catch up, and those at the decoder leave, before the next step.
        lead, call = min(parked, key=lambda each: each[1].denoiser.part == "denoiser")
        key = call.key if mode == "merged" else None
        minor, fit = call.denoiser.part != "denoiser", most_rows / call.weight
        unstarted = any(not run.over and not run.call for run in runs)
        first_step = key is not None and not minor and lead.forwards == 1
        if unstarted and first_step and len(parked) + 1 <= fit:  # an encoder took fewer
            self.next_runs = []
            return ALONE
        alike = [run for run, other in parked if key is not None and other.key == key]
        self.next_runs = [run for i, run in enumerate(alike, 1) if i <= fit] or [lead]
        count = len(self.next_runs)
        later = sum(not run.over for run in runs) - count
        steps_left = 0 if minor else lead.total - lead.step + lead.total * later // count
        return Need(key, call.weight * count, steps_left, minor)


def report_progress(job: Job[DiffusionRequest]) -> None:
    runs = job.state.runs
    step = sum(run.step for run in runs) // len(runs)
    if job.outlet and step != job.state.reported:
        job.state.reported = step
        # What follows may be long: a whole call, or the decoder.
        job.outlet.emit(Progress(step, runs[0].total), at_once=True)
        every = job.state.wishes.preview_every
        if every and step % every == 0 and step < runs[0].total and not job.outlet.full:
            _preview(job, job.outlet, step)


def _preview(job: Job[DiffusionRequest], outlet: Outlet, step: int) -> None:
    traced = (run for run in job.state.runs if isinstance(run, TracedRun))
    try:
        images = [image for run in traced for image in run.previews()]
    except Exception as error:  # the picture itself may still come
        job.state.wishes = structs.replace(job.state.wishes, preview_every=None)
        job.warnings.append(f"previews stopped: {type(error).__name__}: {error}")
    else:
        outlet.emit(Preview(images, step=step), paced=True, at_once=True)
