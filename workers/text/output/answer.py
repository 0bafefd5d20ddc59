"""Turns sampled tokens into an answer's text, in deltas that never have to be taken back."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from ...model.reasoning import ReasoningSplitter
from .detokenizer import Detokenizer
from .stops import Stops


@dataclass(kw_only=True)
class Answer(ABC):
    """Decides which tokens may come next, what text they make, and when the text is complete."""

    splitter: ReasoningSplitter = field(default_factory=ReasoningSplitter)
    warnings: Sequence[str] = ()
    calls: list[tuple[str, dict[str, Any]]] = field(default_factory=list)  # Names and arguments.
    stopped = False
    problem = ""  # `finish` sets it if the text was cut where it cannot end.

    def restrict(self, logits: Tensor) -> None:  # noqa: B027
        """Ban, in place, the tokens that may not come next."""

    @abstractmethod
    def add(self, token: int) -> tuple[list[int], str]:
        """Take the sampled token. Return the tokens to append, and the new text."""

    def finish(self) -> str:
        """Return the text that was held back."""
        return ""


@dataclass
class FreeAnswer(Answer):
    """Free text, which ends at an EOS token or before a stop string."""

    detokenizer: Detokenizer
    stops: Stops
    is_special: Callable[[int], bool] = lambda token: False  # Such a token adds no text.
    eos: frozenset[int] = frozenset()
    _held = ""  # Text that may be the start of a stop string.

    def add(self, token: int) -> tuple[list[int], str]:
        if token in self.eos:
            self.stopped = True
        elif not self.is_special(token):
            return [token], self.release(self.detokenizer.add(token), last=False)
        return [token], ""

    def finish(self) -> str:
        return self.release(self.detokenizer.finish(), last=True)

    def release(self, text: str, last: bool) -> str:
        """Return the text that is neither reasoning nor the possible start of a stop string."""
        self._held += self.splitter.add(text, last)
        if self.stops.find(self.splitter.undecided)[1]:  # The text stops before a block can open.
            self._held += self.splitter.add("", last=True)
        end, found = self.stops.find(self._held)
        if found:  # The stop string stays held, so nothing after it gets out either.
            self.stopped = True
        elif last:
            end = len(self._held)
        delta, self._held = self._held[:end], self._held[end:]
        return delta
