"""From tokens to an answer's text, in deltas that never have to be taken back."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from .detokenizer import Detokenizer
from .stops import Stops

if TYPE_CHECKING:  # an openai stage imports this file, and loads no torch
    from torch import Tensor

THINK, END_THINK = "<think>", "</think>"


class Answer(ABC):
    text = ""  # the deltas so far, joined
    reasoning = ""
    thinking = False
    stopped = False
    warnings: Sequence[str] = ()

    def allowed(self) -> list[int] | None:
        """The tokens that may come next; None for all."""
        return None

    def restrict(self, logits: "Tensor") -> None:  # noqa: B027
        """Bans tokens in place, where too many are allowed for a list."""

    @abstractmethod
    def add(self, token: int) -> tuple[list[int], str]:
        """Takes the sampled token. Returns the tokens to append, and the new text."""

    def finish(self) -> str:
        """The text that was held back."""
        return ""

    def parsed(self) -> Any:
        """The finished text as a value, if it is JSON."""
        return None


class FreeAnswer(Answer):
    """Ends at an EOS token or a stop string. A leading reasoning block is kept out of the text."""

    def __init__(
        self,
        tokenizer: Any,
        special: frozenset[int],
        eos: frozenset[int],
        stop: list[str],
        thinking: bool,
        after: Sequence[int] = (),
    ) -> None:
        self._detokenizer = Detokenizer(tokenizer, after)
        self._special = special
        self._eos = eos
        self._stops = Stops(stop)
        self._held = ""
        self._begun = False  # it is settled where the answer starts
        self.thinking = self._thought = thinking

    def add(self, token: int) -> tuple[list[int], str]:
        if token in self._eos:
            self.stopped = True
        elif token not in self._special:
            self._held += self._detokenizer.add(token)
            return [token], self._release(last=False)
        return [token], ""

    def finish(self) -> str:
        self._held += self._detokenizer.finish()
        return self._release(last=True)

    def _release(self, last: bool) -> str:
        if not self._begun and not self._pass_reasoning(last):
            return ""
        end, found = self._stops.find(self._held)
        if found:  # the stop string stays held, so nothing that follows it gets out either
            self.stopped = True
        elif last:
            end = len(self._held)
        delta, self._held = self._held[:end], self._held[end:]
        self.text += delta
        return delta

    def _pass_reasoning(self, last: bool) -> bool:
        start = self._held.lstrip()
        if not self._thought and start.startswith(THINK):
            self.thinking = self._thought = True
            self._held = start.removeprefix(THINK)
        if self.thinking:
            thought, end, rest = self._held.partition(END_THINK)
            if not end:
                keep = len(thought) - _overlap(thought, END_THINK)
                self.reasoning += thought[:keep]
                self._held = thought[keep:]
                return False
            self.reasoning, self._held = (self.reasoning + thought).strip(), rest
            self.thinking = False
        if self._thought:
            self._held = self._held.lstrip()
            self._begun = bool(self._held)
        else:
            _, stops = self._stops.find(self._held)
            self._begun = last or stops or not THINK.startswith(start)
        return self._begun


def _overlap(text: str, marker: str) -> int:
    """How much of the end of `text` could be the start of `marker`."""
    longest = min(len(text), len(marker) - 1)
    return next((n for n in range(longest, 0, -1) if text.endswith(marker[:n])), 0)
