"""The diffusion stage's options for step caches and attention backends.

A cache's class docstring and the strings under the fields are copied into docs/reference/config.md.
"""

import re
from dataclasses import dataclass
from typing import Annotated, Literal

from msgspec import Meta, Struct, field

from ...transport.errors import ConfigError
from ..options.common import Count, Index

Positive = Annotated[float, Meta(gt=0)]
Selector = str | Index | list[Index]


@dataclass(frozen=True)
class Selection:
    """A set of steps or layers, counted from 0."""

    ranges: tuple[range, ...]

    def __contains__(self, index: int) -> bool:
        return any(index in each for each in self.ranges)


def selection(option: str, selector: Selector) -> Selection:
    """Parse a selector such as "0-9,20", 3 or [0, 1]. `option` names it in an error."""
    text = ",".join(map(str, selector)) if isinstance(selector, list) else str(selector)
    ranges = []
    for part in filter(str.strip, text.split(",")):
        match = re.fullmatch(r"\s*(\d{1,9})\s*(?:[-\u2013]\s*(\d{1,9})\s*)?", part)
        if match is None or int(match[2] or match[1]) < int(match[1]):
            raise ConfigError(f'{option}: {part.strip()!r} is no number or range, as in "0-9,20"')
        ranges.append(range(int(match[1]), int(match[2] or match[1]) + 1))
    return Selection(tuple(ranges))


class _Cache(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True, tag_field="type"):
    """The base class of the step caches' options. A subclass's tag is its `type`."""

    @property
    def type(self) -> str:
        return str(self.__struct_config__.tag)

    def check(self) -> None:
        """Raise a ConfigError for a mistake that the fields' types cannot catch."""


class FirstBlockCache(_Cache, frozen=True, tag="first_block"):
    """Skips all later blocks when the first block's residual is close to that of the last full
    step."""

    threshold: Positive = 0.05
    """The relative change below which a step is skipped."""


class MagCache(_Cache, frozen=True, tag="mag"):
    """Skips all blocks while the error that calibrated magnitudes predict is small."""

    threshold: Positive = 0.06
    """The summed error up to which steps are skipped."""
    max_skip_steps: Count = 3
    """The most steps to skip in a row."""
    retention_ratio: Annotated[float, Meta(ge=0, lt=1)] = 0.2
    """The fraction of the steps, at the start, that always run."""
    mag_ratios: Annotated[list[Positive], Meta(min_length=2)] | None = None
    """Each step's magnitude ratio, stretched to a request's number of steps. Default: calibrated on
    `warmup`."""


class TaylorSeerCache(_Cache, frozen=True, tag="taylorseer"):
    """Skips attention layers at most steps, and extrapolates their outputs."""

    cache_interval: Annotated[int, Meta(ge=2)] = 5
    """Steps from one full forward to the next."""
    disable_cache_before_step: Count = 3
    """The steps before this one run in full."""
    disable_cache_after_step: Count | None = None
    """The steps from this one on run in full."""
    max_order: Annotated[int, Meta(ge=0, le=8)] = 1
    """The order of the Taylor series."""
    taylor_factors_dtype: Literal["float32", "float16", "bfloat16"] | None = None
    """The precision of the series' factors. Default: the model's."""
    cache_identifiers: list[str] | None = None
    """Regular expressions for the names of the modules to extrapolate."""
    skip_predict_identifiers: list[str] | None = None
    """Regular expressions for the names of the modules that give zeros at a skipped step."""
    use_lite_mode: bool = False
    """Skip every block, and extrapolate only the output projection."""

    def check(self) -> None:
        if (last := self.disable_cache_after_step) and last <= self.disable_cache_before_step:
            raise ConfigError("cache.disable_cache_after_step: leaves no step to cache")
        for name in ("cache_identifiers", "skip_predict_identifiers"):
            for pattern in getattr(self, name) or ():
                if self.use_lite_mode:
                    raise ConfigError(f"cache.{name}: has no effect with `use_lite_mode`")
                try:
                    re.compile(pattern)
                except re.error as error:
                    raise ConfigError(f"cache.{name}: {pattern!r}: {error}") from None


class TeaCache(_Cache, frozen=True, tag="tea"):
    """Skips all later blocks while the summed change of the first block's modulated input is
    small."""

    rel_l1_thresh: Positive = 0.2
    """The summed relative change below which a step is skipped."""
    coefficients: Annotated[list[float], Meta(min_length=1)] = field(
        default_factory=lambda: [1.0, 0.0]
    )
    """A polynomial, highest power first, that rescales each step's change."""


class DBCache(_Cache, frozen=True, tag="db"):
    """Skips the middle blocks when the front blocks' residual is close to that of the last full
    step."""

    front_blocks: Count = 1
    """The blocks at the front, which always run."""
    back_blocks: Index = 0
    """The blocks at the back, which always run."""
    threshold: Positive = 0.08
    """The relative change below which a step is skipped. With `.inf`, `compute_steps` is a
    fixed mask."""
    warmup_steps: Index = 4
    """The steps at the start, which run in full."""
    max_cached_steps: Count | None = None
    """The most steps to skip in all. Default: no limit."""
    max_continuous_cached_steps: Count | None = None
    """The most steps to skip in a row. Default: no limit."""
    compute_steps: Selector = ""
    """The steps that always run in full."""

    def check(self) -> None:
        selection("cache.compute_steps", self.compute_steps)


Cache = FirstBlockCache | MagCache | TaylorSeerCache | TeaCache | DBCache
CacheName = Literal["first_block", "mag", "taylorseer", "tea", "db"]


class AttentionOptions(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """The attention backends of the denoiser, and where they do not apply."""

    self_backend: str | None = field(default=None, name="self")
    """A backend of diffusers' for self-attention and joint attention: `native_flash`,
    `native_efficient`, `native_cudnn`, `native_math`, `flash`, `flash_3`, `xformers`, the
    low-precision `sage` and `sage_qk_int8_pv_fp8_cuda`, and others."""
    cross_backend: str | None = field(default=None, name="cross")
    """One of the same backends, for cross-attention."""
    skip_steps: Selector = ""
    """The steps that keep the default backend."""
    skip_layers: Selector = ""
    """The layers that keep the default backend, in the model's order. Self-attention and
    cross-attention layers are counted separately."""

    def check(self) -> None:
        if self.self_backend is None and self.cross_backend is None:
            raise ConfigError("attention: has no effect without a backend for `self` or `cross`")
        selection("attention.skip_steps", self.skip_steps)
        selection("attention.skip_layers", self.skip_layers)
