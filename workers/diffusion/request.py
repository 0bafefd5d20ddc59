"""Schedules one request's runs: which start, which take the next step, and how far they are."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field

from msgspec import structs

from ...stages.types.diffusion import OwnParams
from ...transport.messages import Preview, Progress
from ..runtime.engine import ALONE, Job
from ..runtime.scheduler import Need
from .output.tracing import TracedRun
from .run import Run, advance_together
from .slices import BETWEEN_SLICES


@dataclass
class DiffusionRequest:
    """The engine's state for one request.

    Each of the request's `n` outputs is a run of its own, so that its seed alone recreates it."""

    runs: list[Run]
    params: OwnParams
    lora_acquired: bool = False  # Whether it holds the adapters that all of its runs use.
    # The parked runs that take the request's next step. Empty if that step starts runs instead.
    next_runs: list[Run] = field(default_factory=list)
    reported_step: int = 0

    def start(self, merges: bool, most_rows: float, on_progress: Callable[[], None] | None) -> None:
        """Start as many runs as one forward has rows for."""
        rows = 0.0
        for run in self.runs:
            if run.over or run.call:
                continue
            run.on_progress = on_progress
            run.advance()
            if run.call is None or not merges or run.call.key is BETWEEN_SLICES:
                return
            rows += run.call.weight
            if rows + run.call.weight > most_rows:
                return

    def step_alone(self) -> None:
        """Take a step with no other request. Runs that fail together may still fit one by one."""
        with suppress(Exception):
            advance_together(self.next_runs)
            return
        for run in self.next_runs:
            run.advance()

    def plan_step(self, merges: bool, most_rows: float) -> Need | None:
        """Pick `next_runs` and return what their step needs, or None once all runs are over."""
        self.next_runs = []
        live = [run for run in self.runs if not run.over]
        parked = [(run, run.call) for run in live if run.call]
        if not parked:
            return ALONE if live else None
        # Runs at an encoder catch up, and runs at the decoder leave, before the next denoiser step.
        lead, call = min(parked, key=lambda each: each[1].model.part == "denoiser")
        if call.key is BETWEEN_SLICES:
            self.next_runs = [lead]
            return Need(BETWEEN_SLICES, rows=0, minor=True, yields=True)
        key = call.key if merges else None
        minor, fit = call.model.part != "denoiser", most_rows / call.weight
        at_first_step = key is not None and not minor and lead.forwards == 1
        if at_first_step and len(parked) < len(live) and len(parked) + 1 <= fit:
            return ALONE  # The denoiser has room for more runs than the encoder had, so start more.
        alike = [run for run, other in parked if key is not None and other.key == key]
        self.next_runs = [run for i, run in enumerate(alike, 1) if i <= fit] or [lead]
        count = len(self.next_runs)
        steps_left = lead.total - lead.step + lead.total * (len(live) - count) // count
        return Need(key, call.weight * count, 0 if minor else steps_left, minor)


def report_progress(job: Job[DiffusionRequest]) -> None:
    """Stream the mean step of the request's runs when it changes, and a preview when one is due."""
    request, runs = job.state, job.state.runs
    step = sum(run.step for run in runs) // len(runs)
    if not job.outlet or step == request.reported_step:
        return
    request.reported_step = step
    # The event is sent at once because what follows may be long: a whole call, or the decoder.
    job.outlet.emit(Progress(step, runs[0].total), at_once=True)
    every = request.params.preview_every
    if every and step % every == 0 and step < runs[0].total and not job.outlet.full:
        try:
            images = [im for run in runs if isinstance(run, TracedRun) for im in run.previews()]
        except Exception as error:  # The final picture may still succeed.
            request.params = structs.replace(request.params, preview_every=None)
            job.warnings.append(f"previews stopped: {type(error).__name__}: {error}")
        else:
            job.outlet.emit(Preview(images, step=step), paced=True, at_once=True)
