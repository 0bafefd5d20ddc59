"""Learns the syntax of a model's tool calls, by rendering sample calls through its chat template.

Whatever surrounds the samples' names and values in the rendered text is the syntax."""

import json
import re
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass
from itertools import takewhile
from typing import Any

from ....transport.errors import InvalidRequest
from ..messages import Messages

# These stand for a tool's name and for a call's id, also within a learned syntax.
NAME, ID = "qzsample", "qz0000001"
_TEXT, _QUESTION = "qzanswer", {"role": "user", "content": "qzquestion"}
_MIXED = {"qza": "qzfirst", "qzb": 70707, "qzc": "qzlast"}
_TYPES = {"qza": "string", "qzb": "integer", "qzc": "string"}
_SAMPLE = {
    "name": NAME,
    "description": "A sample.",
    "parameters": {
        "type": "object",
        "properties": {key: {"type": kind, "description": key} for key, kind in _TYPES.items()},
        "required": [],
    },
}
_TAG = re.compile(r"<[^<>]+>|\[[A-Z_]+\]")
# Renders messages, given tools in OpenAI's form and whether to add the generation prompt.
Render = Callable[[Messages, list[dict[str, Any]] | None, bool], str]


@dataclass(frozen=True)
class KeyValues:
    """Arguments that are written one by one, as in XML or Python, and not as one JSON object."""

    separator: str  # From a value's end to the next key.
    string: tuple[str, str]  # From a key to its string, and after the string.
    other: tuple[str, str]  # The same for a value of any other type.
    none: str  # What follows the name, in place of `opening` and `end`, if there is no argument.


@dataclass(frozen=True)
class Syntax:
    """Calls are `head call (between call)* close`, and a call is `name opening arguments end`."""

    head: str
    opening: str
    end: str
    between: str | None  # None if the template renders only one call.
    close: str
    trigger: str  # The start of `head`, by which a call is told from text.
    pairs: KeyValues | None = None
    takes_json: bool = False  # The template takes a call's arguments as JSON text.

    @property
    def looks_like_json(self) -> bool:
        """Whether an answer may have `trigger` too, which then counts only at its start."""
        return self.trigger[0] in "{[" and not _TAG.fullmatch(self.trigger)

    @property
    def repeats(self) -> bool:
        """Whether each further call is written just as the first is."""
        return not self.close.strip() and (self.between or "").lstrip() == self.head


# For a template that renders no calls.
PLAIN = Syntax(
    head='<tool_call>\n{"name": "',
    opening='", "arguments": ',
    end="}\n</tool_call>",
    between='\n<tool_call>\n{"name": "',
    close="",
    trigger="<tool_call>",
)


def shows_tools(render: Render) -> bool:
    try:
        return NAME in render([_QUESTION], [{"type": "function", "function": _SAMPLE}], True)
    except InvalidRequest:
        return False


def learn(render: Render, added: Iterable[str], eos: Collection[str]) -> Syntax | None:
    """Return the template's syntax, or None unless it renders both calls and their results.

    `added` are the tokenizer's added tokens, and `eos` those that end an answer."""
    added = list(added)
    for takes_json, read in ((False, _with_json), (False, _with_pairs), (True, _with_json)):
        try:
            samples = _Samples(render, added, eos, takes_json)
            syntax = read(samples)
            # A trigger that an ordinary answer has too would turn every answer into a call.
            if syntax.trigger not in samples.after_question and samples.shows_results():
                return syntax
        except (InvalidRequest, _Mismatch):
            continue
    return None


class _Mismatch(Exception):
    """The rendered calls do not have the shape that was tried."""


def _expect(holds: object) -> None:
    if not holds:
        raise _Mismatch


