"""The `function` stage type, which calls the user's Python code.

This is the smallest stage type, so read it first. A type is an output struct and an options struct.
The options' class variables name the engine (here in workers/function/) and declare what the stage
takes and makes. The fields are the config keys, and the string under each goes to docs/config.md.
"""

from collections.abc import Hashable, Mapping
from pathlib import Path
from typing import Any, ClassVar, Self

from msgspec import Struct, structs

from ...transport.errors import ConfigError
from ..options.common import Count, StageOptions, located_code


class FunctionOutput(Struct, frozen=True):
    """A function stage's result: what the function returned."""

    value: Any


class FunctionOptions(StageOptions, frozen=True, kw_only=True, tag="function"):
    """The config of a function stage. `tag` is the name that a config gives as its `type`."""

    output_type: ClassVar[type[Struct]] = FunctionOutput
    engine: ClassVar[str] = "omnistage.workers.function.engine:FunctionEngine"
    streams_text: ClassVar[str | None] = "value"
    streams_chunks: ClassVar[str | None] = "value"
    waits_for_caller: ClassVar[bool] = True
    takes_streams: ClassVar[bool] = True
    takes_references: ClassVar[bool] = True
    takes_route_seed: ClassVar[bool] = True
    code_options: ClassVar[tuple[str, ...]] = ("call",)

    call: str
    """A function, generator or class, as `./file.py:name` or `package.module:name`."""
    init_kwargs: dict[str, Any] = {}
    """Arguments for the constructor, if `call` is a class."""
    batched: bool = False
    """Requests with equal parameters share one call. Each input is then a list with one item for
    each request, and the function returns one result for each request."""
    batch_key: str | None = None
    """A function of one request's arguments, named in the same way as `call`. Only requests with
    equal return values share a batch. An exception in it fails that request."""
    max_batch_size: Count = 64
    """The most requests in a batch, or the most calls that run at once."""

    @property
    def subject(self) -> str:
        return self.call

    def resolved(self, folder: Path) -> Self:
        """Refuse options that contradict each other, and make the paths of the code absolute."""
        if (key := self.batch_key) is not None:
            if not self.batched:
                raise ConfigError("batch_key: has no effect without `batched: true`")
            key = located_code("batch_key", key, folder)
        for name, edge in self.edges.items():
            if self.batched and edge.stream and not edge.each:
                raise ConfigError(f"inputs.{name}: a batched function's stream needs `each: true`")
        call = located_code("call", self.call, folder)
        return structs.replace(super().resolved(folder), call=call, batch_key=key)

    def batch_hint(self, inputs: Mapping[str, Any], params: Mapping[str, Any]) -> Hashable:
        """Route requests with the same input names and scalar parameters to the same replica."""
        if not self.batched:
            return None
        scalars = (item for item in params.items() if isinstance(item[1], str | int | float))
        return frozenset(inputs), frozenset(scalars)
