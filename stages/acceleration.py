"""The diffusion stage's options for step caches and attention."""

import re
from dataclasses import dataclass
from typing import Annotated, Literal

from msgspec import Meta, Struct, field

from ..transport.errors import ConfigError
from .options import Count, Index

Positive = Annotated[float, Meta(gt=0)]
Selector = str | Index | list[Index]


@dataclass(frozen=True)
class Selection:
    """Steps or layers, counted from 0."""

    ranges: tuple[range, ...]

    def __contains__(self, index: int) -> bool:
        return any(index in each for each in self.ranges)


def selection(option: str, selector: Selector) -> Selection:
    """Reads "0-9,20", 3 or [0, 1]."""
    text = ",".join(map(str, selector)) if isinstance(selector, list) else str(selector)
    ranges = []
    for part in filter(str.strip, text.split(",")):
        match = re.fullmatch(r"\s*(\d{1,9})\s*(?:[-\u2013]\s*(\d{1,9})\s*)?", part)
        if match is None or int(match[2] or match[1]) < int(match[1]):
            raise ConfigError(f'{option}: {part.strip()!r} is no number or range, as in "0-9,20"')
        ranges.append(range(int(match[1]), int(match[2] or match[1]) + 1))
    return Selection(tuple(ranges))


class _Cache(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True, tag_field="type"):
    @property
    def type(self) -> str:
        return str(self.__struct_config__.tag)

    def check(self) -> None:
        """Raises a ConfigError for what types cannot express."""


class FirstBlockCache(_Cache, frozen=True, tag="first_block"):
    threshold: Positive = 0.05


class MagCache(_Cache, frozen=True, tag="mag"):
    threshold: Positive = 0.06
    max_skip_steps: Count = 3
    retention_ratio: Annotated[float, Meta(ge=0, lt=1)] = 0.2
    mag_ratios: Annotated[list[Positive], Meta(min_length=2)] | None = None


class TaylorSeerCache(_Cache, frozen=True, tag="taylorseer"):
    cache_interval: Annotated[int, Meta(ge=2)] = 5
    disable_cache_before_step: Count = 3
    disable_cache_after_step: Count | None = None
    max_order: Annotated[int, Meta(ge=0, le=8)] = 1
    taylor_factors_dtype: Literal["float32", "float16", "bfloat16"] | None = None
    cache_identifiers: list[str] | None = None
    skip_predict_identifiers: list[str] | None = None
    use_lite_mode: bool = False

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
    rel_l1_thresh: Positive = 0.2
    coefficients: Annotated[list[float], Meta(min_length=1)] = field(
        default_factory=lambda: [1.0, 0.0]
    )


class DBCache(_Cache, frozen=True, tag="db"):
    front_blocks: Count = 1
    back_blocks: Index = 0
    threshold: Positive = 0.08
    warmup_steps: Index = 4
    max_cached_steps: Count | None = None
    max_continuous_cached_steps: Count | None = None
    compute_steps: Selector = ""

    def check(self) -> None:
        selection("cache.compute_steps", self.compute_steps)


Cache = FirstBlockCache | MagCache | TaylorSeerCache | TeaCache | DBCache
CacheName = Literal["first_block", "mag", "taylorseer", "tea", "db"]


class AttentionOptions(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    self_backend: str | None = field(default=None, name="self")
    cross_backend: str | None = field(default=None, name="cross")
    skip_steps: Selector = ""
    skip_layers: Selector = ""

    def check(self) -> None:
        if self.self_backend is None and self.cross_backend is None:
            raise ConfigError("attention: has no effect without a backend for `self` or `cross`")
        selection("attention.skip_steps", self.skip_steps)
        selection("attention.skip_layers", self.skip_layers)
