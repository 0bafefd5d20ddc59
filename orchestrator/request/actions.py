"""The actions that `RequestState` asks for and `RequestRunner` performs.

A stage request is named by its `stage` and its `item`, which is None outside a map."""

from collections.abc import Callable
from typing import Any

from msgspec import Struct

from ...transport import messages
from ..results import ObservedEvent, Outcome

Ack = Callable[[], None]
"""A reader calls this once it has taken an event, so that the event's producer may go on."""


class SendToStage(Struct, frozen=True):
    """Send a request to a stage."""

    stage: str
    item: int | None
    message: messages.Submit


class CallHook(Struct, frozen=True):
    """Pass `value` to the user's function that `option` names, such as `when.call`."""

    stage: str
    option: str
    value: Any


class Feed(Struct, frozen=True):
    """Send a stage request more chunks of its streamed input."""

    stage: str
    chunks: list[Any]
    ended: bool


class GrantCredit(Struct, frozen=True):
    """Tell a stage request that its events have been read up to `cost`."""

    stage: str
    item: int | None
    cost: int


class Cancel(Struct, frozen=True):
    """Stop a stage request or a hook's call. `outcome` is what the timeline shows."""

    stage: str
    item: int | None
    outcome: str


class BeginMap(Struct, frozen=True):
    """Tell a stage which arguments all items of a map have in common."""

    stage: str
    inputs: dict[str, Any]
    params: dict[str, Any]


class EndMap(Struct, frozen=True):
    """Tell a stage that a map has no more items."""

    stage: str


class AdjustBacklog(Struct, frozen=True):
    """Count `size` more bytes in a stage's backlog, or fewer if it is negative."""

    stage: str
    size: int


class StartStallTimer(Struct, frozen=True):
    """Start the stall timer of a stage that waits for a reader."""

    stage: str


class NotifyCaller(Struct, frozen=True):
    """Give the caller an event. Once the caller takes it, calling `ack` is the next input."""

    event: ObservedEvent
    ack: Ack | None = None


class Finish(Struct, frozen=True):
    """End the request. This is always the last action."""

    outcome: Outcome


_ForStages = SendToStage | CallHook | Feed | GrantCredit | Cancel | BeginMap | EndMap
Action = _ForStages | AdjustBacklog | StartStallTimer | NotifyCaller | Finish
