"""The function stage's options and output."""

import os
from pathlib import Path
from typing import Any, ClassVar, Self

from msgspec import Struct, structs

from ..transport.errors import ConfigError
from .options import Count, StageOptions


class FunctionOutput(Struct, frozen=True):
    value: Any


class FunctionOptions(StageOptions, frozen=True, kw_only=True, tag="function"):
    output_type: ClassVar[type[Struct]] = FunctionOutput

    call: str
    init_kwargs: dict[str, Any] = {}
    batched: bool = False
    max_batch_size: Count = 64

    @property
    def subject(self) -> str:
        return self.call

    def resolved(self, folder: Path) -> Self:
        source, _, name = self.call.rpartition(":")
        if not _dotted(name) or not (source.endswith(".py") or _dotted(source)):
            raise ConfigError(f"call: {self.call!r} is not ./file.py:name or package.module:name")
        if not source.endswith(".py"):
            return self
        path = folder / os.path.expanduser(source)
        if not os.path.isfile(path):
            raise ConfigError(f"call: there is no file {path}")
        return structs.replace(self, call=f"{path.resolve()}:{name}")


def _dotted(name: str) -> bool:
    return all(part.isidentifier() for part in name.split("."))
