"""What a caller decides about a live conversation."""

from typing import Literal

from msgspec import Struct

from ....stages.types.history import Message
from ...results import Request
from ..detection.endpoints import TurnDetection


class Settings(Struct, frozen=True):
    """`request` has what every turn's request shares, such as its parameters."""

    request: Request
    turn_detection: TurnDetection | None
    speak: bool
    instructions: str = ""  # A system message that goes before the history.

    @property
    def scope(self) -> Literal["speech", "text"]:
        return "speech" if self.speak else "text"

    def messages(self, history: list[Message]) -> list[Message]:
        return [{"role": "system", "content": self.instructions}] * bool(
            self.instructions
        ) + history
