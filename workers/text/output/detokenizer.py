"""Incremental detokenization. `omnistage.plugin` imports this file, so it must not load torch."""

from collections.abc import Sequence
from typing import Any

_BROKEN = "\N{REPLACEMENT CHARACTER}"  # What an incomplete UTF-8 character decodes to.
_WINDOW = 16


class Detokenizer:
    """Turns tokens into text deltas that never split a character and are never taken back.

    Each call decodes only a short window of tokens, so the total cost is linear. `after` holds the
    tokens that the text continues. Without them, a tokenizer such as SentencePiece's drops the
    space before the first word."""

    def __init__(self, tokenizer: Any, after: Sequence[int] = ()) -> None:
        self._tokenizer = tokenizer
        ends = (list(after[-count:]) for count in range(1, 5))  # A character has up to 4 bytes.
        self._window = next((end for end in ends if _BROKEN not in self._decode(end)), [])
        self._context = len(self._window)  # Leading tokens that only keep the spacing right.
        self._sent = len(self._decode(self._window))  # Characters of the window already returned.

    def _decode(self, tokens: list[int]) -> str:
        return str(self._tokenizer.decode(tokens, clean_up_tokenization_spaces=False))

    def add(self, token: int) -> str:
        """Return the text that `token` completes, which may be empty."""
        self._window.append(token)
        text = self._decode(self._window)
        final = len(text.rstrip(_BROKEN))  # The rest may be the start of a character.
        stuck = len(self._window) - self._context > _WINDOW  # A run of invalid bytes does this.
        if stuck:
            final = max(final, len(text) - 3)
        delta, self._sent = text[self._sent : final], max(final, self._sent)
        if stuck or (delta and final == len(text)):
            held = len(text) - self._sent
            self._window = self._window[-_WINDOW // 2 if stuck else self._context :]
            self._context = len(self._window)
            self._sent = len(self._decode(self._window)) - held
        return delta

    def finish(self) -> str:
        """Return the text that was held back."""
        return self._decode(self._window)[self._sent :]
