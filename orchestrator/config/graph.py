"""Which stage feeds which, and what a stage's inputs are once those before it have ended."""

from collections.abc import Collection, Iterable, Mapping
from graphlib import CycleError, TopologicalSorter
from typing import Any, NamedTuple

from ...stages.options.common import StageOptions
from ...stages.options.edges import Condition, Edge
from ...transport.errors import ConfigError, a_stage
from .references import ABSENT, REQUEST, Reference, follow, is_empty, parse


class Wire(NamedTuple):
    references: list[Reference]
    edge: Edge


class StreamedInput(NamedTuple):
    """A stage's streamed input."""

    input: str
    reference: Reference
    edge: Edge


class Graph:
    def __init__(self, stages: Mapping[str, StageOptions], keys: Iterable[str] = ()) -> None:
        """For a part of a pipeline, `keys` are those of the whole."""
        self.keys = frozenset(keys) | _keys(stages)  # that its sources name, at any depth
        # None for a stage that gets all the request's inputs.
        self.wiring = {name: _wiring(name, stages, self.keys) for name in stages}
        self.conditions = {name: _conditions(name, stages, self.keys) for name in stages}
        self.streamed = {
            name: each for name in stages if (each := self._streamed_input(name, stages))
        }
        self.mapped = {s for s in stages if any(edge.each for edge in stages[s].edges.values())}
        self.before = {name: _origins(self._references(name)) for name in stages}
        self.after = {name: [s for s in stages if name in self.before[s]] for name in stages}
        # Those that must have ended, which the producer of its stream need not.
        self.awaited = {name: _origins(self._references(name, streams=False)) for name in stages}
        self.consumers = {
            name: [s for s, each in self.streamed.items() if each.reference.origin == name]
            for name in stages
        }
        sorter = TopologicalSorter({name: sorted(self.before[name]) for name in stages})
        try:
            self.order = list(sorter.static_order())
        except CycleError as error:
            raise ConfigError(f"stages: they form a cycle: {' -> '.join(error.args[1])}") from None
        self._check_streams_can_end()
        self._later = {
            stage: [k for k, wire in (wiring or {}).items() if _origins(wire.references)]
            for stage, wiring in self.wiring.items()
        }
        self._remade = {
            stage: [k for k, edge in stages[stage].edges.items() if edge.each or edge.transform]
            for stage in stages
        }
        self.roots = [name for name in stages if not self.before[name]]
        self.skippable: set[str] = set()
        for name in self.order:
            if self.conditions[name] or self.is_cut_off(name, self.skippable):
                self.skippable.add(name)
        seeds = (wiring["seed"] for wiring in self.wiring.values() if wiring and "seed" in wiring)
        sources = (reference for wire in seeds for reference in wire.references)
        self.seed_inputs = {"seed", *(r.path[0] for r in sources if r.origin == REQUEST)}
        paths = [r.path for name in stages for r in self._references(name) if r.origin == REQUEST]
        # The request's inputs that an edge or a condition reads, and whether any reads into one.
        self.named_inputs = {path[0] for path in paths}
        self.reads_parts = any(len(path) > 1 for path in paths)
        # All that it may have; None if a stage takes them all.
        self.request_inputs = None if None in self.wiring.values() else self.named_inputs

    def _references(self, stage: str, streams: bool = True) -> list[Reference]:
        wires = (w for w in (self.wiring[stage] or {}).values() if streams or not w.edge.stream)
        tested = (reference for reference, _ in self.conditions[stage].values())
        return [*(reference for wire in wires for reference in wire.references), *tested]

    def _streamed_input(
        self, stage: str, stages: Mapping[str, StageOptions]
    ) -> StreamedInput | None:
        wiring = self.wiring[stage] or {}
        streamed = [name for name, wire in wiring.items() if wire.edge.stream]
        if not streamed:
            return None
        name, *others = streamed
        (reference,), edge = wiring[name]
        others += [k for k, wire in wiring.items() if wire.edge.each and k != name]
        problem = _why_no_stream(reference, edge, stages)
        if others:
            problem = f"a stage with a stream has no other, and no other `each`: see {others[0]!r}"
        elif not edge.each and not stages[stage].takes_streams:
            problem = (
                f"{a_stage(stages[stage].type)} needs its whole input; add `each: true` to run "
                f"it on each {edge.stream}"
            )
        if problem:
            raise ConfigError(f"stages.{stage}.inputs.{name}.stream: {problem}")
        return StreamedInput(name, reference, edge)

    def _check_streams_can_end(self) -> None:
        """Stages that streams join run side by side, and one that waits holds the others back."""
        head: dict[str, str] = {}
        waits: dict[str, dict[str, tuple[str, str]]] = {}
        for name in self.order:
            head[name] = (
                head[self.streamed[name].reference.origin] if name in self.streamed else name
            )
            for other in sorted(self.awaited[name]):
                waits.setdefault(head[name], {})[head[other]] = name, other
        try:
            TopologicalSorter(waits).prepare()
        except CycleError as error:
            first, second, *_ = error.args[1]
            name, other = waits[second][first]
            raise ConfigError(
                f"stages.{name}: it waits for {other!r} to end, which may in turn wait for it to "
                "read a stream; make that a plain edge"
            ) from None

    def needed_for(self, outputs: Iterable[str]) -> set[str]:
        needed = set(outputs)
        for name in reversed(self.order):
            if name in needed:
                needed |= self.before[name]
        return needed

    def is_cut_off(self, stage: str, skipped: Collection[str]) -> bool:
        """Whether it has an input whose every source was skipped."""
        return any(
            not wire.edge.optional and all(r.origin in skipped for r in wire.references)
            for wire in (self.wiring[stage] or {}).values()
        )

    def inputs(self, stage: str, values: Mapping[str, Any]) -> dict[str, Any]:
        """All but a streamed one. Each is the first of its sources that exists and is not empty;
        failing that, the first that exists."""
        if (wiring := self.wiring[stage]) is None:
            return {**values[REQUEST]}
        inputs: dict[str, Any] = {}
        for name, (references, edge) in wiring.items():
            for reference in () if edge.stream else references:
                if (value := follow(reference, values)) is not ABSENT:
                    if len(references) == 1 or not is_empty(value):
                        inputs[name] = value
                        break
                    inputs.setdefault(name, value)
        return inputs

    def foreseen(self, stage: str, request: Mapping[str, Any]) -> tuple[dict[str, Any], list[str]]:
        """Before any stage has run: the inputs known already, and the names of those to come."""
        known = self.inputs(stage, {REQUEST: request})
        later = self._later[stage]
        if self._remade[stage]:
            later = later + [name for name in self._remade[stage] if name in known]
        for name in later:
            known.pop(name, None)
        return known, later


