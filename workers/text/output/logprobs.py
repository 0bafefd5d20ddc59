"""Describes tokens and their log-probabilities in the form of OpenAI's API."""

from collections.abc import Callable
from typing import Any

from llguidance import LLTokenizer
from torch import Tensor

_LEAST = -9999.0  # JSON has no infinity, and OpenAI's API gives this in its place.


class TokenLogprobs:
    """Collects an entry for each token of the text, until the text that it makes is released."""

    def __init__(self, table: LLTokenizer, adds_text: Callable[[int], bool]) -> None:
        self._table, self._adds_text = table, adds_text
        self.released: list[dict[str, Any]] = []
        self.waiting: list[dict[str, Any]] = []

    def add(self, token: int, logprob: Tensor, top: Tensor, top_ids: Tensor) -> None:
        if self._adds_text(token):
            others = list(map(self._entry, top_ids.tolist(), top.tolist()))
            self.waiting.append(self._entry(token, float(logprob)) | {"top_logprobs": others})

    def release(self) -> list[dict[str, Any]]:
        entries, self.waiting = self.waiting, []
        self.released += entries
        return entries

    def _entry(self, token: int, logprob: float) -> dict[str, Any]:
        data = self._table.decode_bytes([token]) if token < self._table.vocab_size else b""
        text = data.decode(errors="replace")
        return {"token": text, "logprob": max(logprob, _LEAST), "bytes": list(data)}
