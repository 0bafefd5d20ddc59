"""Picks a route's answer out of a request's events, as it comes."""

from collections.abc import Iterable, Iterator
from typing import Any

from ...orchestrator.config.references import Reference, part_of
from ...orchestrator.observe.observer import Happening, Observer, Run, StageEnded
from ...orchestrator.results import ItemDone, Result, StageDone
from ...stages.types.diffusion import DiffusionOutput
from ...stages.types.text import Usage
from ...transport.errors import InvalidRequest, StageError
from ...transport.messages import Chunk, TextDelta
from ...transport.values.audio import Audio
from ...transport.values.references import opened


class Answer:
    """One source's value, in pieces: its deltas or chunks if it streams any, else each item's
    output, or the whole."""

    def __init__(self, omni: Observer, source: Reference) -> None:
        options = omni.config.stages[source.origin]
        self.stage = source.origin
        self._source = source
        self._deltas = source.path == (options.streams_text,)
        self._chunks = source.path == (options.streams_chunks,)
        self.streamed: set[int | None] = set()  # the items that came in pieces

    def pieces(self, event: Happening) -> list[Any]:
        if isinstance(event, Result) or event.stage != self.stage:
            return []
        match event:
            case TextDelta(value, _, item) if self._deltas:
                self.streamed.add(item)
                return [value]
            case Chunk(value, _, item) if self._chunks:
                self.streamed.add(item)
                return [value]
            case ItemDone(_, item, output) if item not in self.streamed:
                return self._of(output)
            case StageDone(_, output) if not self._source.gathers and not self.streamed:
                return self._of(output)
        self.check(event)
        return []

    def check(self, event: Happening) -> None:
        """A stage may be optional to the graph, but not to the route that it answers."""
        if isinstance(event, StageEnded) and event.stage == self.stage and event.outcome != "done":
            raise event.error or InvalidRequest(f"stage {self.stage!r} was skipped, so no answer")

    def finish_reason(self, run: Run) -> str:
        return str(getattr(run.outputs.get(self.stage), "finish_reason", "stop"))

    def _of(self, output: Any) -> list[Any]:
        if isinstance(output, DiffusionOutput) and self._source.path == ("audio",):
            rate = output.sample_rate or 0
            return [Audio(opened(clip), rate) for clip in output.audio or ()]
        return [*flat(part_of(output, self._source.path, None))]

    def text(self, event: Happening) -> str:
        pieces = self.pieces(event)
        for piece in pieces:
            if not isinstance(piece, str):
                raise StageError(f"stage {self.stage!r} gave a {type(piece).__name__}, not text")
        later_item = isinstance(event, ItemDone) and event.stage == self.stage
        return "".join(pieces) + "\n" * later_item


def flat(value: Any) -> Iterator[Any]:
    if isinstance(value, list):
        for part in value:
            yield from flat(part)
    elif value is not None:
        yield value


def usage_in(output: Any) -> list[Usage]:
    if isinstance(output, list):
        return [usage for part in output for usage in usage_in(part)]
    return [usage] if isinstance(usage := getattr(output, "usage", None), Usage) else []


def usage_of(runs: Iterable[Run]) -> Usage:
    """Of all the language models that ran."""
    each = usage_in([[*run.outputs.values()] for run in runs])
    return Usage(*(sum(getattr(one, name) for one in each) for name in Usage.__struct_fields__))
