"""Streaming edges: what a stage emits is cut into chunks for the stages that consume it."""

from collections import deque
from collections.abc import Callable
from typing import Any

from ...stages.options.common import StageOptions
from ...transport.errors import OmniError, StageError, copy_of
from ...transport.messages import Chunk, StageEvent, TextDelta
from ...transport.values.copying import size_of
from ..config.graph import StreamedInput
from ..config.references import part_of
from .actions import Ack
from .markup import strip_markup
from .sentences import Clauses, Sentences

MAX_BUFFERED_BYTES = 64 * 2**20
_MIN_EVENT_BYTES = 1024  # so that a buffer holds at most 65,536 events
_SPLITTERS: dict[str | None, type[Sentences]] = {"sentence": Sentences, "clause": Clauses}


class Stream:
    """One streaming edge of one request. `chunks` are those that the consumer has yet to be sent.

    An event is acknowledged once the consumer has used all chunks made so far, which holds the
    producer to the consumer's pace. But until the consumer has a batch slot and takes a chunk, the
    stream buffers and acknowledges at once. Otherwise two requests could each hold the slot that
    the other's stream waits for. `on_buffer` is told by how many bytes the buffer changed.
    A `spoken` stream's texts lose their markup, and those with nothing else are dropped."""

    def __init__(
        self, source: StreamedInput, on_buffer: Callable[[int], None], spoken: bool = False
    ) -> None:
        self.input, self.reference, self.edge = source
        self.chunks: deque[Any] = deque()
        self.live = False  # the producer has emitted something
        self.ended = False
        self._sentences = _SPLITTERS[kind]() if (kind := self.edge.stream) in _SPLITTERS else None
        self._spoken = spoken
        self._group: list[Any] = []  # the values of the next chunk
        self._made = self._used = 0
        self._acks: deque[tuple[int, Ack]] = deque()  # each is due once so many chunks are used
        # The items of a map hold no batch slot while they wait, so a map needs no buffer.
        self._consuming = bool(self.edge.each)
        self._buffered = 0
        self._on_buffer = on_buffer

    @property
    def overflows(self) -> bool:
        return self._buffered >= MAX_BUFFERED_BYTES

    def add(self, value: Any, ack: Ack | None) -> None:
        self.live = True
        self._collect(self._sentences.add(value) if self._sentences else [value])
        if ack and not (self._consuming or self.overflows):
            size = max(size_of(value), _MIN_EVENT_BYTES)
            self._buffered += size
            self._on_buffer(size)
            ack()
        elif ack:  # text that completes no chunk must not wait for one, or the window could fill
            self._acks.append((self._made, ack))
            self._acknowledge(self._used)

    def end(self) -> None:
        if self._sentences:
            self._collect(self._sentences.finish())
        if self._group:
            self._make_chunk()
        self.ended = True

    def _collect(self, values: list[Any]) -> None:
        for value in values:
            if self._spoken and isinstance(value, str) and not (value := strip_markup(value)):
                continue
            self._group.append(value)
            if len(self._group) == (self.edge.size or 1):
                self._make_chunk()

    def _make_chunk(self) -> None:
        group, self._group = self._group, []
        if self.edge.stream == "chunk":
            self.chunks.append(group if self.edge.size else group[0])
        else:
            self.chunks.append((" " if self._sentences else "").join(group))
        self._made += 1

    def on_used(self, count: int) -> None:
        """The consumer has used the first `count` chunks."""
        self._consuming = True
        if buffered := self._buffered:
            self._buffered = 0
            self._on_buffer(-buffered)
        self._used = max(self._used, count)
        self._acknowledge(self._used)

    def on_requeued(self) -> None:
        """The consumer's replica has died, so the consumer waits for a batch slot again."""
        self._consuming = False
        self._acknowledge(self._made)

    def close(self) -> None:
        """The consumer has ended, and must no longer hold the producer back."""
        self.chunks.clear()
        self.on_used(self._made)

    def _acknowledge(self, count: int) -> None:
        while self._acks and self._acks[0][0] <= count:
            self._acks.popleft()[1]()


class Streams(dict[str, Stream]):
    """The open streams of one request, by consumer. Both callbacks are given that consumer."""

    def __init__(
        self, on_chunks: Callable[[str], None], on_error: Callable[[str, OmniError], None]
    ) -> None:
        self._on_chunks = on_chunks
        self._on_error = on_error

    def fed_by(self, producer: str) -> dict[str, Stream]:
        return {name: each for name, each in self.items() if each.reference.origin == producer}

    def values_of_event(
        self, producer: str, options: StageOptions, event: StageEvent
    ) -> dict[str, Any]:
        """Return the value that each consumer reads from an event."""
        if isinstance(event, TextDelta):
            field, value = options.streams_text, event.text
        elif isinstance(event, Chunk):
            field, value = options.streams_chunks, event.value
        else:
            return {}
        streams = self.fed_by(producer).items()
        return {name: value for name, each in streams if each.reference.path == (field,)}

    def values_of_output(self, producer: str, output: Any) -> dict[str, Any]:
        """Return the value that each consumer reads from an output."""
        values = {}
        for consumer, stream in self.fed_by(producer).items():
            try:
                values[consumer] = part_of(output, stream.reference.path, None, stream.reference)
            except OmniError as error:
                self._on_error(consumer, error)
        return values

    def put(self, values: dict[str, Any], ack: Ack | None) -> None:
        """Give each consumer its value. `ack` is called once for each of them."""
        for consumer, value in values.items():
            stream = self.get(consumer)
            if stream and (stream.edge.stream == "chunk" or isinstance(value, str)):
                stream.add(value, ack)
                self._on_chunks(consumer)
                continue
            if stream:
                message = (
                    f"stage {consumer!r}: inputs.{stream.input}: `stream: {stream.edge.stream}` is "
                    f"for text, and {stream.edge.sources[0]} is not; use `stream: chunk`"
                )
                self._on_error(consumer, StageError(message, stage=consumer))
            if ack:
                ack()

    def end(self, producer: str, output: Any) -> None:
        """End a producer's streams. One that carried no event gets the producer's output."""
        for consumer, whole in self.values_of_output(producer, output).items():
            empty = whole is None or (isinstance(whole, str) and not whole)
            if consumer in self and not (self[consumer].live or empty):
                for value in whole if isinstance(whole, list) else [whole]:
                    self.put({consumer: value}, None)
            if consumer in self:
                self[consumer].end()
                self._on_chunks(consumer)

    def fail(self, producer: str, error: OmniError) -> None:
        """Fail the consumers that have had some of a failed producer's stream."""
        for consumer, stream in self.fed_by(producer).items():
            if stream.live:
                message = f"stage {consumer!r}: its stream broke off: {error}"
                self._on_error(consumer, copy_of(error, message))
            else:  # the consumer treats the source as absent
                self.pop(consumer, None)


NO_STREAMS = Streams(lambda consumer: None, lambda consumer, error: None)


def after_all(readers: int, ack: Ack | None) -> Ack | None:
    """Return an ack that calls `ack` after all `readers` have, so the slowest sets the pace."""
    if ack is None or readers == 1:
        return ack
    if not readers:
        ack()
        return None

    def count_down() -> None:
        nonlocal readers
        readers -= 1
        if not readers:
            ack()

    return count_down
