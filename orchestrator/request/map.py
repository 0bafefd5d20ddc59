"""The node of a stage with `each`, which runs once for every item of a list or a stream."""

from collections import deque
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from msgspec import structs

from ...stages.options.common import MAX_SEED
from ...transport.errors import OmniError, copy_of
from ...transport.messages import STREAM_WINDOW, Chunk, Done, StageEvent, StageStats, TextDelta
from ...transport.values.copying import size_of
from ..results import ItemDone
from .actions import Ack, BeginMap, Cancel, EndMap, StartStallTimer
from .nodes import Node, Parent, StageView, Values
from .streams import Stream


@dataclass(slots=True)
class _Item:
    """An item that has been submitted, and whose output has not been published yet."""

    held: list[tuple[StageEvent, Ack | None]] = field(default_factory=list)
    done: Done | None = None
    output: Any = None


class MapNode(Node):
    """Sends each item to the stage as its own request, and publishes the outputs in order.

    At most twice the stage's capacity are under way or unused at once. That keeps the stage's
    batches full, and a long list cannot starve other requests. The items are `items`, each a
    mapping of inputs, or the chunks of a stream. Unless `keeps_outputs`, nothing reads the gathered
    list, so an output is dropped once it is published."""

    def __init__(
        self,
        parent: Parent,
        stage: str,
        inputs: Values,
        params: Values,
        *,
        view: StageView,
        items: list[Values] | Stream,
        keeps_outputs: bool,
        has_listener: bool,
    ) -> None:
        super().__init__(parent, stage, inputs, params)
        self._view = view
        self._stream = items if isinstance(items, Stream) else None
        self._waiting = items.chunks if isinstance(items, Stream) else deque(items)
        self._outputs: list[Any] | None = [] if keeps_outputs else None
        self._has_listener = has_listener
        self._open: dict[int | None, _Item] = {}
        self._submitted = self._published = self._used = 0
        self._unread_bytes = 0  # of the outputs that only the caller's unread events keep alive
        self._total = Done(0, {}, StageStats(0, 0, 0, 0), {}, [])  # of the published items
        self._advancing = self._ended = False

    def start(self) -> None:
        self.feed()

    def feed(self) -> None:
        """Publish the items that are next in order, and submit those that there is room for."""
        if self._advancing:  # publishing an item can acknowledge it at once, which comes back here
            return
        self._advancing = True
        while not self._ended and (self._publish_next() or self._submit_next()):
            pass
        self._advancing = False
        more_may_come = self._stream is not None and not self._stream.ended
        if not (self._ended or self._open or self._waiting or more_may_come):
            self.cancel("done")
            self.parent.complete(self.stage, self._outputs, self._total)

    def _submit_next(self) -> bool:
        index = self._submitted
        self.paused = bool(self._waiting) and self._unread_bytes >= STREAM_WINDOW
        if not self._waiting or index - self._used >= 2 * self._view.capacity:
            return False
        if self.paused:
            self.parent.act(StartStallTimer(self.stage))
            return False
        item = self._waiting.popleft()
        own = {self._stream.input: item} if self._stream else item
        if not index:
            common = {name: value for name, value in self.inputs.items() if name not in own}
            self.parent.act(BeginMap(self.stage, common, self.params))
        inputs, params = self.inputs | own, dict(self.params)
        if self._view.options.seeded and own.get("seed") is None:
            _shift_seed(inputs, params, index)
        self._open[index] = _Item()
        self._submitted += 1
        self.parent.submit(self.stage, index, inputs, params)
        return True

    def _publish_next(self) -> bool:
        index = self._published
        if (item := self._open.get(index)) is None:
            return False
        held, item.held = item.held, []
        for event, ack in held:
            self.parent.show(self.stage, event, ack)
        if item.done is None or self._ended:
            return False
        del self._open[index]
        self._published += 1
        on_shown = None
        if self._outputs is not None:
            self._outputs.append(item.output)
        elif self._has_listener:
            size = size_of(item.output)
            self._unread_bytes += size
            on_shown = partial(self._on_shown, size)
        stats = self._total.stats.plus(item.done.stats) if index else item.done.stats
        self._total = Done(0, {}, stats, self._total.params or item.done.params, [])
        done = ItemDone(self.stage, index, item.output)
        self.parent.publish_item(done, item.done.warnings, self._on_used, on_shown)
        return True

    def _on_shown(self, size: int) -> None:
        self._unread_bytes -= size
        self.feed()

    def _on_used(self) -> None:
        self._used += 1
        if self._stream:
            self._stream.on_used(self._used)
        self.feed()

    def on_event(self, item: int | None, event: StageEvent, ack: Ack | None) -> None:
        """Hold an item's text and chunks back until the items before it are published."""
        event, held = structs.replace(event, item=item), self._open[item].held
        if item != self._published and (held or isinstance(event, TextDelta | Chunk)):
            held.append((event, ack))
        else:
            self.parent.show(self.stage, event, ack)

    def on_done(self, item: int | None, output: Any, done: Done) -> None:
        self._open[item].output, self._open[item].done = output, done
        self.feed()

    def on_error(self, item: int | None, error: OmniError) -> None:
        self.parent.fail_stage(self.stage, copy_of(error, f"item {item}: {error}"))

    def cancel(self, outcome: str) -> None:
        self._ended = True
        while self._open:
            self.parent.act(Cancel(self.stage, self._open.popitem()[0], outcome))
        self.parent.act(EndMap(self.stage))


def _shift_seed(inputs: Values, params: Values, index: int) -> None:
    """Give an item its own seed, such that no two of the `n` outputs of any items share one."""
    holder = inputs if "seed" in inputs else params
    seed, count = holder["seed"], (params | inputs).get("n")
    if type(seed) is int and 0 <= seed <= MAX_SEED:  # the stage refuses any other seed
        stride = count if type(count) is int else 1
        holder["seed"] = (seed + index * stride) % (MAX_SEED + 1)
