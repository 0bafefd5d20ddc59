"""A stage with `each`: one visit for each item, side by side, and gathered in order."""

from collections import Counter, deque
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from msgspec import structs

from ..stages.options import MAX_SEED
from ..transport.errors import OmniError, copy_of
from ..transport.messages import Chunk, Done, StageEvent, StageStats, TextDelta
from .stage import Stage
from .stream import OnRead, Pieces
from .visit import Visit

if TYPE_CHECKING:
    from .flight import Flight


@dataclass(slots=True, eq=False)
class _Item:
    spread: "Spread"
    index: int
    visit: Visit | None = None
    held: list[tuple[StageEvent, OnRead | None]] = field(default_factory=list)
    done: Done | None = None

    def on_event(self, name: str, event: StageEvent, on_read: OnRead | None) -> None:
        self.spread.on_event(self, structs.replace(event, item=self.index), on_read)

    def on_done(self, name: str, done: Done) -> None:
        self.spread.on_done(self, done)

    def on_error(self, name: str, error: OmniError) -> None:
        self.spread.on_error(self, error)


class Spread:
    """`pieces` are the items: each the value of the input `streamed`, or else a dict of inputs."""

    def __init__(
        self,
        flight: "Flight",
        stage: Stage,
        inputs: dict[str, Any],
        params: dict[str, Any],
        pieces: Pieces,
        streamed: str | None,
        keep: bool,
    ) -> None:
        self._flight = flight
        self._stage = stage
        self._inputs = inputs
        self._params = params
        self._pieces = pieces
        self._streamed = streamed
        self._outputs: list[Any] | None = [] if keep else None
        self._open: deque[_Item] = deque()  # begun, and not yet handed on
        self._begun = self._read = 0
        self._stats: StageStats | None = None
        self._settled: dict[str, Any] = {}
        self._pumping = self._over = False

    def pump(self) -> None:
        """Hands on what is next in order, and begins what there is room for."""
        if self._pumping:  # a reader, or a visit that fails at once, comes back here
            return
        self._pumping = True
        try:
            while not self._over and (self._hand_on() or self._begin()):
                pass
        finally:
            self._pumping = False
        if not (self._over or self._open or self._pieces.waiting) and self._pieces.ended:
            self._over = True
            stats = self._stats or StageStats(0, 0, 0, 0)
            self._flight.on_gathered(self._stage.name, self._outputs, stats, self._settled)

    def _begin(self) -> bool:
        # So many keep its batches full, and a long list does not go before all other requests.
        if not self._pieces.waiting or self._begun - self._read >= 2 * self._stage.places:
            return False
        piece = self._pieces.waiting.popleft()
        own = {self._streamed: piece} if self._streamed else piece
        inputs, params = self._inputs | own, dict(self._params)
        if self._stage.options.seeded and own.get("seed") is None:
            _shift_seed(inputs, params, self._begun)
        self._open.append(item := _Item(self, self._begun))
        self._begun += 1
        item.visit = self._flight.visit_for(self._stage.name, item, inputs, params)
        self._stage.submit(item.visit)
        return True

    def _hand_on(self) -> bool:
        if not self._open:
            return False
        item, name = self._open[0], self._stage.name
        held, item.held = item.held, []
        for event, on_read in held:
            self._flight.tell(name, event, on_read)
        if item.done is None:
            return False
        self._open.popleft()
        output = self._stage.output(item.done)
        if self._outputs is not None:
            self._outputs.append(output)
        self._stats = _summed(self._stats, item.done.stats)
        self._settled = self._settled or item.done.params
        self._flight.on_item(name, item.index, output, item.done.warnings, self._on_read)
        return True

    def _on_read(self) -> None:
        self._read += 1
        self._pieces.used(self._read)
        self.pump()

    def on_event(self, item: _Item, event: StageEvent, on_read: OnRead | None) -> None:
        """Text and chunks wait until the items before theirs are through."""
        if item is self._open[0] or not (isinstance(event, TextDelta | Chunk) or item.held):
            self._flight.tell(self._stage.name, event, on_read)
        else:
            item.held.append((event, on_read))

    def on_done(self, item: _Item, done: Done) -> None:
        self._leave(item, "done")
        item.done = done
        self.pump()

    def on_error(self, item: _Item, error: OmniError) -> None:
        self._leave(item, type(error).__name__)
        self.cancel()
        self._flight.on_error(self._stage.name, copy_of(error, f"item {item.index}: {error}"))

    def _leave(self, item: _Item, outcome: str) -> None:
        if item.visit and item.visit.span:
            item.visit.span.end(outcome)
        item.visit = None

    def cancel(self) -> None:
        self._over = True
        while self._open:
            item = self._open.pop()
            if item.visit:
                self._stage.cancel(item.visit)
                self._leave(item, "Aborted")


def _shift_seed(inputs: dict[str, Any], params: dict[str, Any], index: int) -> None:
    """Items differ as the outputs of `n` do, and no two outputs share a seed."""
    home = inputs if "seed" in inputs else params
    count = (params | inputs).get("n")
    if type(home["seed"]) is int and 0 <= home["seed"] <= MAX_SEED:  # or the stage refuses it
        stride = count if type(count) is int else 1
        home["seed"] = (home["seed"] + index * stride) % (MAX_SEED + 1)


def _summed(total: StageStats | None, more: StageStats) -> StageStats:
    if total is None:
        return more

    def added(a: dict[str, Any] | None, b: dict[str, Any] | None) -> dict[str, Any] | None:
        counter = Counter(a)
        counter.update(b)
        return dict(counter) or None

    return StageStats(
        total.queue_s + more.queue_s,
        total.run_s + more.run_s,
        max(total.largest_batch, more.largest_batch),
        max(total.peak_memory_mb, more.peak_memory_mb),
        added(total.seconds, more.seconds),
        added(total.counts, more.counts),
    )
