"""Constrains an answer to `choices`, by walking a trie of the choices' tokens.

Where the trie does not branch, tokens are appended without asking the model."""

import math
from collections import defaultdict
from dataclasses import dataclass
from functools import cached_property
from os.path import commonprefix
from typing import Any

from torch import Tensor

from ....transport.errors import InvalidRequest
from .answer import Answer

Choice = tuple[list[int], str]  # A choice's tokens, and the text that it outputs.


class Node:
    """The choices that share their first `level` tokens.

    Children are built when an answer reaches the node, so a long list of choices costs little more
    than tokenizing it."""

    def __init__(self, choices: list[Choice], level: int = 0) -> None:
        self._choices, self._level = choices, level
        self.depth = max(len(tokens) for tokens, _ in choices)  # The most tokens in a choice.
        self.output = next((output for tokens, output in choices if len(tokens) == level), None)

    @cached_property
    def certain(self) -> str:
        """The common prefix of all outputs at or below this node."""
        return commonprefix([output for _, output in self._choices])  # noqa: RUF071

    @cached_property
    def children(self) -> dict[int, "Node"]:
        groups = defaultdict(list)
        for tokens, output in self._choices:
            if len(tokens) > self._level:
                groups[tokens[self._level]].append((tokens, output))
        return {token: Node(choices, self._level + 1) for token, choices in groups.items()}


def build_trie(
    tokenizer: Any, vocab_size: int, pairs: tuple[tuple[str, str], ...], spaced: bool
) -> Node:
    """Build the trie of `pairs`, each a text for the model to write and the output that it gives.

    With `spaced`, the prompt ends in a word, so the model may put a space before its choice."""
    choices = list(pairs)
    if spaced:
        choices += [(f" {text}", output) for text, output in pairs if not text[0].isspace()]
    encoded = tokenizer([text for text, _ in choices], add_special_tokens=False).input_ids
    if not all(encoded):
        raise InvalidRequest("choices: a choice has no tokens")
    if (highest := max(map(max, encoded))) >= vocab_size:
        raise InvalidRequest(f"choices: the model lacks their token {highest}")
    return Node([(tokens, output) for tokens, (_, output) in zip(encoded, choices, strict=True)])


@dataclass
class ChoiceAnswer(Answer):
    """An answer that is one of a list. Its text streams as soon as all remaining choices agree."""

    _node: Node
    _sent = 0  # Characters.

    def restrict(self, logits: Tensor) -> None:
        # Where one choice ends inside another, any token that leaves the longer picks the shorter.
        if self._node.output is None:
            allowed = list(self._node.children)
            scores = logits[allowed]
            logits.fill_(-math.inf)[allowed] = scores

    def add(self, token: int) -> tuple[list[int], str]:
        node, tokens = self._node, []
        if token in node.children:
            node, tokens = node.children[token], [token]
            while node.output is None and len(node.children) == 1:
                ((token, node),) = node.children.items()
                tokens.append(token)
        self._node = node
        self.stopped = not tokens or not node.children
        text = node.output if self.stopped and node.output is not None else node.certain
        delta, self._sent = text[self._sent :], len(text)
        return tokens, delta
