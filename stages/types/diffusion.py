"""The `diffusion` stage type, which runs a diffusers pipeline.

`OwnParams` declares the parameters that omnistage adds to the pipeline's own, `DiffusionOutput`
the result, and `DiffusionOptions` the config keys and the checks. diffusion_loading.py and
diffusion_acceleration.py hold two groups of those keys. The engine is in workers/diffusion/.
"""

import math
from collections.abc import Hashable, Mapping
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal, Self

import msgspec
from msgspec import Meta, Struct, structs
from PIL import Image

from ...transport.errors import ConfigError, InvalidRequest
from ...transport.messages import Signature
from ...transport.values.blocks import IMAGE
from ...transport.values.references import ValueReference
from ..options.common import Count, Seed, Size, size_in_bytes
from ..options.convert import convert, plain
from ..options.outputs import MediaOutput
from ..options.parallel import DiffusionParallel, Ranked
from .diffusion_acceleration import AttentionOptions, Cache, CacheName
from .diffusion_loading import LoadingOptions

MAX_PROMPT_CHARACTERS = 50_000
DEFAULT_FPS = 16
_SIZES = ("height", "width", "num_frames", "max_sequence_length")


class OwnParams(Struct, frozen=True):
    """omnistage's own parameters. A pipeline with an argument of the same name gets the value."""

    seed: Seed | None = None
    """Output `i` is drawn with `torch.Generator("cpu").manual_seed(seed + i)`. Default: the
    request's."""
    n: Annotated[int, Meta(ge=1, le=256)] = 1
    """The number of outputs. Each equals the stock pipeline's for its seed, within 1 of 255 in
    float32 on a CPU."""
    fps: Annotated[float, Meta(ge=0.01, le=1000)] | None = None
    """A video's frame rate. It changes no frame. Default: the pipeline's `frame_rate`, else 16."""
    preview_every: Count | None = None
    """Stream a [preview](diffusion.md#previews) at this interval, in steps."""
    return_latents: bool | None = None
    """Also return the latents, as `output_type: latent` would, or else as the scheduler left them.
    Default: `false`."""
    return_trajectory_latents: bool | None = None
    """Also return each output's [trajectory](diffusion.md#trajectories). Default: `false`."""
    return_trajectory_decoded: bool | None = None
    """Also return the trajectory, with each of its latents decoded. Default: `false`."""
    sde_noise_level: Annotated[float, Meta(gt=0, le=10)] | None = None
    """Sample a flow-matching model stochastically; 0.7 is usual."""
    lora: Any = None  # checked by `scales`
    """An [adapter's](control.md#lora) name, or a mapping from names to scales."""
    scheduler: str | None = None
    """The name of a [scheduler](diffusion.md#schedulers) class of diffusers. Default: the
    stage's."""
    scheduler_config: dict[str, Any] | None = None
    """Changes to the scheduler's config, as in `{use_karras_sigmas: true}`."""
    guider: dict[str, Any] | None = None
    """The `class` and the settings of a [guider](diffusion.md#modular-pipelines), if the pipeline
    has one. Default: the pipeline's."""
    ip_adapter_scale: float | list[Any] | dict[str, Any] | None = None
    """The strength of `ip_adapter_image`, in any form that diffusers' `set_ip_adapter_scale`
    takes. Default: 1."""


class _Common(OwnParams, frozen=True):
    """Adds the arguments that mean the same in every pipeline, so that they are checked early."""

    num_inference_steps: Count | None = None
    height: Count | None = None
    width: Count | None = None
    max_sequence_length: Count | None = None


class Trajectory(Struct, frozen=True):
    """One output's denoising steps. Step i, at `timesteps[i]`, starts from `latents[i]`."""

    latents: Any
    timesteps: Any
    sigmas: Any = None  # one for each of `latents`
    log_probs: Any = None
    decoded: list[Any] | None = None


class DiffusionOutput(MediaOutput, frozen=True):
    """A diffusion stage's result: the media and their seeds, and what else was asked for."""

    latents: list[Any] | None = None
    trajectories: list[Trajectory] | None = None
    nsfw_content_detected: list[bool] | None = None
    extra: dict[str, list[Any]] | None = None
    weight_version: int | str = 0
    prompt: str | None = None  # as the pipeline was given it


