"""The `function` stage type, which calls the user's Python code.

This is the smallest stage type, so read it first. A type is an output struct and an options struct.
The options' class variables name the engine (here in workers/function/) and declare what the stage
takes and makes. The fields are the config keys, and the string under each is its reference.
"""

from collections.abc import AsyncIterator, Coroutine, Hashable, Mapping
from contextlib import AbstractAsyncContextManager
from keyword import iskeyword
from pathlib import Path
from typing import Any, ClassVar, Protocol, Self, TypeVar

from msgspec import Struct, structs

from ...transport.errors import ConfigError
from ...transport.messages import Signature, StageDone, StageEvent
from ..callables import Code, shown
from ..options.common import Count, StageOptions, located_code

MAX_CALLS = 1000
Output = TypeVar("Output", covariant=True)


class StageHandle(Protocol[Output]):
    """What a function gets for each stage in its `calls`. The keywords are that stage's inputs and
    parameters."""

    def __call__(self, /, **arguments: Any) -> Coroutine[Any, Any, Output]:
        """Run the stage, and return its output or raise its OmniError."""

    def stream(
        self, /, **arguments: Any
    ) -> AbstractAsyncContextManager[AsyncIterator[StageEvent | StageDone]]:
        """Yield the stage's events, the last being a StageDone. Leaving the block stops it."""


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

    call: Code
    """A function, generator or class, as `./file.py:name` or `package.module:name`. In Python,
    it may be [the object itself](python-pipelines.md)."""
    init_kwargs: dict[str, Any] = {}
    """Arguments for the constructor, if `call` is a class."""
    batched: bool = False
    """Requests with equal parameters share one call. Each input is then a list with one item for
    each request, and the function returns one result for each request."""
    batch_key: Code | None = None
    """A function of one request's arguments, named in the same way as `call`. Only requests with
    equal return values share a batch. An exception in it fails that request."""
    max_batch_size: Count = 64
    """The most requests in a batch, or the most calls that run at once."""
    calls: list[str] = []
    """Stages that an async function [may call](calls.md). It gets a handle for each, as the
    argument of that name."""
    max_calls: Count | None = None
    """The most calls in one run of the function. One more fails the stage. Default: `1000`."""

    @property
    def callees(self) -> list[str]:
        return self.calls

    @property
    def call_limit(self) -> int:
        return self.max_calls or MAX_CALLS

    @property
    def subject(self) -> str:
        return shown(self.call)

    def resolved(self, folder: Path) -> Self:
        """Refuse options that contradict each other, and make the paths of the code absolute."""
        if (key := self.batch_key) is not None:
            if not self.batched:
                raise ConfigError("batch_key: has no effect without `batched: true`")
            key = located_code("batch_key", key, folder)
        for name, edge in self.edges.items():
            if self.batched and edge.stream and not edge.each:
                raise ConfigError(f"inputs.{name}: a batched function's stream needs `each: true`")
        self._check_calls()
        call = located_code("call", self.call, folder)
        return structs.replace(super().resolved(folder), call=call, batch_key=key)

    def _check_calls(self) -> None:
        if self.max_calls and not self.calls:
            raise ConfigError("max_calls: has no effect without `calls`")
        if self.batched and self.calls:
            raise ConfigError("calls: a call belongs to one request, so it needs `batched: false`")
        if self.reuse and self.calls:
            raise ConfigError("reuse: its callees may change, so only its calls can be reused")
        for name in self.calls:
            if not name.isidentifier() or iskeyword(name):
                raise ConfigError(f"calls: {name!r} cannot name an argument; rename that stage")
            if name in self.edges or name in self.defaults:
                raise ConfigError(f"calls: {name!r} is one of its inputs or parameters too")

    def is_parameter(self, name: str, signature: Signature) -> bool:
        """Without `inputs` to tell them apart, an argument with a default is a parameter."""
        if self.inputs is not None:
            return name not in self.inputs
        return name in signature.names and name not in signature.required

    def batch_hint(self, inputs: Mapping[str, Any], params: Mapping[str, Any]) -> Hashable:
        """Route requests with the same input names and scalar parameters to the same replica."""
        if not self.batched:
            return None
        scalars = (item for item in params.items() if isinstance(item[1], str | int | float))
        return frozenset(inputs), frozenset(scalars)
