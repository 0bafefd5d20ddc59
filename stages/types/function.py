"""The function stage's options and output."""

from collections.abc import Hashable, Mapping
from pathlib import Path
from typing import Any, ClassVar, Self

from msgspec import Struct, structs

from ...transport.errors import ConfigError
from ..options.common import Count, StageOptions, located_code


class FunctionOutput(Struct, frozen=True):
    value: Any


class FunctionOptions(StageOptions, frozen=True, kw_only=True, tag="function"):
    output_type: ClassVar[type[Struct]] = FunctionOutput
    engine: ClassVar[str] = "omnistage.workers.function.engine:FunctionEngine"
    streams_text: ClassVar[str | None] = "value"
    streams_chunks: ClassVar[str | None] = "value"
    waits_for_caller: ClassVar[bool] = True
    takes_streams: ClassVar[bool] = True

    call: str
    """A function, generator or class, as `./file.py:name` or `package.module:name`."""
    init_kwargs: dict[str, Any] = {}
    """Arguments for a class."""
    batched: bool = False
    """One call serves the requests whose parameters are equal. Each input is a list with one item a
    request, and it returns one row a request."""
    batch_key: str | None = None
    """A function, named as `call` is, of one request's arguments: only requests with equal return
    values share a batch. If it raises, that request fails."""
    max_batch_size: Count = 64
    """Requests in a batch, or calls under way at once."""

    @property
    def subject(self) -> str:
        return self.call

    def resolved(self, folder: Path) -> Self:
        if self.batch_key is not None and not self.batched:
            raise ConfigError("batch_key: has no effect without `batched: true`")
        for name, edge in self.edges.items():
            if self.batched and edge.stream and not edge.each:
                raise ConfigError(
                    f"inputs.{name}: a batched function needs `each: true` on a stream"
                )
        return structs.replace(
            super().resolved(folder),
            call=located_code("call", self.call, folder),
            batch_key=None
            if self.batch_key is None
            else located_code("batch_key", self.batch_key, folder),
        )

    def batch_hint(self, inputs: Mapping[str, Any], params: Mapping[str, Any]) -> Hashable:
        if not self.batched:
            return None
        scalars = (item for item in params.items() if isinstance(item[1], str | int | float))
        return frozenset(inputs), frozenset(scalars)
