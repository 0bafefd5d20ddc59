"""Runs an example before the first request, to compile, calibrate, and choose the stage's mode."""

import logging
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from ....stages.options.common import check_names
from ....stages.types.diffusion import DiffusionOptions
from ....transport.errors import ConfigError
from ...ranks.process_group import agreed
from ..accelerate.speedups import Speedups
from ..merge import Call
from ..pipeline import Pipeline
from .batch_size import measure_rows
from .trial import Verdict, choose_mode, shortened, solo, try_coders

log = logging.getLogger(__name__)

# An encoder or decoder merges only if it is this quick and gains this much. A slower one fills the
# device by itself, so merging it would only add to the peak memory.
_QUICK_CODER_S = 0.1
_CODER_GAIN = 1.2


@dataclass
class WarmUp:
    """Warms a pipeline up on the configured example, or on a guessed one, when it is created.

    Many pipelines need inputs that cannot be guessed. `wanted` then stays true, and the engine
    passes a request to `run` as the example. The verdict goes to `set_mode`."""

    options: DiffusionOptions
    pipeline: Pipeline
    speedups: Speedups
    set_mode: Callable[[Verdict], None]

    def __post_init__(self) -> None:
        options = self.options
        obstacles = {
            "step_execution is off": not options.step_execution,
            "none of its components takes a timestep": not self.pipeline.denoisers,
            "max_batch_size is 1": options.max_batch_size == 1,
        }
        self._obstacle = next((why for why, holds in obstacles.items() if holds), None)
        if self._obstacle:
            self.set_mode(Verdict("exclusive", self._obstacle))

        given = options.warmup
        example = options.defaults | ({"prompt": given} if isinstance(given, str) else given or {})
        if given is None and "prompt" in self.pipeline.signature.names:
            example.setdefault("prompt", "night sky")
        sped_up = options.cache or options.compile or options.attention or options.offload
        self.wanted = bool(given is not None or not self._obstacle or sped_up or self.speedups.plan)
        try:
            if self.wanted:
                check_names(example, self.pipeline.signature)
                self.run(self.pipeline.arguments(example))
        except ConfigError:
            raise
        except Exception as error:
            if given is not None:
                raise ConfigError(f"warmup: {error}") from error
            if options.parallel.cfg > 1:
                raise ConfigError(
                    "parallel.cfg: needs a `warmup` example, to see whether the guidance branches "
                    f"share a forward; a guess gave {error!r}"
                ) from error
            log.info("the first request will be the warm-up example: a guess gave %r", error)

    def run(self, example: dict[str, Any]) -> None:
        """Warm up on these arguments of the pipeline. Raises if the pipeline refuses them."""
        short, first = shortened(self.pipeline, example)
        self.speedups.calibrate(example, first)
        verdict = None if self._obstacle else choose_mode(self.pipeline, short, first)
        merges = verdict is not None and verdict.mode == "merged"
        calls = plan.check(first, merges) if (plan := self.speedups.plan) else []
        if verdict and merges:
            rows = self._rows_per_step([c for c in calls if c.denoiser.checked] or [*verdict.calls])
            self._merge_coders(short, rows)
            verdict = Verdict("merged", f"{verdict.reason}; up to {rows} rows a step", rows)
        if verdict:
            self.set_mode(verdict)
        self.speedups.forget_prompts()
        self.wanted = False

    def _rows_per_step(self, calls: list[Call]) -> int:
        """Return the configured limit or else measure one, given a call to each denoiser."""
        for call in calls if self.options.compile else ():
            for requests in (1, 2, 3):  # After these, torch has compiled for any batch size.
                call.denoiser.merged([call] * requests)
        if self.options.rows_per_step:
            return self.options.rows_per_step
        for call in calls:  # A larger picture than the example's counts as more rows.
            call.denoiser.unit = call.row_size
        least = plan.least_rows if (plan := self.speedups.plan) else 1
        return max(
            least, measure_rows(calls[-1], self.pipeline.device, self.options.max_batch_size)
        )

    def _merge_coders(self, example: dict[str, Any], rows: int) -> None:
        """Let runs park at the encoders and decoders for which merging is correct and pays."""
        seconds = solo(self.pipeline, example).ledger.seconds()
        quick = [
            each for each in self.speedups.coders if agreed(seconds[each.part]) < _QUICK_CODER_S
        ]
        for call in try_coders(self.pipeline, example, quick) if quick else ():
            own = measure_rows(call, self.pipeline.device, self.options.max_batch_size, _CODER_GAIN)
            call.denoiser.parks = own > call.rows
            call.denoiser.unit = own * call.row_size / rows  # So `own` rows fill a step.
