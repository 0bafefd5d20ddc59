"""The function stage's options and output."""

import os
from collections.abc import Hashable, Mapping
from pathlib import Path
from typing import Any, ClassVar, Self

from msgspec import Struct, structs

from ..transport.errors import ConfigError
from .options import Count, Seconds, StageOptions


class FunctionOutput(Struct, frozen=True):
    value: Any


class FunctionOptions(StageOptions, frozen=True, kw_only=True, tag="function"):
    output_type: ClassVar[type[Struct]] = FunctionOutput

    call: str
    init_kwargs: dict[str, Any] = {}
    batched: bool = False
    batch_key: str | None = None
    max_batch_size: Count = 64
    stall_timeout: Seconds = 60

    @property
    def subject(self) -> str:
        return self.call

    def resolved(self, folder: Path) -> Self:
        if self.batch_key is not None and not self.batched:
            raise ConfigError("batch_key: has no effect without `batched: true`")
        return structs.replace(
            super().resolved(folder),
            call=_located("call", self.call, folder),
            batch_key=None
            if self.batch_key is None
            else _located("batch_key", self.batch_key, folder),
        )

    def batch_hint(self, inputs: Mapping[str, Any], params: Mapping[str, Any]) -> Hashable:
        if not self.batched:
            return None
        scalars = (item for item in params.items() if isinstance(item[1], str | int | float))
        return frozenset(inputs), frozenset(scalars)


def _located(option: str, call: str, folder: Path) -> str:
    source, _, name = call.rpartition(":")
    if not _dotted(name) or not (source.endswith(".py") or _dotted(source)):
        raise ConfigError(f"{option}: {call!r} is not ./file.py:name or package.module:name")
    if not source.endswith(".py"):
        return call
    path = folder / os.path.expanduser(source)
    if not os.path.isfile(path):
        raise ConfigError(f"{option}: there is no file {path}")
    return f"{path.resolve()}:{name}"


def _dotted(name: str) -> bool:
    return all(part.isidentifier() for part in name.split("."))