class _Samples:
    """Renders sample calls, and cuts out the text that the model itself would write."""

    def __init__(
        self, render: Render, added: list[str], eos: Collection[str], takes_json: bool
    ) -> None:
        self._render, self._added, self._eos, self.takes_json = render, added, eos, takes_json
        answer = self._rendered({"role": "assistant", "content": _TEXT})
        self.after_question = answer.rpartition(_QUESTION["content"])[2]
        self._before, _, self._after = answer.rpartition(_TEXT)

    def _rendered(self, *messages: dict[str, Any], asks: bool = False) -> str:
        tools = [{"type": "function", "function": _SAMPLE}]
        return self._render([_QUESTION, *messages], tools, asks)

    def _message(self, *calls: dict[str, Any]) -> dict[str, Any]:
        given = [json.dumps(each) if self.takes_json else each for each in calls]
        made = [
            {"id": ID, "type": "function", "function": {"name": NAME, "arguments": arguments}}
            for arguments in given
        ]
        return {"role": "assistant", "content": "", "tool_calls": made}

    def shows_results(self) -> bool:
        result = {"role": "tool", "content": _TEXT, "name": NAME, "tool_call_id": ID}
        return _TEXT in self._rendered(self._message(_MIXED), result, asks=True)

    def written(self, *calls: dict[str, Any]) -> str:
        """Return the text of one call for each mapping of arguments, without the end token."""
        whole = self._rendered(self._message(*calls))
        text = whole[len(self.common(whole, self._before)) :]
        last = text.rfind(NAME) + 1
        ends = [at for token in self._eos if (at := text.find(token, last)) >= 0]
        return (text[: min(ends)] if ends else text.removesuffix(self._after)).lstrip()

    def atoms(self, text: str) -> list[str]:
        """Split a text into characters, except that an added token stays whole."""
        tokens = sorted((token for token in self._added if token in text), key=len, reverse=True)
        return re.findall("|".join([*map(re.escape, tokens), "."]), text, re.DOTALL)

    def common(self, one: str, other: str) -> str:
        pairs = zip(self.atoms(one), self.atoms(other), strict=False)
        return "".join(a for a, _ in takewhile(lambda pair: pair[0] == pair[1], pairs))

    def syntax(
        self, head: str, opening: str, tail: str, value_end: str, pairs: KeyValues | None = None
    ) -> Syntax:
        """Complete a syntax. `tail` follows `value_end`, which ends a lone call's last value."""
        _expect(head.strip())
        try:
            rest = _around(self.written(_MIXED, _MIXED), value_end, NAME)[1]
            end = self.common(rest, tail)
            between: str | None = rest[len(end) :]
        except (InvalidRequest, _Mismatch):
            end, between = tail, None
        first, tag = self.atoms(head)[0], _TAG.match(head)
        trigger = first if first[1:] else tag[0] if tag else head
        close = tail[len(end) :]
        return Syntax(head, opening, end, between, close, trigger, pairs, self.takes_json)


def _around(text: str, *marks: object) -> list[str]:
    """Return the text before, between and after the marks, which it has in this order."""
    parts = []
    for mark in marks:
        before, found, text = text.partition(str(mark))
        _expect(found)
        parts.append(before)
    return [*parts, text]


def _with_json(samples: _Samples) -> Syntax:
    text = samples.written(_MIXED)
    spellings = json.dumps(_MIXED), json.dumps(_MIXED, separators=(",", ":"))
    arguments = spellings[spellings[1] in text]
    head, opening, tail = _around(text, NAME, arguments)
    return samples.syntax(head, opening, tail, arguments)


def _with_pairs(samples: _Samples) -> Syntax:
    marks = [mark for pair in _MIXED.items() for mark in pair]
    parts = _around(samples.written(_MIXED), NAME, *marks)
    head, opening, string_open, after_string, other_open, after_other, again, after_last = parts
    string_close = samples.common(after_string, after_last)
    separator, tail = after_string[len(string_close) :], after_last[len(string_close) :]
    _expect(string_close and again == string_open and after_other.endswith(separator))
    value_end = f"{marks[-1]}{string_close}"
    close = samples.syntax(head, opening, tail, value_end).close
    none = _around(samples.written({}), NAME)[1]
    _expect(none.endswith(close))
    other = other_open, after_other.removesuffix(separator)
    pairs = KeyValues(separator, (string_open, string_close), other, none.removesuffix(close))
    return samples.syntax(head, opening, tail, value_end, pairs)
