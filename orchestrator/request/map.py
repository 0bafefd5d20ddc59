"""A stage with `each`: one visit for each item, side by side, and gathered in order."""

import time
from collections import Counter, deque
from dataclasses import dataclass, field
from functools import partial
from typing import TYPE_CHECKING, Any

from msgspec import structs

from ...stages.options.common import MAX_SEED
from ...transport.errors import OmniError, copy_of
from ...transport.messages import STREAM_WINDOW, Chunk, Done, StageEvent, StageStats, TextDelta
from ...transport.values.copying import size_of
from ..pool.pool import StagePool
from ..pool.shared_arguments import SharedArguments
from ..pool.stage_request import StageRequest
from ..results import ItemDone
from .streams import OnRead, Pieces

if TYPE_CHECKING:
    from .runner import RequestRunner


@dataclass(slots=True, eq=False)
class _Item:
    spread: "MapNode"
    index: int
    visit: StageRequest | None = None
    held: list[tuple[StageEvent, OnRead | None]] = field(default_factory=list)
    done: Done | None = None
    output: Any = None

    def on_event(self, name: str, event: StageEvent, on_read: OnRead | None) -> None:
        self.spread.on_event(self, structs.replace(event, item=self.index), on_read)

    def on_done(self, name: str, done: Done) -> None:
        self.spread.on_done(self, done)

    def on_error(self, name: str, error: OmniError) -> None:
        self.spread.on_error(self, error)


class MapNode:
    """`pieces` are the items: each the value of the input `streamed`, or else a dict of inputs."""

    def __init__(
        self,
        flight: "RequestRunner",
        stage: StagePool,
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
        self._unread_bytes = 0  # of outputs that only the caller's unread events keep in memory
        self._shared: SharedArguments | None = None
        self._stats: StageStats | None = None
        self._settled: dict[str, Any] = {}
        self._pumping = self._over = False

    @property
    def paused(self) -> bool:
        """Whether it waits for the caller to read."""
        requests = (item.visit for item in self._open if item.visit)
        held_back = self._unread_bytes >= STREAM_WINDOW and bool(self._pieces.waiting)
        return held_back or any(map(self._stage.is_paused, requests))

    def pump(self) -> None:
        """Hands on what is next in order, and begins what there is room for."""
        if self._pumping:  # a reader, or a visit that fails at once, comes back here
            return
        self._pumping = True
        try:
            while not self._over and (self._hand_on() or self._begin()):
                pass
            if not (self._over or self._open or self._pieces.waiting) and self._pieces.ended:
                self._end()
                stats = self._stats or StageStats(0, 0, 0, 0)
                self._flight.on_gathered(self._stage.name, self._outputs, stats, self._settled)
        except Exception as error:
            self._flight.crash(error)
        finally:
            self._pumping = False

    def _begin(self) -> bool:
        # So many keep its batches full, and a long list does not go before all other requests.
        if not self._pieces.waiting or self._begun - self._read >= 2 * self._stage.capacity:
            return False
        if self._unread_bytes >= STREAM_WINDOW:
            self._flight.on_pause(self._stage.name)
            return False
        piece = self._pieces.waiting.popleft()
        own = {self._streamed: piece} if self._streamed else piece
        inputs, params = self._inputs | own, dict(self._params)
        if self._stage.options.seeded and own.get("seed") is None:
            _shift_seed(inputs, params, self._begun)
        if self._shared is None:
            common = {name: value for name, value in self._inputs.items() if name not in own}
            self._shared = SharedArguments(common, self._params)
        self._open.append(item := _Item(self, self._begun))
        self._begun += 1
        item.visit = self._flight.visit_for(self._stage.name, item, inputs, params)
        item.visit.is_item = True
        if self._shared.inputs or self._shared.params:
            item.visit.shared = self._shared
        self._stage.submit(item.visit)
        return True

    def _hand_on(self) -> bool:
        if not self._open:
            return False
        item, name = self._open[0], self._stage.name
        held, item.held = item.held, []
        for event, on_read in held:
            self._flight.tell(name, event, on_read)
        if item.done is None or self._over:
            return False
        self._open.popleft()
        on_shown = None
        if self._outputs is not None:
            self._outputs.append(item.output)
        elif self._flight.has_listener:
            self._unread_bytes += (size := size_of(item.output))
            on_shown = partial(self._on_shown, size)
        self._stats = _summed(self._stats, item.done.stats)
        self._settled = self._settled or item.done.params
        done = ItemDone(name, item.index, item.output)
        self._flight.on_item(done, item.done.warnings, self._on_read, on_shown)
        return True

    def _on_shown(self, size: int) -> None:
        self._unread_bytes -= size
        self._flight.read_at = time.monotonic()
        self.pump()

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
        try:
            item.output = self._stage.output(done)
        except OmniError as error:
            self.on_error(item, error)
            return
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

    def _end(self) -> None:
        self._over = True
        self._stage.end_map(self._flight)
        if self._shared:
            self._shared.close()

    def cancel(self) -> None:
        self._end()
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
