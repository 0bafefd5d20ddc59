"""Converts a cell's text to the type that a stage has declared for it."""

import math
import re
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from ruamel.yaml.error import YAMLError

from ....orchestrator.config.loading import parse_yaml
from ....stages.options.schemas import AUDIO, IMAGE, Schema, choices, describe, fits

TEXT: Schema = {"type": "string"}
FILE: Schema = {"anyOf": [IMAGE, AUDIO]}
GUESS: Schema = {"x-guess": True}  # for a setting of unknown type, which is read as `--set` would

_INTEGER = re.compile(r"([+-]?[0-9]+)([.,]00?)?")
_NUMBER = re.compile(r"[+-]?([0-9]+[.,]?[0-9]*|[.,][0-9]+)([eE][+-]?[0-9]+)?")
_MAYBE_THOUSANDS = re.compile(r"[+-]?[1-9][0-9]{0,2},[0-9]{3}")
_TRUTH = {"true": True, "false": False, "yes": True, "no": False, "1": True, "0": False}


def is_file(schema: Schema) -> bool:
    """Whether the argument takes a picture or a sound, or a list of them."""
    return any(
        each in (IMAGE, AUDIO) or ("items" in each and is_file(each["items"]))
        for each in choices(schema)
    )


def value_of(text: str, schema: Schema) -> Any:
    """Return the cell's value. The text stays as it is wherever the schema allows text."""
    if schema == GUESS:
        is_word = re.fullmatch(r"\s*(0[0-9]+|yes|no)\s*", text, re.IGNORECASE)
        return text if is_word else next(_readings(text.strip(), whole=True), text)
    if fits(text, schema):
        return text
    text = text.strip()
    whole = all(each.get("type") != "number" for each in choices(schema))
    for value in (text, *_readings(text, whole or {"type": "integer"} in choices(schema))):
        if fits(value, schema):
            return value
    raise ValueError(f"expected {describe(schema)}, got {text[:100]!r}")


def paths_in(cell: Any) -> str | list[str]:
    """Return the path in a cell, or its list of paths."""
    if isinstance(cell, str):
        cell = next((v for v in _readings(cell.strip(), True) if isinstance(v, list)), cell.strip())
    if not isinstance(cell, str) and not fits(cell, {"type": "array", "items": TEXT}):
        raise ValueError(f"expected a file's path, or a list of them, got {str(cell)[:100]}")
    return cell  # type: ignore[no-any-return]


def _readings(text: str, whole: bool) -> Iterator[Any]:
    """Yield what else the text may mean. With `whole`, 7.0 is first read as an integer."""
    if _MAYBE_THOUSANDS.fullmatch(text):
        ways = f"{text.replace(',', '')} or {text.replace(',', '.')}"
        raise ValueError(f"{text!r} could be {ways}; write one of those")
    if whole and (integer := _INTEGER.fullmatch(text)):
        yield int(integer[1])
    if _NUMBER.fullmatch(text) and math.isfinite(number := float(text.replace(",", "."))):
        yield number
    if text.lower() in _TRUTH:
        yield _TRUTH[text.lower()]
    if text.startswith(("[", "{")):  # YAML also reads the ['a', 'b'] that pandas writes
        with suppress(YAMLError):
            yield parse_yaml(text)
