"""`choices`: the answer walks a trie of the choices' tokens. Where the trie does not branch,
tokens are appended without asking the model."""

from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any

from ...transport.errors import InvalidRequest
from .answer import Answer


@dataclass
class Node:
    certain: str  # how every output at or below this node starts
    output: str | None = None  # set if a choice ends here
    children: dict[int, "Node"] = field(default_factory=dict)
    depth: int = 0  # of the root: the most tokens in a choice


class Tries:
    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        self._cached = lru_cache(maxsize=32)(self._build)

    def get(self, choices: list[str] | dict[str, str], spaced: bool) -> Node:
        """`spaced`: the prompt ends in a word, so the model may put a space before its choice."""
        pairs = choices.items() if isinstance(choices, dict) else zip(choices, choices, strict=True)
        return self._cached(tuple(pairs), spaced)

    def _build(self, pairs: tuple[tuple[str, str], ...], spaced: bool) -> Node:
        root = Node(pairs[0][1])
        forms = list(pairs)
        if spaced:
            forms += [(f" {text}", output) for text, output in pairs if not text[0].isspace()]
        encoded = self._tokenizer([text for text, _ in forms], add_special_tokens=False).input_ids
        for tokens, (text, output) in zip(encoded, forms, strict=True):
            if not tokens:
                raise InvalidRequest(f"choices: {text!r} has no tokens")
            root.depth = max(root.depth, len(tokens))
            node = root
            for token in tokens:
                node = node.children.setdefault(token, Node(output))
                while not output.startswith(node.certain):
                    node.certain = node.certain[:-1]
            if node.output is None:
                node.output = output
        return root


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
