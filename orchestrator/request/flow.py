"""All of one request's streams: who reads what a stage emits, and what its end means to them."""

from collections.abc import Callable
from typing import Any

from ...stages.options.common import StageOptions
from ...transport.errors import OmniError, StageError, copy_of
from ...transport.messages import Chunk, StageEvent, TextDelta
from ..config.graph import Graph
from ..config.references import part_of
from .streams import OnRead, Stream


class Flow:
    def __init__(
        self,
        graph: Graph,
        on_more: Callable[[str], None],
        on_break: Callable[[str, OmniError], None],
    ) -> None:
        """Both callbacks are given the stage that reads the stream."""
        self._graph = graph
        self._on_more = on_more
        self._on_break = on_break
        self.streams: dict[str, Stream] = {}  # by their readers

    def open(self, reader: str, on_buffer: Callable[[int], None]) -> None:
        self.streams[reader] = Stream(self._graph.inflows[reader].edge, on_buffer)

    def readers(self, producer: str) -> list[str]:
        return [reader for reader in self._graph.readers[producer] if reader in self.streams]

    def _path(self, reader: str) -> tuple[str, ...]:
        return self._graph.inflows[reader].reference.path

    def shares_of_event(
        self, producer: str, options: StageOptions, event: StageEvent
    ) -> dict[str, Any]:
        """What each reader gets."""
        if isinstance(event, TextDelta):
            field, value = options.streams_text, event.text
        elif isinstance(event, Chunk):
            field, value = options.streams_chunks, event.value
        else:
            return {}
        return {name: value for name in self.readers(producer) if self._path(name) == (field,)}

    def shares_of_output(self, producer: str, output: Any) -> dict[str, Any]:
        shares = {}
        for name in self.readers(producer):
            reference = self._graph.inflows[name].reference
            try:
                shares[name] = part_of(output, reference.path, None, reference)
            except OmniError as error:
                self._on_break(name, error)
        return shares

    def put(self, shares: dict[str, Any], on_read: OnRead | None) -> None:
        """`on_read` is called once for each share."""
        for reader, value in shares.items():
            stream = self.streams.get(reader)
            if stream and stream.takes(value):
                stream.add(value, on_read)
                self._on_more(reader)
                continue
            if stream:
                inflow = self._graph.inflows[reader]
                message = (
                    f"stage {reader!r}: inputs.{inflow.input}: `stream: {inflow.edge.stream}` is "
                    f"for text, and {inflow.edge.sources[0]} is not; use `stream: chunk`"
                )
                self._on_break(reader, StageError(message, stage=reader))
            if on_read:
                on_read()

    def end(self, producer: str, output: Any) -> None:
        """If it emitted nothing, its output is cut instead."""
        for reader, whole in self.shares_of_output(producer, output).items():
            if (stream := self.streams.get(reader)) and not stream.live:
                empty = whole is None or (isinstance(whole, str) and not whole)
                for value in [] if empty else whole if isinstance(whole, list) else [whole]:
                    self.put({reader: value}, None)
            if stream := self.streams.get(reader):
                stream.end()
                self._on_more(reader)

    def fail(self, producer: str, error: OmniError) -> None:
        for reader in self.readers(producer):
            if (stream := self.streams.get(reader)) and stream.live:
                message = f"stage {reader!r}: its stream broke off: {error}"
                self._on_break(reader, copy_of(error, message))
            else:  # like any source that does not exist
                self.streams.pop(reader, None)


def after_all(readers: int, on_read: OnRead | None) -> OnRead | None:
    """For an event with several readers: the slowest sets the pace."""
    if on_read is None or readers == 1:
        return on_read
    if not readers:
        on_read()
        return None

    def read() -> None:
        nonlocal readers
        if not (readers := readers - 1):
            on_read()

    return read
