"""An answer in the history, which an interruption cuts down to what was heard."""

from ...request.sentences import Clauses
from ..history import Item

_CHARACTERS_A_SECOND = 15  # Of speech, for a voice that does not say what each clip holds.


class Spoken(Item):
    """An assistant's item. It knows when each clause begins in the answer's sound."""

    def __init__(self, has_sound: bool) -> None:
        super().__init__({"role": "assistant", "content": ""})
        self.has_sound = has_sound
        self.text = ""  # All that was written.
        self.seconds = 0.0  # All the sound that was sent.
        self.is_whole = False
        self._clauses: list[tuple[float, str]] = []  # The second at which each begins.
        self._heard_s: float | None = None

    def add_sound(self, seconds: float, clause: str | None) -> None:
        """Count a clip. `clause` is the text whose sound begins with it, if that is known."""
        if clause is not None:
            self._clauses.append((self.seconds, clause))
        self.seconds += seconds

    def cut(self, seconds: float) -> None:
        """Keep only the clauses that had begun after this much of the sound."""
        self._heard_s = seconds
        self.settle()

    @property
    def is_cut(self) -> bool:
        return self._heard_s is not None

    def settle(self) -> None:
        """Make the message from what is known by now."""
        self.replace({"role": "assistant", "content": self._heard()})

    def _heard(self) -> str:
        if not self.has_sound or (self.is_whole and self._heard_s is None):
            return self.text
        until = self.seconds if self._heard_s is None else min(self._heard_s, self.seconds)
        clauses = self._clauses or self._estimated_clauses()
        begun = [text for start, text in clauses if start < until]
        return (
            self.text if self.is_whole and begun and len(begun) == len(clauses) else " ".join(begun)
        )

    def _estimated_clauses(self) -> list[tuple[float, str]]:
        texts, clauses, characters = Clauses().split(self.text), [], 0
        total = sum(map(len, texts))
        rate = total / self.seconds if self.is_whole and self.seconds else _CHARACTERS_A_SECOND
        for text in texts:
            clauses.append((characters / rate, text))
            characters += len(text)
        return clauses
