"""`choices`: the answer walks a trie of the choices' tokens. Where the trie does not branch,
tokens are appended without asking the model."""

from collections import defaultdict
from functools import cached_property, lru_cache
from os.path import commonprefix
from typing import Any

from ....transport.errors import InvalidRequest
from .answer import Answer

Form = tuple[list[int], str]  # a choice's tokens, and its output


class Node:
    """The choices that share their first `level` tokens. Its children are made when an answer
    gets here, so a long list costs little more than tokenizing it."""

    def __init__(self, forms: list[Form], level: int = 0) -> None:
        self._forms, self._level = forms, level
        self.depth = max(len(tokens) for tokens, _ in forms)  # the most tokens in a choice
        self.output = next((output for tokens, output in forms if len(tokens) == level), None)

    @cached_property
    def certain(self) -> str:
        """How every output at or below this node starts."""
        return commonprefix([output for _, output in self._forms])  # noqa: RUF071

    @cached_property
    def children(self) -> dict[int, "Node"]:
        groups = defaultdict(list)
        for tokens, output in self._forms:
            if len(tokens) > self._level:
                groups[tokens[self._level]].append((tokens, output))
        return {token: Node(forms, self._level + 1) for token, forms in groups.items()}


class Tries:
    def __init__(self, tokenizer: Any, vocabulary: int) -> None:
        self._vocabulary = vocabulary
        self._tokenizer = tokenizer
        self._cached = lru_cache(maxsize=32)(self._build)

    def get(self, choices: list[str] | dict[str, str], spaced: bool) -> Node:
        """`spaced`: the prompt ends in a word, so the model may put a space before its choice."""
        pairs = choices.items() if isinstance(choices, dict) else zip(choices, choices, strict=True)
        return self._cached(tuple(pairs), spaced)

    def _build(self, pairs: tuple[tuple[str, str], ...], spaced: bool) -> Node:
        forms = list(pairs)
        if spaced:
            forms += [(f" {text}", output) for text, output in pairs if not text[0].isspace()]
        encoded = self._tokenizer([text for text, _ in forms], add_special_tokens=False).input_ids
        if not all(encoded):
            raise InvalidRequest("choices: one of them has no tokens")
        if (highest := max(map(max, encoded))) >= self._vocabulary:
            raise InvalidRequest(f"choices: the model lacks their token {highest}")
        return Node([(tokens, output) for tokens, (_, output) in zip(encoded, forms, strict=True)])


class ChosenAnswer(Answer):
    def __init__(self, root: Node) -> None:
        self._node = root

    def allowed(self) -> list[int] | None:
        # Where one choice ends inside another, any token that leaves the longer picks the shorter.
        return list(self._node.children) if self._node.output is None else None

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
        delta, self.text = text[len(self.text) :], text
        return tokens, delta
