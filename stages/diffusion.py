"""The diffusion stage's options, parameters and output."""

import math
from collections.abc import Hashable, Mapping
from pathlib import Path
from typing import Annotated, Any, ClassVar, Self

from msgspec import Meta, Struct
from PIL import Image

from ..transport.errors import ConfigError, InvalidRequest
from ..transport.messages import Signature
from .convert import convert, plain
from .loading import LoadingOptions
from .options import Count, Seed

MAX_PROMPT_CHARACTERS = 50_000
_SIZES = ("height", "width", "num_frames", "max_sequence_length")


class _Common(Struct):
    """Our two parameters, and those that mean the same in every pipeline that has them."""

    seed: Seed | None = None
    n: Annotated[int, Meta(ge=1, le=256)] = 1
    num_inference_steps: Count | None = None
    height: Count | None = None
    width: Count | None = None


class DiffusionOutput(Struct, frozen=True):
    """`seeds` has one entry for each image, or else each audio clip or video."""

    images: list[Any]
    seeds: list[int]
    audio: list[Any] | None = None
    video: list[Any] | None = None
    fps: float | None = None
    sample_rate: int | None = None


class DiffusionOptions(LoadingOptions, frozen=True, kw_only=True, tag="diffusion"):
    output_type: ClassVar[type[Struct]] = DiffusionOutput

    step_execution: bool = True
    warmup: str | dict[str, Any] | None = None
    rows_per_step: Count | None = None

    def resolved(self, folder: Path) -> Self:
        if self.rows_per_step and (not self.step_execution or self.max_batch_size == 1):
            raise ConfigError(
                "rows_per_step: has no effect with `step_execution: false` or `max_batch_size: 1`"
            )
        return super().resolved(folder)

    def batch_hint(self, inputs: Mapping[str, Any], params: Mapping[str, Any]) -> Hashable:
        given = {**params, **inputs}
        sizes = [plain(given.get(name)) for name in _SIZES]
        return (
            *(size if isinstance(size, int | float) else None for size in sizes),
            *(value.size for value in inputs.values() if isinstance(value, Image.Image)),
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
