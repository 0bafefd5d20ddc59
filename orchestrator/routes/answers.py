"""Picks a route's answer out of a request's events as they arrive."""

from collections.abc import AsyncIterator, Iterator
from typing import Any

from ...stages.options.outputs import MediaOutput
from ...stages.types.tools import ToolCall
from ...transport.errors import InvalidRequest, StageError
from ...transport.messages import Chunk, StageDone, TextDelta
from ...transport.values.audio import Audio
from ...transport.values.references import dereference
from ..config.references import ABSENT, follow, part_of
from ..observe.timings import ObservedRequest
from ..results import ItemDone, ObservedEvent, StageEnded
from .targets import Target


class Answer:
    """The value of a target's output in one request, chunk by chunk.

    The chunks are the stage's deltas or chunks if it streams any. Otherwise they come from each
    item's output in a stage with `each`, or from the whole output.
    """

    def __init__(self, target: Target, run: ObservedRequest) -> None:
        self.stage, self._first_stage = target.output.origin, target.stage
        config = run.runner.request.config  # A subgraph may have another `each` than the pipeline.
        self.source = target.output._replace(gathers=self.stage in config.graph.mapped)
        self._revised_prompt, self.run = target.revised_prompt, run
        options = config.stages[self.stage]
        streams = {TextDelta: options.streams_text, Chunk: options.streams_chunks}
        self._reads = {kind for kind, field in streams.items() if self.source.path == (field,)}
        self.streamed: set[int | None] = set()  # The items that have sent deltas or chunks.

    @property
    def output(self) -> Any:
        """The stage's whole output, or None until it is done."""
        return self.run.outputs.get(self.stage)

    @property
    def finish_reason(self) -> str:
        """The stage's own reason or, if it has none, that of the route's first stage."""
        outputs = self.output, self.run.outputs.get(self._first_stage)
        return next(filter(None, (getattr(o, "finish_reason", None) for o in outputs)), "stop")

    @property
    def revised_prompt(self) -> Any:
        return follow(self._revised_prompt, self.run.outputs) if self._revised_prompt else ABSENT

    def check(self, event: ObservedEvent) -> None:
        """Raise if the stage failed or was skipped. The route needs it even if it is optional."""
        if isinstance(event, StageEnded) and event.stage == self.stage and event.outcome != "done":
            raise event.error or InvalidRequest(f"stage {self.stage!r} was skipped, so no answer")

    def chunks_in(self, event: ObservedEvent) -> list[Any]:
        """Return what one event adds to the answer."""
        if not self._is_own(event):
            return []
        match event:
            case TextDelta(value, _, item) | Chunk(value, _, item) if type(event) in self._reads:
                self.streamed.add(item)
                return [value]
            case ItemDone(_, item, output) if item not in self.streamed:
                return self._values_of(output)
            case StageDone(_, output) if not self.source.gathers and not self.streamed:
                return self._values_of(output)
        self.check(event)
        return []

    def _values_of(self, output: Any) -> list[Any]:
        if isinstance(output, MediaOutput) and self.source.path == ("audio",):
            return [
                Audio(dereference(clip), output.sample_rate or 0) for clip in output.audio or ()
            ]
        return [*flatten(part_of(output, self.source.path, None))]

    def text_in(self, event: ObservedEvent) -> str:
        """Return the text that one event adds. Each item of a stage with `each` ends a line."""
        for chunk in (chunks := self.chunks_in(event)):
            if not isinstance(chunk, str):
                raise StageError(f"stage {self.stage!r} gave a {type(chunk).__name__}, not text")
        ends_item = isinstance(event, ItemDone) and event.stage == self.stage
        return "".join(chunks) + "\n" * ends_item

    def delta_in(self, event: ObservedEvent) -> TextDelta:
        """Return the event if it is one of this stage's deltas, or else an empty delta."""
        return event if isinstance(event, TextDelta) and self._is_own(event) else TextDelta("")

    def _is_own(self, event: ObservedEvent) -> bool:
        """Return whether an event is from the stage's run in the graph, and not from a call."""
        return getattr(event, "stage", None) == self.stage and getattr(event, "call", None) is None

    def chunks(self) -> AsyncIterator[Any]:
        """Read the request's events to their end, and yield the answer's chunks."""
        return (chunk async for event in self.run for chunk in self.chunks_in(event))

    def texts(self) -> AsyncIterator[str]:
        """Read the request's events to their end, and yield the answer's text."""
        return (text async for event in self.run.joined() if (text := self.text_in(event)))


def flatten(value: Any) -> Iterator[Any]:
    """Yield the values in nested lists, except None."""
    if isinstance(value, list):
        for item in value:
            yield from flatten(item)
    elif value is not None:
        yield value


def tool_calls_of(output: Any) -> list[ToolCall]:
    """Return the calls of a stage's output, or of all its items' outputs."""
    return [call for each in flatten(output) for call in getattr(each, "tool_calls", ())]
