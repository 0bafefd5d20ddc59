"""The options that every stage takes, and those that every model stage takes."""

import os
import re
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal, Self

from msgspec import Meta, Struct, structs

from ..transport.errors import ConfigError, InvalidRequest, unknown
from ..transport.messages import Signature

MAX_SEED = 2**63 - 1
HUB_ID = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")

Count = Annotated[int, Meta(ge=1, le=2**31)]
Seconds = Annotated[float, Meta(gt=0, le=1e8)]
Seed = Annotated[int, Meta(ge=0, le=MAX_SEED)]


class StageOptions(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True, tag_field="type"):
    output_type: ClassVar[type[Struct]]
    seeded: ClassVar[bool] = False

    inputs: dict[str, str | list[str]] | None = None
    defaults: dict[str, Any] = {}
    optional: bool = False
    replicas: Annotated[int, Meta(ge=1, le=256)] = 1
    max_batch_size: Count = 16
    env: dict[str, str | int | float] = {}
    threads: Annotated[int, Meta(ge=1, le=4096)] | None = None
    init_timeout: Seconds = 600
    step_timeout: Seconds | None = None
    retries: Annotated[int, Meta(ge=0)] = 2

    @property
    def type(self) -> str:
        return str(self.__struct_config__.tag)

    @property
    def subject(self) -> str:
        """What the stage runs: its model or its function."""
        raise NotImplementedError

    def resolved(self, folder: Path) -> Self:
        """Checked, and with paths made absolute. A ConfigError starts with the option's name."""
        raise NotImplementedError

    def signature(self) -> Signature | None:
        """The arguments that the stage takes, if that is known before it loads."""
        return None

    def check_values(self, arguments: Mapping[str, Any], signature: Signature | None) -> None:
        """Raises InvalidRequest for a value that the stage would refuse."""

    def check_present(self, names: Collection[str], signature: Signature) -> None:
        """Raises InvalidRequest if the stage cannot run on these arguments alone."""
        if missing := signature.required.difference(names):
            raise InvalidRequest(f"missing {', '.join(map(repr, sorted(missing)))}")

    def output(self, fields: dict[str, Any]) -> Any:
        return self.output_type(**fields)


class ModelOptions(StageOptions, frozen=True, kw_only=True):
    seeded: ClassVar[bool] = True

    model: str
    device: str | Annotated[int, Meta(ge=0)] | None = None
    dtype: Literal["float32", "float16", "bfloat16"] | None = None
    load_kwargs: dict[str, Any] = {}

    @property
    def subject(self) -> str:
        return self.model

    def resolved(self, folder: Path) -> Self:
        device = r"(cpu|cuda|mps|xpu|hpu|npu|mtia)(:\d+)?"
        if isinstance(self.device, str) and not re.fullmatch(device, self.device):
            raise ConfigError(f"device: {unknown('device', self.device, ['cpu', 'cuda', 'mps'])}")
        if own := {"dtype", "torch_dtype"}.intersection(self.load_kwargs):
            raise ConfigError(f"load_kwargs.{own.pop()}: use the stage's own `dtype` option")
        path = folder / os.path.expanduser(self.model)
        if self.model and os.path.isdir(path):
            return structs.replace(self, model=str(path.resolve()))
        if not HUB_ID.fullmatch(self.model):
            raise ConfigError(f"model: {self.model!r} is not a hub id, and {path} is not a folder")
        return self


def check_names(names: Collection[str], signature: Signature) -> None:
    if not signature.takes_any and not signature.names.issuperset(names):
        stray = next(name for name in names if name not in signature.names)
        raise InvalidRequest(unknown("argument", stray, signature.names))
