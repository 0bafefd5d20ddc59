"""The long forms of a stage's `inputs`, `when` and `unless`."""

from collections.abc import Callable
from typing import Annotated, Literal, Self

from msgspec import Meta, Struct, field, structs

from ..transport.errors import ConfigError

Locate = Callable[[str, str], str]  # from an option and the code that it names, to where that is


class Edge(Struct, frozen=True, forbid_unknown_fields=True):
    source: str | list[str] = field(name="from")
    transform: str | None = None
    each: bool | str = False  # or the function that makes the list
    stream: Literal["token", "sentence", "chunk"] | None = None
    size: Annotated[int, Meta(ge=1, le=2**20)] | None = None
    optional: bool = False

    @property
    def sources(self) -> list[str]:
        return [self.source] if isinstance(self.source, str) else self.source

    def resolved(self, option: str, locate: Locate) -> Self:
        if self.size and not self.stream:
            raise ConfigError(f"{option}.size: has no effect without `stream`")
        if self.stream and len(self.sources) > 1:
            raise ConfigError(f"{option}.from: a stream has one source")
        if self.stream and isinstance(self.each, str):
            raise ConfigError(f"{option}.each: a stream's items are its pieces; use `each: true`")
        if self.each and self.optional:
            raise ConfigError(f"{option}.optional: without this input there would be no items")
        transform, each = self.transform, self.each
        return structs.replace(
            self,
            transform=None if transform is None else locate(f"{option}.transform", transform),
            each=locate(f"{option}.each", each) if isinstance(each, str) else each,
        )


class Condition(Struct, frozen=True, forbid_unknown_fields=True):
    source: str = field(name="from")
    equals: str | bool | int | float | None = None
    call: str | None = None

    def resolved(self, option: str, locate: Locate) -> Self:
        if self.call is None:
            return self
        if self.equals is not None:
            raise ConfigError(f"{option}: takes `equals` or `call`, not both")
        return structs.replace(self, call=locate(f"{option}.call", self.call))
