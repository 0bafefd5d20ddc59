"""Applies a stage's options for speed and memory to its pipeline."""

import logging
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from ....stages.types.diffusion import DiffusionOptions
from ....transport.errors import ConfigError
from ...model.wrapping import wrap_method
from ..cache.install import install_cache
from ..merge import SharedModel
from ..parallel.plan import Plan
from ..pipeline import Pipeline
from ..run import Run, intercept
from ..slices import Slicer
from .attention import Attention
from .compiling import compile_denoiser
from .offload import Offload
from .prompt_cache import PromptCache

log = logging.getLogger(__name__)


class Speedups:
    """Holds what the options put on a pipeline. Each wraps those before it, so the order matters.

    `methods` are the RPCs that the options add to the stage. `auxiliaries` are the text encoders
    and decoders whose calls the warm-up may try to merge."""

    def __init__(self, options: DiffusionOptions, pipeline: Pipeline, plan: Plan | None) -> None:
        self.plan, self._pipeline = plan, pipeline
        self.methods: dict[str, Callable[..., Any]] = {}
        self.offload: Offload | None = None
        self.prompts = PromptCache(int(options.prompt_cache_memory or 0))
        self._cache = options.cache
        layerwise = options.offload == "layerwise"
        on_denoisers = {"compile": options.compile, "offload": layerwise, "cache": options.cache}
        for option, given in on_denoisers.items():
            if given and not pipeline.denoisers:
                raise ConfigError(f"{option}: none of this pipeline's components takes a timestep")
        if options.attention:
            attention = Attention(options.attention, pipeline)
            pipeline.scopes.append(attention.scope)
            pipeline.step_key = attention.is_exempt
        self._magnitudes = install_cache(options.cache, pipeline) if options.cache else None
        if magnitudes := self._magnitudes:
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
                wrap_method(encoder, "forward", partial(self.prompts.call, encoder))
            self.methods["prompt_cache_bytes"] = lambda: self.prompts.bytes
        intercept(pipeline)
        for model in pipeline.shared:
            model.steady = bool(options.cache)
            model.mixes = not (options.cache or options.compile or plan)
        # A step would evict an offloaded VAE, and ranks would each end a slice at another layer.
        self.slicer = None if options.offload or plan else Slicer(pipeline)
        parts = ["decoder"] if options.prompt_cache_memory else ["decoder", "text_encoder"]
        # With offload none may park: a run may use a component's weights right after calling it.
        self.auxiliaries = [m for m in pipeline.shared if m.part in parts and not options.offload]
        pipeline.settle()
        if plan:
            plan.intercept()

    def skip_autograd(self, denoiser: SharedModel) -> None:
        """Run a denoiser in inference mode, which saves some microseconds in every operation.

        Tensors that are made in that mode cannot be changed outside it. So the denoiser must be
        one whose forwards merge, which shows that the pipeline reads nothing but their outputs."""
        weights = self._pipeline.components[denoiser.name].parameters()
        plain = all(type(weight) is torch.nn.Parameter for weight in weights)
        denoiser.infers = plain and denoiser.mixes and not (self.offload or denoiser.has_records)

    def calibrate(self, example: dict[str, Any], short: Run) -> None:
        """Check and calibrate the step cache. `short` is a finished run of `example`, cut short."""
        if self._cache and not short.timings.counts["blocks_run"]:
            raise ConfigError(
                "cache: would do nothing: this pipeline calls no cached module, or neither names "
                "its forwards nor counts its steps with `progress_bar`"
            )
        if (magnitudes := self._magnitudes) and magnitudes.ratios is None:
            magnitudes.measure_ratios(Run(short.pipeline, example, 0))
            log.info("calibrated MagCache; to skip this, set mag_ratios: %s", magnitudes.ratios)
