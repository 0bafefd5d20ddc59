"""Checks the tiny model's answers against stock transformers."""

import numpy as np
import torch
from numpy.typing import NDArray
from transformers import AutoModelForCausalLM

NEAR_TIE = 1e-3  # Of two logits that are this close, rounding may choose either.


class Wrong(Exception):
    """The server's answer is not the expected one."""


def expect(got: object, wanted: object) -> None:
    if got != wanted:
        raise Wrong(f"expected {wanted!r:.200}, got {got!r:.200}")


def _tokens(text: str) -> list[int]:
    return [int(word.removeprefix("w")) for word in text.split()]


class Reference:
    """The model that the server has loaded, in this process."""

    def __init__(self, folder: str) -> None:
        torch.set_num_threads(1)
        self._model = AutoModelForCausalLM.from_pretrained(folder).requires_grad_(False)

    def check(self, prompt: str, answer: str, length: int) -> None:
        """Raise `Wrong` unless `answer` is the prompt's next `length` greedy tokens."""
        tokens = _tokens(answer)
        expect(len(tokens), length)
        logits = self._model(torch.tensor([_tokens(prompt) + tokens[:-1]])).logits[0, -length:]
        if (logits.amax(-1) - logits[range(length), tokens]).max() > NEAR_TIE:
            raise Wrong(f"{answer!r} is not the greedy answer to {prompt!r}")

    def embedding(self, text: str) -> NDArray[np.float32]:
        """Return the last token's state, by which sentence-transformers pools a causal model."""
        states = self._model.model(torch.tensor([_tokens(text)])).last_hidden_state
        return np.asarray(states[0, -1])
