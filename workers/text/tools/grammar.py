"""Builds the grammar of a request's tool calls, in llguidance's Lark syntax.

The grammar captures each name and value, so the calls are read from the very match that has
checked them."""

import json
import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from ....stages.options.schemas import Schema
from ....stages.types.tools import Tools
from ..output.grammar import JSON_OPTIONS
from .syntax import ID, NAME, KeyValues, Syntax

_CAPTURE = "__LIST_APPEND:"  # llguidance keeps every match of a capture with this prefix.
_DEFINITIONS = ("$defs", "definitions")
_ANNOTATIONS = {"title", "description", "default", "examples", "$schema", "$comment", "deprecated"}
_FLAT = {*_ANNOTATIONS, *_DEFINITIONS, "type", "properties", "required", "additionalProperties"}
Decode = Callable[[str], dict[str, Any]]  # From a capture's text to the arguments that it holds.


def can_enforce(syntax: Syntax, tools: Tools, or_json: bool) -> bool:
    """Whether a grammar in this syntax can allow just the calls that fit the tools' schemas."""
    if or_json and syntax.looks_like_json:
        return False
    return syntax.pairs is None or all(_is_flat(tool["parameters"]) for tool in tools.callable)


def _is_flat(schema: Schema) -> bool:
    """Whether a schema only lists properties, which a syntax can then write one by one."""
    properties, required = schema.get("properties"), schema.get("required", [])
    return (
        schema.keys() <= _FLAT
        and isinstance(properties, dict)
        and isinstance(required, list)
        and all(isinstance(key, str) and key in properties for key in required)
        and all(isinstance(each, dict) for each in properties.values())
        and bool(properties or not schema.get("additionalProperties"))
        and not re.search(r'"\$ref": "(?!#/(\$defs|definitions)/)', json.dumps(properties))
    )


