"""Streams the part of a transcript or an answer that can no longer change."""

from collections.abc import Callable
from itertools import takewhile
from typing import Any

from torch import Tensor, nn

from ...model.merged.steps import Observer, SteppedCall


class Transcript(Observer):
    """Gives `send` each addition to the text. A model that decodes in windows calls `settle`."""

    field = "text"

    def __init__(self, tokenizer: Any, send: Callable[[str], None]) -> None:
        self._tokenizer, self._send = tokenizer, send
        self.successor = Observer()  # Follows another model's loop, such as an omni model's talker.
        self._sent = ""
        self._writer: nn.Module | None = None
        self._agreed: list[int] = []
        self._settled = ""  # The text of the earlier windows.
        # Cuts a window's tokens down to those that will be kept.
        self.kept: Callable[[list[int]], list[int]] = lambda tokens: tokens

    @classmethod
    def current(cls) -> "Transcript | None":
        """Return the transcript of the call that is running, if that is streamed."""
        call = SteppedCall.current()
        return call.observer if call is not None and isinstance(call.observer, cls) else None

    def on_loop(self, model: nn.Module) -> None:
        self._writer = self._writer or model
        self._start: int | None = None
        self._ended: list[list[int]] = []
        if model is not self._writer and (call := SteppedCall.current()) is not None:
            self.settle(self.text(self._agreed).rstrip("\ufffd"))
            call.observer = self.successor

    def on_tokens(self, model: nn.Module, rows: Tensor, ended: Tensor) -> None:
        """Send what all beams agree on. One that has ended may still turn out to be the best."""
        if self._start is None:
            self._start = rows.shape[1] - 1
        # A beam search ranks at least twice as many candidates as it has beams.
        ranked = [*zip(rows[:, self._start :].tolist(), ended.tolist(), strict=True)]
        beams = max(1, len(ranked) // 2)
        self._ended += [row for row, ends in ranked[:beams] if ends]
        running = [row for row, ends in ranked if not ends][:beams]
        agreed = self._agreed = self.kept(_common_start(running + self._ended))
        # A token can complete a character, or make the tokenizer drop the space before it.
        texts = [self.text(agreed), self.text(agreed[:-1])]
        self._extend(self._settled + "".join(_common_start(texts)).rstrip("\ufffd"))

    def settle(self, text: str) -> None:
        """Add a window's final text."""
        self._settled += text
        self._extend(self._settled)

    def finish(self, text: str) -> bool:
        """Send the rest of the final text, and return whether that extends what was sent."""
        self._extend(text)
        return self._sent == text

    def text(self, tokens: list[int]) -> str:
        return str(self._tokenizer.decode(tokens, skip_special_tokens=True))

    def _extend(self, text: str) -> None:
        if (text := text.strip()).startswith(self._sent) and text != self._sent:
            self._send(text[len(self._sent) :])
            self._sent = text


def _common_start(sequences: list[Any]) -> list[Any]:
    pairs = zip(min(sequences), max(sequences), strict=False)  # All others lie between these two.
    return [first for first, _ in takewhile(lambda pair: pair[0] == pair[1], pairs)]
