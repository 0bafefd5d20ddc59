"""The interface of a stage that is under way for one request, and its two simplest forms."""

from abc import ABC, abstractmethod
from typing import Any, Protocol

from ...stages.options.common import StageOptions
from ...transport.errors import OmniError
from ...transport.messages import Done, Ready, Signature, StageEvent, StageStats
from ..results import ItemDone
from .actions import Ack, Action, Cancel, Feed
from .streams import Stream

Values = dict[str, Any]


class StageView(Protocol):
    """What a request may know about a stage. A `StagePool` is one; reading it changes nothing."""

    name: str  # Another pipeline's name for the stage, if that one made the pool.
    options: StageOptions
    signature: Signature
    ready: Ready

    @property
    def capacity(self) -> int: ...
    def check_accepts(self, number: int, params: Values) -> None: ...


class Parent(Protocol):
    """What a node may ask of the `RequestState` that it belongs to."""

    def act(self, action: Action) -> None: ...
    def submit(self, stage: str, item: int | None, inputs: Values, params: Values) -> None: ...
    def show(self, stage: str, event: StageEvent, ack: Ack | None) -> None: ...
    def publish_event(self, stage: str, event: StageEvent, ack: Ack | None) -> None: ...
    def publish_item(
        self, item: ItemDone, warnings: list[str], on_used: Ack, on_shown: Ack | None
    ) -> None: ...
    def run(self, stage: str, inputs: Values, items: list[Values] | None) -> None: ...
    def skip(self, stage: str) -> None: ...
    def complete(self, stage: str, output: Any, done: Done) -> None: ...
    def fail_stage(self, stage: str, error: OmniError) -> None: ...


class Node(ABC):
    """One stage of one request, from when its dependencies are met until it ends.

    A node ends by calling `complete`, `skip` or `fail_stage` on its parent, or by `cancel`."""

    paused = False
    """Whether the node itself holds work back until the caller reads."""

    def __init__(self, parent: Parent, stage: str, inputs: Values, params: Values) -> None:
        self.parent = parent
        self.stage = stage
        self.inputs = inputs
        self.params = params

    @abstractmethod
    def start(self) -> None:
        """Submit the first stage requests."""

    @abstractmethod
    def on_done(self, item: int | None, output: Any, done: Done) -> None:
        """Take the output of one of the node's stage requests."""

    def feed(self) -> None:  # noqa: B027
        """Take what is new in the stream that the node reads, if it reads one."""

    def cancel(self, outcome: str) -> None:
        """Cancel the node's stage requests. The parent sends it no events afterwards."""
        self.parent.act(Cancel(self.stage, None, outcome))

    def on_event(self, item: int | None, event: StageEvent, ack: Ack | None) -> None:
        self.parent.publish_event(self.stage, event, ack)

    def on_error(self, item: int | None, error: OmniError) -> None:
        self.parent.fail_stage(self.stage, error)


class CallNode(Node):
    """Runs a stage once, on inputs that are all there."""

    def start(self) -> None:
        self.parent.submit(self.stage, None, self.inputs, self.params)

    def on_done(self, item: int | None, output: Any, done: Done) -> None:
        self.parent.complete(self.stage, output, done)


class KnownNode(CallNode):
    """Completes a stage with the output that an earlier request got from it."""

    def __init__(self, parent: Parent, stage: str, output: Any) -> None:
        super().__init__(parent, stage, {}, {})
        self._output = output

    def start(self) -> None:
        self.on_done(None, self._output, Done(0, {}, StageStats(0, 0, 0, 0), {}, []))


class ConsumerNode(CallNode):
    """Runs a stage once, and sends it the chunks of a stream as they arrive."""

    def __init__(
        self, parent: Parent, stage: str, inputs: Values, params: Values, *, stream: Stream
    ) -> None:
        super().__init__(parent, stage, inputs, params)
        self._stream = stream

    def start(self) -> None:
        super().start()
        self.feed()

    def feed(self) -> None:
        stream = self._stream
        if stream.chunks or stream.ended:
            self.parent.act(Feed(self.stage, list(stream.chunks), stream.ended))
            stream.chunks.clear()
