"""One request at one stage: all that another attempt would need."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Protocol

from ..stages.client import ids
from ..transport.errors import OmniError
from ..transport.messages import STREAM_WINDOW, Done, Mark, Resume, StageEvent, Submit

if TYPE_CHECKING:
    from .replica import Replica

OnRead = Callable[[], None]


class Visitor(Protocol):
    def on_event(self, name: str, event: StageEvent, on_read: OnRead | None) -> None: ...
    def on_done(self, name: str, done: Done) -> None: ...
    def on_error(self, name: str, error: OmniError) -> None: ...


@dataclass(slots=True, eq=False)
class Visit:
    visitor: Visitor
    inputs: dict[str, Any]
    params: dict[str, Any]
    stream: bool
    priority: int
    keep_items: bool
    arrived: float
    id: int = field(default_factory=ids.__next__)
    waited: float = 0.0
    hint: Hashable = None
    replica: "Replica | None" = None
    victims: tuple["Replica", ...] = ()  # the replicas that died with it on board
    mark: Mark | None = None
    tokens: list[int] = field(default_factory=list)
    credit: int = 0
    timed: bool = False
    epoch: int = 0  # of the stage, when it was last sent

    @property
    def paused(self) -> bool:
        return self.mark is not None and self.mark.cost - self.credit >= STREAM_WINDOW

    def submit(self) -> Submit:
        resume = None if self.mark is None else Resume(self.mark, self.tokens, self.credit)
        return Submit(
            self.id, self.inputs, self.params, self.stream, self.priority, self.keep_items, resume,
            self.timed,
        )  # fmt: skip
