"""Parses the sources that a config names, such as `writer.text`, and looks up their values."""

from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from msgspec import Struct

from ...stages.options.common import StageOptions
from ...transport.errors import ConfigError, InvalidRequest, StageError, unknown
from .spelling import is_misspelling

REQUEST = "request"
ABSENT = object()


class Reference(NamedTuple):
    """A parsed source: a stage or the request, and a path into its value."""

    origin: str
    path: tuple[str, ...]
    gathers: bool = False  # its stage has `each`, so the path is followed in each item's output
    reader: str = ""  # the stage whose input or condition it is
    # The keys that the config reads, none of which counts as a misspelling. None skips the check.
    known: frozenset[str] | None = None


def parse(text: str, stages: Mapping[str, StageOptions]) -> Reference:
    origin, *path = text.split(".")
    if not path or not all(path):
        raise ConfigError(f"{text!r} is not a source such as request.prompt or writer.text")
    if origin == REQUEST:
        return Reference(origin, tuple(path))
    if origin not in stages:
        raise ConfigError(unknown("stage", origin, [REQUEST, *stages]))
    if path[0] not in (fields := stages[origin].output_type.__struct_fields__):
        raise ConfigError(f"{text}: {unknown('output', path[0], fields)}")
    return Reference(origin, tuple(path), any(e.each for e in stages[origin].edges.values()))


def follow(reference: Reference, values: Mapping[str, Any]) -> Any:
    """Return a source's value, or ABSENT. `values` has the request's inputs and the outputs."""
    value = values.get(reference.origin, ABSENT)
    if reference.gathers and isinstance(value, list):
        return [part_of(output, reference.path, None, reference) for output in value]
    return part_of(value, reference.path, ABSENT, reference)


def part_of(
    value: Any, path: tuple[str, ...], default: Any, reference: Reference | None = None
) -> Any:
    """Follow `path` into `value`, and return `default` if a key is absent. Given the `reference`
    that the path is from, raise if that key looks like a misspelling of one that is there."""
    for part in path:
        whole = value
        if isinstance(whole, Struct):
            value = getattr(whole, part, ABSENT)
        elif isinstance(whole, (dict, Mapping)):
            value = whole.get(part, ABSENT)
        elif isinstance(whole, list | tuple) and part.isdecimal() and int(part) < len(whole):
            value = whole[int(part)]
        else:
            return default
        if value is ABSENT:
            if reference:
                keys = whole.__struct_fields__ if isinstance(whole, Struct) else whole
                _check_spelling(reference, part, keys)
            return default
    return value


def _check_spelling(reference: Reference, absent: str, keys: Iterable[Any]) -> None:
    if reference.known is None:
        return
    for key in keys:
        if isinstance(key, str) and key not in reference.known and is_misspelling(absent, key):
            source = ".".join((reference.origin, *reference.path))
            kind = InvalidRequest if reference.origin == REQUEST else StageError
            raise kind(
                f"stage {reference.reader!r}: {source}: there is no key {absent!r}; did you mean "
                f"{key!r}? If they are different keys, name both in the config",
                stage=reference.reader,
            )


def is_empty(value: Any) -> bool:
    if isinstance(value, str):
        return not value.strip()
    return value is None or (isinstance(value, bytes | list | tuple | dict) and not value)
