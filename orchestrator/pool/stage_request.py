"""One request at one stage: all that another attempt would need."""

from collections.abc import Hashable
from typing import TYPE_CHECKING, Any, Protocol

from msgspec import Struct, field

from ...stages.client import StageClient, ids
from ...transport.errors import OmniError
from ...transport.messages import STREAM_WINDOW, Done, InputChunks, Mark, Resume, StageEvent, Submit
from ..observe.timeline import Span
from ..request.streams import OnRead, Stream
from .shared_arguments import SharedArguments

if TYPE_CHECKING:
    from ..replicas.replica import Replica

MAX_REPLAY_BYTES = 64 * 2**20


class Visitor(Protocol):
    def on_event(self, name: str, event: StageEvent, on_read: OnRead | None) -> None: ...
    def on_done(self, name: str, done: Done) -> None: ...
    def on_error(self, name: str, error: OmniError) -> None: ...


class Owner(Protocol):
    """The request that a visit is part of."""

    number: int  # rises with arrival
    priority: int
    read_at: float  # when one of its streams was last read, by `time.monotonic`

    def waits_for_backlog(self) -> bool: ...
    def on_pause(self, name: str) -> None: ...
    def crash(self, error: Exception) -> None: ...


class Supply:
    """Sends a visit its streamed input, and keeps the pieces for another attempt."""

    def __init__(self, input: str, stream: Stream, replays: bool) -> None:
        self.input = input
        self.stream = stream
        self._sent: list[Any] | None = [] if replays else None
        self._bytes = 0

    def rewind(self) -> bool:
        """False if too much was sent to have been kept."""
        if self._sent is None:
            return False
        self.stream.waiting.extendleft(reversed(self._sent))
        self._sent, self._bytes = [], 0
        return True

    def send(self, id: int, client: StageClient) -> None:
        waiting, before = self.stream.waiting, client.codec.encoded_bytes
        while waiting:
            client.send(InputChunks(id, [piece := waiting.popleft()], False))
            if self._sent is not None:
                self._sent.append(piece)
        if self.stream.ended:
            client.send(InputChunks(id, [], True))
        self._bytes += client.codec.encoded_bytes - before
        if self._bytes > MAX_REPLAY_BYTES:
            self._sent = None


class StageRequest(Struct, eq=False):
    visitor: Visitor
    inputs: dict[str, Any]
    params: dict[str, Any]
    stream: bool
    priority: int
    keep_items: bool
    arrived: float
    timed: bool = False  # its steps are wanted, even with no span
    followed: bool = False
    id: int = field(default_factory=ids.__next__)
    waited: float = 0.0
    hint: Hashable = None
    replica: "Replica | None" = None
    victims: tuple["Replica", ...] = ()  # the replicas that died with it on board
    mark: Mark | None = None
    tokens: list[int] = []
    credit: int = 0
    span: Span | None = None
    stepped: bool = False  # one of them has been reported
    epoch: int = 0  # of the stage, when it was last sent
    piped: bool = False
    output_wanted: bool = True
    supply: Supply | None = None
    tenant: str | None = None
    cache_salt: str | None = None
    crowd: int = 0  # as in Submit
    owner: Owner | None = None
    is_item: bool = False  # of an `each` map
    shared: SharedArguments | None = None  # what it has in common with the map's other items

    @property
    def paused(self) -> bool:
        return self.mark is not None and self.mark.cost - self.credit >= STREAM_WINDOW

    @property
    def has_started(self) -> bool:
        """Whether its stage is known to have given it a place in the batch."""
        return self.mark is not None or (self.supply is not None and self.supply.stream.started)

    def submit(self) -> Submit:
        resume = None if self.mark is None else Resume(self.mark, self.tokens, self.credit)
        inputs, params = self.inputs, self.params
        if self.shared:
            inputs, params = inputs | self.shared.inputs, params | self.shared.params
        return Submit(
            self.id, inputs, params, self.stream, self.priority, self.keep_items, resume,
            self.timed or self.span is not None, self.followed, self.piped, self.output_wanted,
            self.supply.input if self.supply else None, self.tenant, self.cache_salt, self.crowd,
        )  # fmt: skip