class CallGrammar:
    """The grammar of one request's calls, or with `answer` also of JSON that fits that schema.

    `special` has the tokens that a grammar must name by id."""

    def __init__(
        self, syntax: Syntax, tools: Tools, special: Mapping[str, int], answer: Schema | None
    ) -> None:
        self._syntax, texts = syntax, repr(syntax)
        self._special = {text: id for text, id in special.items() if text in texts}
        names = sorted([ID, *self._special], key=len, reverse=True)
        self._atoms = re.compile(f"({'|'.join(map(re.escape, names))})")
        self._rules = ["TEXT: /(?s:.*)/"]
        self._captures: list[str | Decode] = []  # A tool's name ends that tool's call.
        call = self._rule(" | ".join(map(self._call, tools.callable)))
        start = f"{self._literal(syntax.head)} {call}"
        if tools.parallel and syntax.between is not None and not syntax.repeats:
            start += f" ({self._literal(syntax.between)} {call})*"
        start += f" {self._literal(syntax.close)}"
        if answer is not None:
            start += f" | {self._rule(_json(answer, JSON_OPTIONS))}"
        self.lark = "\n".join([f"start: {start}", *self._rules])

    def calls(self, captures: list[tuple[str, bytes]]) -> Iterator[tuple[str, dict[str, Any]]]:
        """Yield the name and the arguments of each call in a complete match."""
        arguments: dict[str, Any] = {}
        for label, text in captures:
            if isinstance(meaning := self._captures[int(label.removeprefix(_CAPTURE))], str):
                yield meaning, arguments
                arguments = {}
            else:
                arguments |= meaning(text.decode())

    def parts(self, text: str) -> list[str | int]:
        """Split a text of the syntax into plain text and the ids of special tokens."""
        return [self._special.get(part, part) for part in self._atoms.split(text) if part]

    def _literal(self, text: str) -> str:
        return " ".join(map(_symbol, self.parts(text)))

    def _rule(self, body: str, meaning: str | Decode | None = None, options: str = "") -> str:
        """Add a rule, and return its name. With a `meaning`, its matches are captured."""
        name = f"rule{len(self._rules)}"
        if meaning is not None:
            options = f'[capture="{_CAPTURE}{len(self._captures)}"{options}]'
            self._captures.append(meaning)
        self._rules.append(f"{name}{options}: {body}")
        return name

    def _call(self, tool: dict[str, Any]) -> str:
        name, schema, syntax = tool["name"], tool["parameters"], self._syntax
        # Without `strict`, a keyword that cannot be enforced gives a warning and not an error.
        lenient = not tool.get("strict")
        options = JSON_OPTIONS | {"lenient": lenient, "coerce_one_of": lenient}
        if syntax.pairs:
            return self._rule(self._pairs(name, schema, syntax.pairs, options), name)
        # A model that may add properties does, and the function then has no such argument.
        closed = {"additionalProperties": False} if _is_flat(schema) else {}
        arguments = self._rule(_json({"type": "object"} | closed | schema, options), json.loads)
        around = (NAME + syntax.opening, syntax.end)
        before, after = (self._literal(text.replace(NAME, name)) for text in around)
        return self._rule(f"{before} {arguments} {after}", name)

    def _pairs(self, name: str, schema: Schema, pairs: KeyValues, options: Schema) -> str:
        """Return the rule of a call whose arguments come in the schema's order."""
        definitions = {key: schema[key] for key in _DEFINITIONS if key in schema}
        opening = (NAME + self._syntax.opening).replace(NAME, name)
        # The rest of a call from some property on: if no argument is written yet, and if one is.
        first = self._literal((NAME + pairs.none).replace(NAME, name))
        later = self._literal(self._syntax.end.replace(NAME, name))
        for key, own in reversed(schema["properties"].items()):
            values = self._values(key, own, definitions, pairs, options)
            is_optional, rules = key not in schema.get("required", ()), []
            for lead, skipped in ((opening, first), (pairs.separator, later)):
                ways = [f"{self._literal(lead + key + start)} {v} {later}" for start, v in values]
                rules.append(self._rule(" | ".join(ways + [skipped or '""'] * is_optional)))
            first, later = rules
        return first

    def _values(
        self, key: str, schema: Schema, definitions: Schema, pairs: KeyValues, options: Schema
    ) -> list[tuple[str, str]]:
        """Return each way to write a property's value: the text after its key, and its symbols.

        Plain strings are written as the template writes them, and all other values as JSON."""

        def as_json(schema: Schema) -> tuple[str, str]:
            rule = self._rule(_json(schema | definitions, options), lambda t: {key: json.loads(t)})
            return pairs.other[0], f"{rule} {self._literal(pairs.other[1])}"

        branches = [_resolved(each, definitions) for each in _branches(schema)]
        others = [each for each in branches if each != {"type": "null"}]
        nullable, (start, close) = len(others) < len(branches), pairs.string
        words = others[0].get("enum") if len(others) == 1 else None
        is_enum = isinstance(words, list) and all(isinstance(w, str) and w for w in words or [0])
        is_plain = others == [{"type": "string"}] or (
            is_enum and others[0].keys() <= {"enum", "type"}
        )
        if not is_plain or close[0] in "\"'":  # A quoted string needs escapes, as JSON has them.
            return [as_json(schema)]
        shares_start = nullable and start == pairs.other[0]
        parts = self.parts(close)
        # Free text ends at the first `close`, or else before the special token in it.
        is_lazy = not words and parts == [close]
        overrun = parts[0] if not words and not is_lazy and isinstance(parts[0], str) else ""

        def decode(text: str) -> dict[str, Any]:
            text = text.removesuffix(overrun)
            return {key: None if shares_start and text in ("null", "None") else text}

        body = " | ".join(map(_quoted, [*words, *["null"] * shares_start])) if words else "TEXT"
        rule = self._rule(body, decode, f", suffix={_quoted(close)}" if is_lazy else "")
        ways = [(start, rule if is_lazy else f"{rule} {self._literal(close[len(overrun) :])}")]
        return [*ways, as_json({"type": "null"})] if nullable and not shares_start else ways


def _bare(schema: Schema) -> Schema:
    return {key: value for key, value in schema.items() if key not in _ANNOTATIONS}


def _branches(schema: Schema) -> list[Any]:
    """Return a schema's alternatives, if it is nothing but a union."""
    match _bare(schema):
        case {"anyOf": list(branches), **rest} if not rest:
            return branches
        case {"type": list(kinds), **rest} if not rest:
            return [{"type": kind} for kind in kinds]
    return [schema]


def _resolved(schema: Any, definitions: Schema) -> Schema:
    """Return a schema without its annotations, or the definition to which it only refers."""
    bare = _bare(schema) if type(schema) is dict else {}
    if bare.keys() == {"$ref"} and (path := str(bare["$ref"]).split("/"))[2:3]:
        group = definitions.get(path[1])
        return _resolved(group.get(path[2]) if isinstance(group, dict) and not path[3:] else {}, {})
    return bare


def _symbol(part: str | int) -> str:
    if isinstance(part, int):
        return f"<[{part}]>"
    return "/[a-zA-Z0-9]{9}/" if part == ID else _quoted(part)


def _quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def _json(schema: Schema, options: Schema) -> str:
    own = schema.get("x-guidance")
    guidance = options | own if isinstance(own, dict) else options
    return f"%json {json.dumps(schema | {'x-guidance': guidance}, allow_nan=False)}"
