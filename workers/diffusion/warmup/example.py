"""Runs an example before the first request, to compile, calibrate, and choose the stage's mode."""

import logging
from typing import Any

from ....stages.options.common import check_names
from ....stages.types.diffusion import DiffusionOptions
from ....transport.errors import ConfigError
from ...ranks.process_group import agreed
from ...runtime.device.memory import free_cached_memory, is_out_of_memory
from ..accelerate.speedups import Speedups
from ..merge import Call
from ..pipeline import Pipeline
from .batch_size import measure_rows
from .trial import choose_mode, shortened, try_auxiliaries
from .verdict import Verdict

log = logging.getLogger(__name__)

# An auxiliary model (a text encoder or a decoder) merges only if it is this quick and gains this
# much. A slower one fills the device by itself, so merging it would only add to the peak memory.
_QUICK_AUXILIARY_S = 0.1
_AUXILIARY_GAIN = 1.2
_NO_EXAMPLE = "until a first request has served as the example"


class WarmUp:
    """Warms a pipeline up on the configured example, or on a guessed one, when it is created.

    Many pipelines need inputs that cannot be guessed, and a trial may be stopped by an error. Then
    `wanted` stays true, and the engine calls `offer` with each request that finds it idle."""

    def __init__(self, options: DiffusionOptions, pipeline: Pipeline, speedups: Speedups) -> None:
        self.options, self.pipeline, self.speedups = options, pipeline, speedups
        obstacles = {
            "step_execution is off": not options.step_execution,
            "none of its components takes a timestep": not pipeline.denoisers,
            "max_batch_size is 1": options.max_batch_size == 1,
        }
        self._obstacle = next((why for why, holds in obstacles.items() if holds), None)
        self._verdict = Verdict("exclusive", self._obstacle or _NO_EXAMPLE)
        self._example: dict[str, Any] | None = None  # That of the last trial.
        self._attempts = 0
        self._offers_to_skip = 0

        given = options.warmup
        example = options.defaults | ({"prompt": given} if isinstance(given, str) else given or {})
        if given is None and "prompt" in pipeline.signature.names:
            example.setdefault("prompt", "night sky")
        sped_up = options.cache or options.compile or options.attention or options.offload
        self.wanted = bool(given is not None or not self._obstacle or sped_up or speedups.plan)
        try:
            if self.wanted:
                check_names(example, pipeline.signature)
                self._run(pipeline.arguments(example))
        except ConfigError:
            raise
        except Exception as error:
            if given is not None and is_out_of_memory(error):
                raise
            if given is not None:
                raise ConfigError(f"warmup: {error}") from error
            if options.parallel.cfg > 1:
                raise ConfigError(
                    "parallel.cfg: needs a `warmup` example, to see whether the guidance branches "
                    f"share a forward; a guess gave {error!r}"
                ) from error
            log.info("the first request will be the warm-up example: a guess gave %r", error)

    @property
    def verdict(self) -> Verdict:
        """The mode to run in. Its reason includes what real batches have shown since the trial."""
        return self._verdict.amended(m for m in self.pipeline.shared if m.part == "denoiser")

    def offer(self, example: dict[str, Any]) -> None:
        """Warm up on a request's arguments, or repeat the last trial if that is due."""
        self._offers_to_skip -= 1
        if self._offers_to_skip >= 0:
            return
        try:
            self._run(example if self._example is None else self._example)
        except ConfigError:
            raise
        except Exception:  # The request's own run reports the error.
            log.info("this request cannot be the warm-up example", exc_info=True)

    def _run(self, example: dict[str, Any]) -> None:
        """Warm up on these arguments of the pipeline. Raises if the pipeline refuses them."""
        short, first = shortened(self.pipeline, example)
        self.speedups.calibrate(example, first)
        verdict = self._verdict if self._obstacle else choose_mode(self.pipeline, short, first)
        calls = plan.check(first, bool(verdict.calls)) if (plan := self.speedups.plan) else []
        if verdict.calls:
            calls = [c for c in calls if c.model.checked] or [*verdict.calls]
            for call in calls:
                self.speedups.skip_autograd(call.model)
            rows = self._rows_per_step(calls)
            self._merge_auxiliaries(short, rows, verdict.calls[0].run.timings.seconds())
            reason = f"{verdict.reason}; up to {rows} rows a step"
            if rows < 2 * calls[-1].rows:
                reason += ", which is one request like the example"
            verdict = verdict._replace(reason=reason, rows=rows)
        self.speedups.prompts.clear()
        if self.pipeline.device.type != "cpu":  # torch would keep the trial's peak for good.
            free_cached_memory()
        self._verdict, self._example = verdict, example
        # An error may never go away, so each further trial waits four times as long as the last.
        self.wanted, self._offers_to_skip = not self.verdict.final, 4**self._attempts - 1
        self._attempts += 1

    def _rows_per_step(self, calls: list[Call]) -> int:
        """Return the configured limit or else measure one, given a call to each denoiser."""
        for call in calls if self.options.compile else ():
            for requests in (1, 2, 3):  # After these, torch has compiled for any batch size.
                call.model.merged([call] * requests)
        if self.options.rows_per_step:
            return self.options.rows_per_step
        for call in calls:  # A larger picture than the example's counts as more rows.
            call.model.unit = call.row_size
        measured = measure_rows(calls[-1], self.pipeline.device, self.options)
        return max(measured, self.options.parallel.grid["rows"])  # Fewer would leave ranks idle.

    def _merge_auxiliaries(self, example: Any, rows: int, seconds: dict[str, float]) -> None:
        """Let runs park at the encoders and decoders for which merging is correct and pays."""
        candidates = self.speedups.auxiliaries
        quick = [each for each in candidates if agreed(seconds[each.part]) < _QUICK_AUXILIARY_S]
        for call in try_auxiliaries(self.pipeline, example, quick) if quick else ():
            own = measure_rows(call, self.pipeline.device, self.options, _AUXILIARY_GAIN)
            call.model.parks = own > call.rows
            call.model.unit = own * call.row_size / rows  # So `own` rows fill a step.
