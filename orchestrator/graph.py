"""Which stage feeds which, and what a stage's inputs are once those before it have ended."""

from collections.abc import Mapping
from graphlib import CycleError, TopologicalSorter
from typing import Any, NamedTuple

from msgspec import Struct

from ..stages.options import StageOptions
from ..transport.errors import ConfigError, unknown

REQUEST = "request"
_ABSENT = object()


class Reference(NamedTuple):
    """`writer.text`, `request.prompt`, or deeper: `painter.images.0`, `split.value.title`."""

    origin: str
    path: tuple[str, ...]


class Graph:
    def __init__(self, stages: Mapping[str, StageOptions]) -> None:
        # None for a stage that gets all the request's inputs.
        self.wiring = {name: _wiring(name, stages) for name in stages}
        self.before = {name: self._origins(name) - {REQUEST} for name in stages}
        self.after = {name: [s for s in stages if name in self.before[s]] for name in stages}
        sorter = TopologicalSorter({name: sorted(self.before[name]) for name in stages})
        try:
            self.order = list(sorter.static_order())
        except CycleError as error:
            raise ConfigError(f"stages: they form a cycle: {' -> '.join(error.args[1])}") from None
        # The request's inputs that some stage reads; None if a stage takes them all.
        self.request_inputs: set[str] | None = None
        if None not in self.wiring.values():
            references = (r for name in stages for r in self._references(name))
            self.request_inputs = {r.path[0] for r in references if r.origin == REQUEST}

    def _references(self, stage: str) -> list[Reference]:
        return [r for references in (self.wiring[stage] or {}).values() for r in references]

    def _origins(self, stage: str) -> set[str]:
        return {reference.origin for reference in self._references(stage)}

    def inputs(self, stage: str, values: Mapping[str, Any]) -> dict[str, Any]:
        """`values` has the request's inputs and the finished stages' outputs. Each input is the
        first of its sources that exists and is not empty; failing that, the first that exists."""
        if (wiring := self.wiring[stage]) is None:
            return dict(values[REQUEST])
        inputs: dict[str, Any] = {}
        for name, references in wiring.items():
            for reference in references:
                if (value := _follow(reference, values)) is not _ABSENT:
                    if len(references) == 1 or not _empty(value):
                        inputs[name] = value
                        break
                    inputs.setdefault(name, value)
        return inputs

    def foreseen(self, stage: str, request: Mapping[str, Any]) -> tuple[dict[str, Any], list[str]]:
        """Before any stage has run: the inputs known already, and the names of those to come."""
        later = [
            name
            for name, references in (self.wiring[stage] or {}).items()
            if any(reference.origin != REQUEST for reference in references)
        ]
        known = self.inputs(stage, {REQUEST: request})
        return {name: value for name, value in known.items() if name not in later}, later


def _wiring(stage: str, stages: Mapping[str, StageOptions]) -> dict[str, list[Reference]] | None:
    if (inputs := stages[stage].inputs) is None:
        return None
    wiring = {}
    for name, sources in inputs.items():
        try:
            if not sources:
                raise ConfigError("there is no source")
            listed = [sources] if isinstance(sources, str) else sources
            wiring[name] = [_reference(source, stages) for source in listed]
        except ConfigError as error:
            raise ConfigError(f"stages.{stage}.inputs.{name}: {error}") from None
    return wiring


def _reference(text: str, stages: Mapping[str, StageOptions]) -> Reference:
    origin, *path = text.split(".")
    if not path or not all(path):
        raise ConfigError(f"{text!r} is not a source such as request.prompt or writer.text")
    if origin != REQUEST:
        if origin not in stages:
            raise ConfigError(unknown("stage", origin, [REQUEST, *stages]))
        if path[0] not in (fields := stages[origin].output_type.__struct_fields__):
            raise ConfigError(f"{text}: {unknown('output', path[0], fields)}")
    return Reference(origin, tuple(path))


def _follow(reference: Reference, values: Mapping[str, Any]) -> Any:
    value = values.get(reference.origin, _ABSENT)
    for part in reference.path:
        if isinstance(value, Struct):
            value = getattr(value, part, _ABSENT)
        elif isinstance(value, Mapping):
            value = value.get(part, _ABSENT)
        elif isinstance(value, list | tuple) and part.isdecimal() and int(part) < len(value):
            value = value[int(part)]
        else:
            return _ABSENT
    return value


def _empty(value: Any) -> bool:
    if isinstance(value, str):
        return not value.strip()
    return value is None or (isinstance(value, bytes | list | tuple | dict) and not value)