class DiffusionOptions(Ranked, LoadingOptions, frozen=True, kw_only=True, tag="diffusion"):
    """The config of a diffusion stage."""

    output_type: ClassVar[type[Struct]] = DiffusionOutput
    engine: ClassVar[str] = "omnistage.workers.diffusion.engine:DiffusionEngine"
    takes_references: ClassVar[bool] = True
    code_options: ClassVar[tuple[str, ...]] = ("pipeline_class",)

    max_batch_size: Count = 32
    """Requests that a replica works on at once. `rows_per_step` says how many share a step."""
    step_execution: bool = True
    """Requests share denoising steps. False runs whole calls, one at a time, and an abort then
    waits for the call."""
    warmup: str | dict[str, Any] | None = None
    """An example request: a prompt, or a mapping of arguments. If the default cannot run, the first
    request is the example. Default: `defaults` and a short prompt."""
    rows_per_step: Count | None = None
    """The most rows in one merged forward; classifier-free guidance often takes two for each image.
    A value that you set counts rows of any size. A measured value is for the example's size, so a
    picture of twice the area counts double. Default: measured."""
    cache: Cache | CacheName | None = None
    """A step cache: a type's name, or a mapping with `type` and its options."""
    prompt_cache_memory: Size | None = None
    """Memory for [text encoders' outputs](acceleration.md#prompt-cache), on their device.
    Default: off."""
    compile: bool | Literal["whole"] = False
    """True [compiles](acceleration.md#compilation) each of the denoiser's repeated blocks, and
    `whole` its whole forward."""
    attention: AttentionOptions | None = None
    """The denoiser's attention backends."""
    offload: Literal["model", "layerwise"] | None = None
    """`model` keeps [one component at a time](acceleration.md#offload) on the GPU, or a denoiser
    with its ControlNet; the denoiser leaves whenever a request starts or ends. `layerwise` also
    brings the denoiser a block at a time, by diffusers' group offloading."""
    pin_memory: bool = True
    """With `offload`, keep the CPU's copy in pinned memory, which is quicker to send."""
    parallel: DiffusionParallel = DiffusionParallel()
    """Runs each replica on several ranks."""

    def resolved(self, folder: Path) -> Self:
        self.parallel.check(self)
        if self.rows_per_step and (not self.step_execution or self.max_batch_size == 1):
            raise ConfigError(
                "rows_per_step: has no effect with `step_execution: false` or `max_batch_size: 1`"
            )
        cache = self.cache
        if isinstance(cache, str):
            cache = msgspec.convert({"type": cache}, Cache)
        for group in filter(None, (cache, self.attention)):
            group.check()
        if self.compile == "whole" and (cache or self.offload == "layerwise"):
            raise ConfigError(
                "compile: `whole` leaves no room between blocks for a cache or for layer-wise "
                "offload; `true` compiles each block"
            )
        if self.offload is None and not self.pin_memory:
            raise ConfigError("pin_memory: has no effect without `offload`")
        if self.offload and "device_map" in self.load_kwargs:
            raise ConfigError("offload: load_kwargs.device_map places the weights already")
        memory = self.prompt_cache_memory
        memory = None if memory is None else size_in_bytes("prompt_cache_memory", memory)
        return structs.replace(super().resolved(folder), cache=cache, prompt_cache_memory=memory)

    def output(self, fields: dict[str, Any]) -> DiffusionOutput:
        if each := fields.get("trajectories"):
            fields = fields | {"trajectories": [Trajectory(**given) for given in each]}
        return DiffusionOutput(**fields)

    def batch_hint(self, inputs: Mapping[str, Any], params: Mapping[str, Any]) -> Hashable:
        """Route requests with the same sizes and adapters to the same replica."""
        given = {**params, **inputs}
        sizes = [plain(given.get(name)) for name in _SIZES]
        hint: list[Hashable] = [size if isinstance(size, int | float) else None for size in sizes]
        for value in inputs.values():
            if isinstance(value, Image.Image):
                hint.append(value.size)
            elif isinstance(value, ValueReference) and value.code == IMAGE:
                hint.append(value.shape)
        return str(given.get("lora")), *hint

    def check_values(self, arguments: Mapping[str, Any], signature: Signature | None) -> None:
        common = {k: v for k, v in arguments.items() if k in _Common.__struct_fields__}
        convert(common, _Common, InvalidRequest)
        for name, value in arguments.items():
            value = plain(value)
            not_finite = isinstance(value, float) and not math.isfinite(value)
            if (isinstance(value, str) or not_finite) and signature and name in signature.numbers:
                raise InvalidRequest(f"{name}: expected a number, got {value!r}")
            if isinstance(value, str) and len(value) > MAX_PROMPT_CHARACTERS:
                raise InvalidRequest(
                    f"{name}: {len(value)} characters, over the limit of {MAX_PROMPT_CHARACTERS}"
                )