def _origins(references: list[Reference]) -> set[str]:
    return {reference.origin for reference in references} - {REQUEST}


def _keys(stages: Mapping[str, StageOptions]) -> set[str]:
    sources = [s for each in stages.values() for edge in each.edges.values() for s in edge.sources]
    sources += [c.source for each in stages.values() for c in each.conditions.values()]
    # A stage's output field, such as `text`, says nothing of the keys inside a value.
    paths = (source.split(".") for source in sources)
    return {"seed"}.union(*(path[1 if path[0] == REQUEST else 2 :] for path in paths))


def _wiring(
    stage: str, stages: Mapping[str, StageOptions], keys: frozenset[str]
) -> dict[str, Wire] | None:
    if stages[stage].inputs is None:
        return None
    wiring = {}
    for name, edge in stages[stage].edges.items():
        try:
            if not edge.sources:
                raise ConfigError("there is no source")
            references = []
            for source in edge.sources:
                # The stage's signature vouches for an input that has its parameter's name.
                known = None if source == f"{REQUEST}.{name}" else keys
                references.append(parse(source, stages)._replace(reader=stage, known=known))
            wiring[name] = Wire(references, edge)
        except ConfigError as error:
            raise ConfigError(f"stages.{stage}.inputs.{name}: {error}") from None
    return wiring


def _conditions(
    stage: str, stages: Mapping[str, StageOptions], keys: frozenset[str]
) -> dict[str, tuple[Reference, Condition]]:
    conditions = {}
    for key, condition in stages[stage].conditions.items():
        try:
            reference = parse(condition.source, stages)._replace(reader=stage, known=keys)
            conditions[key] = reference, condition
        except ConfigError as error:
            raise ConfigError(f"stages.{stage}.{key}: {error}") from None
    return conditions


def _why_no_stream(
    reference: Reference, edge: Edge, stages: Mapping[str, StageOptions]
) -> str | None:
    origin = reference.origin
    if origin == REQUEST:
        return "a request's input is there whole; for its items, use `each: true` alone"
    if reference.gathers:
        by_item = edge.stream == "chunk"
        return None if by_item else f"{origin!r} has `each`, and streams its items: use `chunk`"
    options = stages[origin]
    fields = options.output_type.__struct_fields__
    live = sorted({options.streams_text, options.streams_chunks}.intersection(fields), key=str)
    if len(reference.path) == 1 and reference.path[0] in live:
        return None
    offered = " and ".join(f"{origin}.{field}" for field in live) or "nothing"
    return f"{edge.sources[0]} exists only at the end; that stage streams {offered}"
