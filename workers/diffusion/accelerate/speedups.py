"""Applies a stage's options for speed and memory to its pipeline."""

import logging
from collections.abc import Callable
from typing import Any

from ....stages.types.diffusion import DiffusionOptions
from ....transport.errors import ConfigError
from ..cache.install import StepCache
from ..parallel.plan import Plan
from ..pipeline import Pipeline
from ..run import Run, intercept
from .attention import Attention
from .compiling import compile_denoiser
from .offload import Offload
from .prompt_cache import PromptCache

log = logging.getLogger(__name__)


class Speedups:
    """Holds what the options put on a pipeline. Each wraps those before it, so the order matters.

    `methods` are the RPCs that the options add to the stage. `coders` are the text encoders and
    decoders whose calls the warm-up may try to merge."""

    def __init__(
        self, options: DiffusionOptions, pipeline: Pipeline, plan: Plan | None = None
    ) -> None:
        self.plan = plan
        self.methods: dict[str, Callable[..., Any]] = {}
        self.offload: Offload | None = None
        self._cache: StepCache | None = None
        self._prompts = PromptCache(int(options.prompt_cache_memory or 0))
        layerwise = options.offload == "layerwise"
        if not pipeline.denoisers and (options.compile or layerwise):
            option = "compile" if options.compile else "offload"
            raise ConfigError(f"{option}: none of this pipeline's components takes a timestep")
        if options.attention:
            attention = Attention(options.attention, pipeline)
            pipeline.scopes.append(attention.scope)
            pipeline.step_key = attention.is_exempt
        if options.cache:
            assert not isinstance(options.cache, str)
            self._cache = StepCache(options.cache, pipeline.denoisers)
            pipeline.scopes.append(self._cache.scope)
            if magnitudes := self._cache.magnitudes:
                self.methods["mag_ratios"] = lambda: magnitudes.ratios
        for model in pipeline.denoisers.values() if options.compile else ():
            compile_denoiser(model, whole=options.compile == "whole")
        if options.offload:
            if not layerwise and len(pipeline.components) < 2:
                raise ConfigError("offload: this pipeline has one model, which would never leave")
            self.offload = Offload(pipeline, layerwise=layerwise, pin=options.pin_memory)
        if options.prompt_cache_memory:
            if not pipeline.text_encoders:
                raise ConfigError("prompt_cache_memory: this pipeline has no text encoder")
            for encoder in pipeline.text_encoders.values():
                self._prompts.attach(encoder)
            self.methods["prompt_cache_bytes"] = lambda: self._prompts.bytes
        self._components = intercept(pipeline)
        for component in self._components:
            component.steady = bool(options.cache)
        roles = ["decoder"] if options.prompt_cache_memory else ["decoder", "text_encoder"]
        # With offload none may park: a run may use a component's weights right after calling it.
        self.coders = [c for c in self._components if c.part in roles and not options.offload]
        pipeline.settle()
        if plan:
            self.spread(plan, pipeline)

    def spread(self, plan: Plan, pipeline: Pipeline) -> None:
        self.plan = plan
        plan.intercept(pipeline, [c for c in self._components if c.part == "denoiser"])

    def calibrate(self, example: dict[str, Any], short: Run) -> None:
        """Check and calibrate the step cache. `short` is a finished run of `example`, cut short."""
        if self._cache and not short.ledger.counts["blocks_run"]:
            raise ConfigError(
                "cache: would do nothing: this pipeline calls no cached module, or neither names "
                "its forwards nor counts its steps with `progress_bar`"
            )
        if self._cache and (magnitudes := self._cache.magnitudes) and magnitudes.ratios is None:
            magnitudes.calibrate(Run(short.pipeline, example, 0))
            log.info("calibrated MagCache; to skip this, set mag_ratios: %s", magnitudes.ratios)

    def forget_pipeline(self) -> None:
        """Drop what the warm-up learnt, as another pipeline may call the components differently."""
        for component in self._components:
            component.forget()

    def forget_prompts(self) -> None:
        self._prompts.clear()
