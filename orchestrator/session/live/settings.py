"""What a caller decides about a live conversation."""

from msgspec import Struct

from ....stages.types.history import Message
from ...results import Request
from ..detection.endpoints import TurnDetection
from ..history import Item


class Settings(Struct, frozen=True):
    """A live conversation's settings. `request` has what all its turns share, such as `params`."""

    request: Request
    turn_detection: TurnDetection | None
    speak: bool
    instructions: str = ""  # A system message that goes before the history.

    def messages(self, items: list[Item]) -> list[Message]:
        system = [{"role": "system", "content": self.instructions}] if self.instructions else []
        return system + [item.message for item in items]
