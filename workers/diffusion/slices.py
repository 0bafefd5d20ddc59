"""Cuts a long call to a VAE or a vocoder into slices, between which other requests take steps.

Decoding a video can take as long as many steps. So once a slice's time is up, the run parks before
its model's next layer. A slice lasts as long as the step before it did, so that the decode and the
other requests each get about half of the device.
"""

import math
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any
from weakref import WeakSet

import torch

from ..model.parking import ParkedCall, park
from .merge import Call, SharedModel
from .pipeline import Pipeline
from .timings import timing

_SHORTEST_SLICE_S = 0.05
BETWEEN_SLICES = "between slices"  # The batch key of every run that is parked in this way.


@dataclass
class _Unfinished:
    """A run's call to a model, which may take several slices."""

    model: SharedModel
    idle: list[dict[str, Any]]  # The attributes that the model's layers had before the call.
    slice_ends: float


class Slicer:
    """Puts a hook on each layer of a pipeline's VAEs and vocoder, at which their calls may park."""

    def __init__(self, pipeline: Pipeline) -> None:
        self._pipeline = pipeline
        self._calls: dict[Any, _Unfinished] = {}  # By run, the oldest first.
        self._parked_at = -math.inf
        self.stepping: WeakSet[Any] = WeakSet()  # The runs that have taken a denoising step.
        names = {model.name for model in pipeline.shared if model.part == "decoder"}
        for name in names:
            for layer in pipeline.components[name].modules():
                if any(weight.ndim > 1 for weight in layer.parameters(recurse=False)):
                    layer.register_forward_pre_hook(lambda *_: self._park_if_due())

    @contextmanager
    def slicing(self, run: Any, model: SharedModel) -> Iterator[None]:
        """Surround a call that `run` makes alone."""
        # Requests that arrive together all encode before any steps, so that they share each step.
        delays_steps = model.part == "encoder" and any(not each.over for each in self.stepping)
        if not (model.part == "decoder" or delays_steps) or run in self._calls:
            yield
            return
        idle = self._pipeline.state.attributes(self._pipeline.components[model.name])
        self._calls[run] = _Unfinished(model, idle, self._now() + self._slice_seconds(0))
        try:
            yield
        finally:
            del self._calls[run]

    def oldest(self, runs: list[Any]) -> Any:
        """Return the run to go on with. The others wait, while they hold little memory."""
        return next(run for run in self._calls if run in runs)

    def _park_if_due(self) -> None:
        run: Any = ParkedCall.current()
        if not (call := self._calls.get(run)) or (now := self._now()) < call.slice_ends:
            return
        if not run.may_park():
            return
        pipeline, self._parked_at = self._pipeline, now
        run.call = Call(call.model, {}, 0, run, key=BETWEEN_SLICES)
        with (
            timing(call.model.part, pipeline.device, [run.timings], sign=-1),
            pipeline.state.set_aside(pipeline.components[call.model.name], call.idle),
        ):
            park()
        now = self._now()
        call.slice_ends = now + self._slice_seconds(now - self._parked_at)

    def _slice_seconds(self, step_seconds: float) -> float:
        return max(_SHORTEST_SLICE_S, step_seconds)

    def _now(self) -> float:
        if self._pipeline.device.type != "cpu":  # Or the whole call would be queued in one slice.
            torch.accelerator.synchronize()
        return time.perf_counter()
