"""The diffusion stage's options, parameters and output."""

import math
from collections.abc import Hashable, Mapping
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal, Self

import msgspec
from msgspec import Meta, Struct, structs
from PIL import Image

from ...transport.errors import ConfigError, InvalidRequest
from ...transport.messages import Signature
from ...transport.values import media
from ...transport.values.blocks import IMAGE
from ...transport.values.references import ValueReference
from ..options.common import Count, Seed, Size, size_in_bytes
from ..options.convert import convert, plain
from ..options.parallel import DiffusionParallel, Ranked
from .diffusion_acceleration import AttentionOptions, Cache, CacheName
from .diffusion_loading import LoadingOptions

MAX_PROMPT_CHARACTERS = 50_000
DEFAULT_FPS = 16
_SIZES = ("height", "width", "num_frames", "max_sequence_length")


class Wishes(Struct, frozen=True):
    """Our own parameters. Where a pipeline has an argument of the same name, it gets that."""

    seed: Seed | None = None
    """Output `i` is drawn with `torch.Generator("cpu").manual_seed(seed + i)`. Default: the
    request's."""
    n: Annotated[int, Meta(ge=1, le=256)] = 1
    """Outputs to make. Each equals the stock pipeline's for its seed, within 1 of 255 in float32 on
    a CPU."""
    fps: Annotated[float, Meta(ge=0.01, le=1000)] | None = None
    """A video's frame rate. It changes no frame. Default: the pipeline's `frame_rate`, else 16."""
    preview_every: Count | None = None
    """Stream a [preview](diffusion.md#previews) every so many steps."""
    return_latents: bool | None = None
    """Also give what `output_type: latent` would give in place of the media. Default: `false`."""
    return_trajectory_latents: bool | None = None
    """Also give each output's [trajectory](diffusion.md#trajectories). Default: `false`."""
    return_trajectory_decoded: bool | None = None
    """Also give the trajectory, with each of its latents decoded. Default: `false`."""
    sde_noise_level: Annotated[float, Meta(gt=0, le=10)] | None = None
    """Sample a flow-matching model stochastically; 0.7 is usual."""
    lora: Any = None  # checked by `scales`
    """An [adapter's](control.md#lora) name, or a mapping from names to scales."""


class _Common(Wishes, frozen=True):
    """With those that mean the same in every pipeline that has them."""

    num_inference_steps: Count | None = None
    height: Count | None = None
    width: Count | None = None
    max_sequence_length: Count | None = None


class Trajectory(Struct, frozen=True):
    """One output's way from noise. Step i, at `timesteps[i]`, led from `latents[i]` to the next."""

    latents: Any
    timesteps: Any
    sigmas: Any = None  # one for each of `latents`
    log_probs: Any = None
    decoded: list[Any] | None = None


class DiffusionOutput(Struct, frozen=True):
    """`seeds` has one entry for each image, or else each video or audio clip."""

    images: list[Any]
    seeds: list[int]
    audio: list[Any] | None = None
    video: list[Any] | None = None
    fps: float | None = None
    sample_rate: int | None = None
    latents: list[Any] | None = None
    trajectories: list[Trajectory] | None = None
    nsfw_content_detected: list[bool] | None = None
    extra: dict[str, list[Any]] | None = None
    weight_version: int | str = 0
    prompt: str | None = None  # as the pipeline was given it

    def mp4(self, index: int = 0) -> bytes:
        """A video as a file's content, with its sound if the model made one."""
        if not self.video or self.fps is None:
            raise ValueError("this output has no decoded video")
        if self.audio and self.sample_rate:
            sound = self.audio[index]
            return media.mp4(self.video[index], self.fps, audio=sound, sample_rate=self.sample_rate)
        return media.mp4(self.video[index], self.fps)

    def wav(self, index: int = 0) -> bytes:
        """An audio clip as a file's content."""
        if not self.audio or self.sample_rate is None:
            raise ValueError("this output has no decoded audio of a known sample rate")
        return media.wav(self.audio[index], self.sample_rate)


class DiffusionOptions(Ranked, LoadingOptions, frozen=True, kw_only=True, tag="diffusion"):
    output_type: ClassVar[type[Struct]] = DiffusionOutput
    engine: ClassVar[str] = "omnistage.workers.diffusion.engine:DiffusionEngine"

    step_execution: bool = True
    """Requests share denoising steps. False runs whole calls, one at a time, and an abort then
    waits for the call."""
    warmup: str | dict[str, Any] | None = None
    """An example request: a prompt, or a mapping of arguments. If the default cannot run, the first
    request is the example. Default: `defaults` and a short prompt."""
    rows_per_step: Count | None = None
    """The most rows in one merged forward, of any size; classifier-free guidance often takes two an
    image. A measured cap is for the example's size: a picture of twice the area counts double.
    Default: measured."""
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
    """Spreads a replica over several ranks."""

    def resolved(self, folder: Path) -> Self:
        self.parallel.check(self)
        if self.rows_per_step and (not self.step_execution or self.max_batch_size == 1):
            raise ConfigError(
                "rows_per_step: has no effect with `step_execution: false` or `max_batch_size: 1`"
            )
        cache = self.cache
        if isinstance(cache, str):
            cache = msgspec.convert({"type": cache}, Cache)
        for group in (cache, self.attention):
            if group is not None:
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
            fields = fields | {"trajectories": [Trajectory(**parts) for parts in each]}
        return DiffusionOutput(**fields)

    def batch_hint(self, inputs: Mapping[str, Any], params: Mapping[str, Any]) -> Hashable:
        given = {**params, **inputs}
        sizes = [plain(given.get(name)) for name in _SIZES]
        return (
            *(size if isinstance(size, int | float) else None for size in sizes),
            str(given.get("lora")),
            *(value.size for value in inputs.values() if isinstance(value, Image.Image)),
            *(
                v.shape
                for v in inputs.values()
                if isinstance(v, ValueReference) and v.code == IMAGE
            ),
        )

    def check_values(self, arguments: Mapping[str, Any], signature: Signature | None) -> None:
        common = {k: v for k, v in arguments.items() if k in _Common.__struct_fields__}
        convert(common, _Common, InvalidRequest)
        for name, value in arguments.items():
            value = plain(value)
            wrong = isinstance(value, str) or (
                isinstance(value, float) and not math.isfinite(value)
            )
            if wrong and signature and name in signature.numbers:
                raise InvalidRequest(f"{name}: expected a number, got {value!r}")
            if isinstance(value, str) and len(value) > MAX_PROMPT_CHARACTERS:
                raise InvalidRequest(
                    f"{name}: {len(value)} characters, over the limit of {MAX_PROMPT_CHARACTERS}"
                )
