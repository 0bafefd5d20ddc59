"""Applies a stage's options for speed and memory to its pipeline, innermost first."""

import logging
from collections.abc import Callable
from typing import Any

from ....stages.types.diffusion import DiffusionOptions
from ....transport.errors import ConfigError
from ..cache.install import StepCache
from ..cache.stock import Magnitudes
from ..intercept import intercept
from ..parallel.plan import Plan
from ..pipeline import Pipeline
from ..run import Run
from .attention import Attention
from .compiling import compile_denoisers
from .offload import Offload, offload
from .prompt_cache import PromptCache

log = logging.getLogger(__name__)


class Speedups:
    def __init__(self, options: DiffusionOptions, pipeline: Pipeline) -> None:
        self.plan: Plan | None = None
        self.methods: dict[str, Callable[..., Any]] = {}
        self._options = options
        self._magnitudes: Magnitudes | None = None
        self._prompts: PromptCache | None = None
        self.offload: Offload | None = None
        denoisers = pipeline.denoisers
        if options.attention:
            attention = Attention(options.attention, denoisers, pipeline.device)
            pipeline.scopes.append(attention.scope)
            pipeline.step_key = attention.is_exempt
        if options.cache:
            assert not isinstance(options.cache, str)
            cache = StepCache(options.cache, denoisers)
            pipeline.scopes.append(cache.scope)
            if (magnitudes := cache.magnitudes) is not None:
                self._magnitudes = magnitudes
                self.methods["mag_ratios"] = lambda: magnitudes.ratios
        if options.compile:
            compile_denoisers(denoisers, whole=options.compile == "whole")
        if options.offload:
            if options.offload == "layerwise" and not denoisers:
                raise ConfigError("offload: none of this pipeline's components takes a timestep")
            if options.offload == "model" and len(pipeline.components) < 2:
                raise ConfigError("offload: this pipeline has one model, which would never leave")
            layered = denoisers if options.offload == "layerwise" else {}
            self.offload = offload(
                pipeline.components, layered, pipeline.device, options.pin_memory
            )
        if options.prompt_cache_memory:
            if not pipeline.text_encoders:
                raise ConfigError("prompt_cache_memory: this pipeline has no text encoder")
            prompts = self._prompts = PromptCache(int(options.prompt_cache_memory))
            for encoder in pipeline.text_encoders.values():
                prompts.attach(encoder, pipeline.adapts)
            self.methods["prompt_cache_bytes"] = lambda: prompts.bytes
        self.coders = []  # those whose calls might merge too
        self._intercepted = intercept(pipeline)
        for each in self._intercepted:
            each.steady = bool(options.cache)
            wanted = each.part == "decoder" or (each.part == "text_encoder" and not self._prompts)
            if wanted and not options.offload:  # a run may use its parts right after the call
                self.coders.append(each)
        pipeline.settle()

    def spread(self, plan: Plan, pipeline: Pipeline) -> None:
        """Outermost: the denoisers' forwards go over the ranks."""
        self.plan = plan
        plan.intercept(pipeline, [each for each in self._intercepted if each.part == "denoiser"])

    def calibrate(self, example: dict[str, Any], short: Run) -> None:
        """`short` is a finished run of the example, with few steps."""
        if self._options.cache and not short.ledger.counts["blocks_run"]:
            raise ConfigError(
                "cache: would do nothing: this pipeline calls no cached module, or neither names "
                "its forwards nor counts its steps with `progress_bar`"
            )
        if self._magnitudes is not None and self._magnitudes.ratios is None:
            self._magnitudes.calibrate(Run(short.pipeline, example, 0))
            log.info(
                "calibrated MagCache; to skip this, set mag_ratios: %s", self._magnitudes.ratios
            )

    def forget_pipeline(self) -> None:
        """Another pipeline may call the same components in other ways."""
        for each in self._intercepted:
            each.forget()

    def forget_prompts(self) -> None:
        if self._prompts:
            self._prompts.clear()
