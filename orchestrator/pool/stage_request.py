"""A request to one stage, and the interface through which its owner hears from the stage."""

import asyncio
from collections import deque
from collections.abc import Hashable
from typing import Any, Protocol

from msgspec import Struct, structs

from ...stages.client import StageClient
from ...transport.errors import OmniError
from ...transport.messages import (
    STREAM_WINDOW,
    Credit,
    Done,
    FromCaller,
    InputChunks,
    Mark,
    Resume,
    StageEvent,
    Submit,
)
from ..replicas.replica import Replica
from ..timeline import Span

MAX_REPLAY_BYTES = 64 * 2**20
CREDIT_STEP = STREAM_WINDOW // 2  # a stage is sent credit for this much at a time


class RequestOwner(Protocol):
    """The `RequestRunner` or the `Call` that a stage request belongs to. No method raises."""

    number: int  # its place in the order of arrival
    priority: int
    affinity: dict[str, int]  # by stage, the index of the replica that has its session's prefix

    def on_event(self, call: "StageRequest", event: StageEvent, cost: int) -> None:
        """The stage emitted an event. Unless `cost` is 0, it awaits `grant_credit(cost)`."""

    def on_done(self, call: "StageRequest", output: Any, done: Done) -> None: ...

    def on_error(self, call: "StageRequest", error: OmniError) -> None: ...

    def on_taken(self, call: "StageRequest", count: int) -> None:
        """The stage has taken the first `count` chunks of the streamed input."""

    def on_requeued(self, call: "StageRequest") -> None:
        """The replica died, and the request is queued for another attempt."""

    def on_pause(self, stage: str) -> None:
        """The stage has stopped working on the request until its events are read."""

    def on_call(self, call: "StageRequest", message: FromCaller) -> None:
        """The stage is a function, and has called another stage or sent word about such a call."""

    def can_be_held_back(self) -> bool: ...


class OpenCalls(Protocol):
    """The calls that a function's current attempt has made. See calls.py."""

    def on_message(self, message: FromCaller) -> None: ...
    def close(self) -> None: ...


class Recorder(Protocol):
    """The result cache's view of a request. See ../cache/results.py."""

    def on_event(self, event: StageEvent) -> bool: ...
    def on_done(self, done: Done) -> None: ...


class InputBuffer:
    """The chunks of a streamed input. Those that were sent are kept for another attempt."""

    def __init__(self, keeps_sent: bool) -> None:
        self.unsent: deque[Any] = deque()
        self.ended = False
        self.taken = False  # this attempt has taken a chunk
        self._sent: list[Any] | None = [] if keeps_sent else None
        self._sent_bytes = 0

    def send(self, id: int, client: StageClient) -> None:
        before = client.codec.encoded_bytes
        while self.unsent:
            chunk = self.unsent.popleft()
            client.send(InputChunks(id, [chunk], False))
            if self._sent is not None:
                self._sent.append(chunk)
        if self.ended:
            client.send(InputChunks(id, [], True))
        self._sent_bytes += client.codec.encoded_bytes - before
        if self._sent_bytes > MAX_REPLAY_BYTES:
            self._sent = None

    def rewind(self) -> bool:
        """Prepare to send all chunks again. Return False if they were too large to keep."""
        if self._sent is None:
            return False
        self.unsent.extendleft(reversed(self._sent))
        self._sent, self._sent_bytes = [], 0
        return True


class StageRequest(Struct, eq=False, kw_only=True):
    """A request submitted to one stage. Keeps the inputs and the stream position, so that it can
    be submitted again if the replica dies."""

    id: int
    owner: RequestOwner
    stage: str
    item: int | None = None  # its index in a map
    message: Submit
    arrived: float
    is_hook: bool = False
    timer: asyncio.TimerHandle | None = None
    span: Span | None = None
    input: InputBuffer | None = None
    batch_hint: Hashable = None
    recorder: Recorder | None = None

    # The current attempt.
    replica: Replica | None = None
    queue_s: float = 0.0
    model_changes: int = 0  # the stage's count of them when the request was sent
    first_step_reported: bool = False
    calls: OpenCalls | None = None

    # What a later attempt needs.
    died_on: tuple[Replica, ...] = ()  # the replicas that died while they held the request
    mark: Mark | None = None
    tokens: list[int] = []
    credit: int = 0

    @property
    def priority(self) -> int:
        return self.message.priority

    @property
    def window_is_full(self) -> bool:
        return self.mark is not None and self.mark.cost - self.credit >= STREAM_WINDOW

    @property
    def has_started(self) -> bool:
        """Whether the stage is known to have given the request a batch slot."""
        return self.mark is not None or (self.input is not None and self.input.taken)

    def submit(self) -> Submit:
        """Return the message that starts the next attempt."""
        if self.mark is None:
            return self.message
        return structs.replace(self.message, resume=Resume(self.mark, self.tokens, self.credit))

    def close_calls(self) -> None:
        """Stop the calls of an attempt that is over."""
        calls, self.calls = self.calls, None
        if calls:
            calls.close()

    def end(self, outcome: str) -> None:
        """Free what the request holds. `outcome` is what the timeline shows."""
        if self.timer:
            self.timer.cancel()
        if self.span:
            self.span.end(outcome)
        if self.calls:
            self.close_calls()
        self.recorder = None

    def grant_credit(self, cost: int) -> None:
        """Note that the events up to `cost` have been read."""
        if cost - self.credit >= CREDIT_STEP:
            self.credit = cost
            if self.replica is not None:
                self.replica.client.send(Credit(self.id, cost))
