"""The sending end of a request's stream of events."""

from msgspec import structs

from ...transport.channel import Channel
from ...transport.messages import (
    STREAM_WINDOW,
    Emit,
    Mark,
    Preview,
    Progress,
    Resume,
    StageEvent,
    Submit,
    TextDelta,
)

LEAST_COST = STREAM_WINDOW // 1024  # A window holds at most 1,024 events, however small.
_KINDS = {Progress: 1, Preview: 2}  # Indices into `Mark.counts`. Deltas and chunks have 0.
_START = Resume(Mark(), [], 0)


class StreamDiverged(Exception):
    """A retry produced a different stream than the one that the consumer has seen."""

    def __str__(self) -> str:
        return "the request had to run again, and contradicted what had been streamed"


class Outlet:
    """Sends a job's events, and counts how far the consumer is behind.

    A retry produces the stream again from its start. The outlet skips the events that an earlier
    attempt sent, and checks that they were the same."""

    def __init__(self, submit: Submit, channel: Channel) -> None:
        resume = submit.resume or _START
        self._id = submit.id
        self._piped = submit.piped
        self._channel = channel
        self._sent = resume.mark
        self._made = [0, 0, 0]  # The events of this attempt, counted as in `Mark.counts`.
        self._checksum = 0
        self._credit = resume.credit
        self.tokens = list(resume.tokens)  # A text engine appends each token that it samples.
        self._tokens_sent = len(self.tokens)
        self.full = False  # The consumer is a whole window behind.

    def emit(self, event: StageEvent, *, paced: bool = False, at_once: bool = False) -> int:
        """Send an event when the step ends, or `at_once`, and return its size in bytes.

        Only `paced` events, and those that a later stage reads, count against the window. The
        others are small, and there is at most one for each step."""
        kind = _KINDS.get(type(event), 0)
        size, checksum = self._channel.codec.measure(event, self._checksum)
        if type(event) is TextDelta and event.logprobs:  # A retry's other batches round otherwise.
            bare = structs.replace(event, logprobs=None)
            _, checksum = self._channel.codec.measure(bare, self._checksum)
        sent = self._sent
        self._made[kind] += 1
        if kind == 0:
            paced |= self._piped
            self._checksum = checksum
            if self._made[0] == sent.counts[0] and checksum != sent.checksum:
                raise StreamDiverged
        if self._made[kind] > sent.counts[kind]:
            counts = (*sent.counts[:kind], self._made[kind], *sent.counts[kind + 1 :])
            cost = sent.cost + max(size, LEAST_COST) if paced else sent.cost
            mark = self._sent = Mark(counts, sent.checksum if kind else checksum, cost)  # type: ignore[arg-type]
            self._channel.send(Emit(self._id, event, mark, self.tokens[self._tokens_sent :]))
            self._tokens_sent = len(self.tokens)
            self.take_credit(self._credit)
            if at_once:
                self._channel.flush()
        return size

    def take_credit(self, cost: int) -> None:
        """Note that the consumer has read the events up to this `Mark.cost`."""
        self._credit = cost
        self.full = self._sent.cost - cost >= STREAM_WINDOW

    def check_complete(self) -> None:
        """Raise if this attempt has ended short of what an earlier one streamed."""
        if self._made[0] < self._sent.counts[0]:
            raise StreamDiverged
