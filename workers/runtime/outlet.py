"""One request's stream. Another attempt makes the stream again, and only what is new gets out."""

from ...transport.channel import Channel
from ...transport.messages import STREAM_WINDOW, Emit, Mark, Preview, Progress, Resume, StageEvent

LEAST_COST = STREAM_WINDOW // 1024  # so a window holds at most that many events
_START = Resume(Mark(), [], 0)


class Contradiction(Exception):
    def __str__(self) -> str:
        return "the request had to run again, and contradicted what had been streamed"


class Outlet:
    def __init__(self, id: int, channel: Channel, resume: Resume | None, piped: bool) -> None:
        resume = resume or _START
        self._id = id
        self._piped = piped
        self._channel = channel
        self._sent = resume.mark
        self._made = [0, 0, 0]  # by this attempt, as in Mark.counts
        self._checksum = 0
        self._credit = resume.credit
        self.tokens = list(resume.tokens)  # a text engine adds each that it picks
        self._tokens_sent = len(self.tokens)
        self.full = False  # the reader is a window behind

    def emit(self, event: StageEvent, *, paced: bool = False, at_once: bool = False) -> int:
        """Returns the event's size. It leaves when the step ends, unless `at_once`.

        Only `paced` events fill the window, and those that a later stage reads: the others are
        small, and no more than the steps."""
        kind = 1 if isinstance(event, Progress) else 2 if isinstance(event, Preview) else 0
        size, checksum = self._channel.codec.measure(event, self._checksum)
        sent = self._sent
        self._made[kind] += 1
        if kind == 0:
            paced |= self._piped
            self._checksum = checksum
            if self._made[0] == sent.counts[0] and checksum != sent.checksum:
                raise Contradiction
        if self._made[kind] > sent.counts[kind]:
            items, progress, previews = map(max, self._made, sent.counts)
            mark = self._sent = Mark(
                (items, progress, previews),
                checksum if kind == 0 else sent.checksum,
                sent.cost + paced * max(size, LEAST_COST),
            )
            self._channel.send(Emit(self._id, event, mark, self.tokens[self._tokens_sent :]))
            self._tokens_sent = len(self.tokens)
            self.take_credit(self._credit)
            if at_once:
                self._channel.flush()
        return size

    def take_credit(self, cost: int) -> None:
        self._credit = cost
        self.full = self._sent.cost - cost >= STREAM_WINDOW

    def check_complete(self) -> None:
        if self._made[0] < self._sent.counts[0]:
            raise Contradiction
