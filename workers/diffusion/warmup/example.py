"""Runs an example before the first request: to compile and calibrate, to find the pipeline's mode,
and to measure how much to merge."""

import logging
from collections.abc import Callable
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

# An encoder or decoder that takes longer fills the device by itself, and merging would only add
# to the peak memory; so would a smaller gain.
_QUICK_CODER_S = 0.1
_CODER_GAIN = 1.2


class WarmUp:
    """`wanted` stays true while no example has run: many pipelines need inputs nobody can guess."""

    def __init__(
        self,
        options: DiffusionOptions,
        pipeline: Pipeline,
        speedups: Speedups,
        adopt: Callable[[Verdict], None],
    ) -> None:
        self._options = options
        self._pipeline = pipeline
        self._speedups = speedups
        self._adopt = adopt
        obstacles = {
            "step_execution is off": not options.step_execution,
            "none of its components takes a timestep": not pipeline.denoisers,
            "max_batch_size is 1": options.max_batch_size == 1,
        }
        self._may_merge = not any(obstacles.values())
        if not self._may_merge:
            adopt(Verdict("exclusive", next(why for why, holds in obstacles.items() if holds)))

        given = options.warmup
        example = options.defaults | ({"prompt": given} if isinstance(given, str) else given or {})
        if given is None and "prompt" in pipeline.signature.names:
            example.setdefault("prompt", "night sky")
        sped_up = options.cache or options.compile or options.attention or options.offload
        self.wanted = bool(given is not None or self._may_merge or sped_up or speedups.plan)
        try:
            if self.wanted:
                check_names(example, pipeline.signature)
                self.run(pipeline.arguments(example))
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
        short, first = shortened(self._pipeline, example)
        self._speedups.calibrate(example, first)
        verdict = choose_mode(self._pipeline, short, first) if self._may_merge else None
        merges = verdict is not None and verdict.mode == "merged"
        calls = plan.check(first, merges) if (plan := self._speedups.plan) else []
        if verdict:
            if merges:
                rows = self._rows([c for c in calls if c.denoiser.checked] or [*verdict.calls])
                self._merge_coders(short, rows)
                verdict = Verdict("merged", f"{verdict.reason}; up to {rows} rows a step", rows)
            self._adopt(verdict)
        self._speedups.forget_prompts()
        self.wanted = False

    def _rows(self, calls: list[Call]) -> int:
        options = self._options
        for call in calls if options.compile else ():
            for requests in (1, 2, 3):
                call.denoiser.merged([call] * requests)
        if options.rows_per_step:
            return options.rows_per_step
        for call in calls:  # a larger picture than the example's counts as more rows
            call.denoiser.unit = call.row_size
        least = plan.least_rows if (plan := self._speedups.plan) else 1
        return max(least, measure_rows(calls[-1], self._pipeline.device, options.max_batch_size))

    def _merge_coders(self, example: dict[str, Any], rows: int) -> None:
        pipeline = self._pipeline
        seconds = solo(pipeline, example).ledger.seconds()
        quick = [
            each for each in self._speedups.coders if agreed(seconds[each.part]) < _QUICK_CODER_S
        ]
        for call in try_coders(pipeline, example, quick) if quick else ():
            own = measure_rows(call, pipeline.device, self._options.max_batch_size, _CODER_GAIN)
            call.denoiser.parks = own > call.rows
            call.denoiser.unit = own * call.row_size / rows
