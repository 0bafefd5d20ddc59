"""The long forms of a stage's `inputs`, `when` and `unless`."""

from collections.abc import Callable, Iterable
from typing import Annotated, Literal, Self

from msgspec import Meta, Struct, field, structs

from ...transport.errors import ConfigError
from ..callables import Code

# Takes an option's name and its `source:name`, and returns that with an absolute path.
Locate = Callable[[str, Code], str]


class Edge(Struct, frozen=True, forbid_unknown_fields=True):
    """How one argument of a stage gets its value."""

    source: str | list[str] = field(name="from")
    """A [source](pipelines.md#inputs), or a list of them, of which the first that exists and is not
    empty is taken."""
    transform: Code | None = None
    """A function for the value to [go through](pipelines.md#transforms)."""
    each: bool | Code = False
    """Run the stage [once for each item](pipelines.md#map-and-gather): true, or a function that
    makes the list."""
    stream: Literal["token", "clause", "sentence", "chunk"] | None = None
    """Read the source [while it is being made](pipelines.md#streams), in chunks of this kind."""
    size: Annotated[int, Meta(ge=1, le=2**20)] | None = None
    """Join this many of a stream's chunks into one."""
    optional: bool = False
    """If its sources were skipped, the stage runs without this input."""
    strip_markup: bool | None = None
    """Remove [Markdown, HTML tags and emoji](audio.md#markup) from the text. Default: true if a
    language model's answer goes to a voice, with no `transform`."""

    @property
    def sources(self) -> list[str]:
        return [self.source] if isinstance(self.source, str) else self.source

    def resolved(self, option: str, locate: Locate) -> Self:
        if self.size and not self.stream:
            raise ConfigError(f"{option}.size: has no effect without `stream`")
        if self.stream and len(self.sources) > 1:
            raise ConfigError(f"{option}.from: a stream has one source")
        if self.stream and isinstance(self.each, str):
            raise ConfigError(f"{option}.each: a stream's items are its chunks; use `each: true`")
        if self.strip_markup and self.stream == "token":
            raise ConfigError(f"{option}.strip_markup: markup spans tokens; use `stream: sentence`")
        if self.each and self.optional:
            raise ConfigError(f"{option}.optional: without this input there would be no items")
        transform, each = self.transform, self.each
        return structs.replace(
            self,
            transform=None if transform is None else locate(f"{option}.transform", transform),
            each=locate(f"{option}.each", each) if isinstance(each, str) else each,
        )


class Condition(Struct, frozen=True, forbid_unknown_fields=True):
    """A test that decides whether a stage runs."""

    source: str = field(name="from")
    """The source to test."""
    equals: str | bool | int | float | None = None
    """Holds if the source equals this. Space around a text is ignored."""
    call: Code | None = None
    """Holds if the source exists, and this function returns something true for it. Not with
    `equals`."""

    def resolved(self, option: str, locate: Locate) -> Self:
        if self.call is None:
            return self
        if self.equals is not None:
            raise ConfigError(f"{option}: takes `equals` or `call`, not both")
        return structs.replace(self, call=locate(f"{option}.call", self.call))


def code_in(conditions: Iterable[Condition], edges: Iterable[Edge]) -> list[str]:
    """Return the functions that a stage's conditions and edges name, each as `source:name`."""
    named: list[object] = [condition.call for condition in conditions]
    named += [call for edge in edges for call in (edge.transform, edge.each)]
    return [call for call in named if isinstance(call, str)]
