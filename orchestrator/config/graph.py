"""The pipeline's graph: which stage reads from which, and how a stage's inputs are gathered."""

from collections.abc import Collection, Iterable, Mapping
from graphlib import CycleError, TopologicalSorter
from typing import Any, NamedTuple

from ...stages.options.common import StageOptions
from ...stages.options.edges import Condition, Edge
from ...transport.errors import ConfigError, a_stage
from .calls import check_calls_can_end, not_run, only_called, reachable
from .references import ABSENT, REQUEST, Reference, follow, is_empty, parse


class Wire(NamedTuple):
    """One input of a stage: its parsed sources, in order of preference, and its edge."""

    references: list[Reference]
    edge: Edge


class StreamedInput(NamedTuple):
    """The one input of a stage that arrives as a stream."""

    input: str
    reference: Reference
    edge: Edge


class Graph:
    """The edges and conditions of a pipeline, checked and indexed by stage.

    `before` and `after` are a stage's direct neighbours. `awaited` are the stages that must end
    before it starts, which the producer of its stream need not. `consumers` read its stream.

    `stages` and `order` have the stages that edges and requests start. The others are in
    `only_called`, and `listed` has all, those last. `callees` are the stages that one can reach
    through `calls`."""

    def __init__(self, stages: Mapping[str, StageOptions], keys: Iterable[str] = ()) -> None:
        """For a subgraph, `keys` are those of the whole pipeline."""
        self.keys = frozenset(keys) | _keys(stages)  # those that any source names, at any depth
        self.only_called = only_called(stages)
        self.stages = {name: each for name, each in stages.items() if name not in self.only_called}
        # A stage's wiring is None if it gets all the request's inputs.
        self.wiring = {name: _wiring(name, stages, self.keys) for name in self.stages}
        self.wiring |= {name: {} for name in self.only_called}
        self.conditions = {name: _conditions(name, stages, self.keys) for name in stages}
        self.streamed = {
            name: each for name in stages if (each := self._streamed_input(name, stages))
        }
        self.mapped = {s for s in stages if any(edge.each for edge in stages[s].edges.values())}
        self.before = {name: _origins(self._references(name)) for name in stages}
        self.after = {name: [s for s in stages if name in self.before[s]] for name in stages}
        self.awaited = {name: _origins(self._references(name, streams=False)) for name in stages}
        self.consumers = {
            name: [s for s, each in self.streamed.items() if each.reference.origin == name]
            for name in stages
        }
        for name in self.only_called:
            for reader in self.after[name]:
                raise ConfigError(f"stages.{reader}: it cannot read {name!r}: {not_run(name)}")
        sorter = TopologicalSorter({name: sorted(self.before[name]) for name in self.stages})
        try:
            self.order = list(sorter.static_order())
        except CycleError as error:
            raise ConfigError(f"stages: they form a cycle: {' -> '.join(error.args[1])}") from None
        self._check_streams_can_end()
        self.callees = reachable(stages)
        check_calls_can_end(stages, self._stream_waits())
        callers_first = sorted(self.only_called, key=lambda name: -len(self.callees[name]))
        self.listed = [*self.order, *callers_first]
        seeded = {s for s in stages if any(stages[each].seeded for each in {s, *self.callees[s]})}
        self.seeded_calls = {s: frozenset(seeded.intersection(stages[s].callees)) for s in stages}
        self._from_stages = {
            stage: [k for k, wire in (wiring or {}).items() if _origins(wire.references)]
            for stage, wiring in self.wiring.items()
        }
        self._transformed = {
            stage: [k for k, edge in stages[stage].edges.items() if edge.each or edge.transform]
            for stage in stages
        }
        # The stages that follow one with a `text`, or that ask for markup to be removed.
        self.may_be_spoken = {
            name
            for name in stages
            if any(edge.strip_markup for edge in stages[name].edges.values())
            or any(_has_text(stages[each]) for each in self.needed_for(self.before[name]))
        }
        self.reads_request = {
            name
            for name, wiring in self.wiring.items()
            if wiring is None or any(r.origin == REQUEST for r in self._references(name))
        }
        self.roots = [name for name in self.stages if not self.before[name]]
        self.skippable: set[str] = set()
        for name in self.order:
            if self.conditions[name] or self.is_cut_off(name, self.skippable):
                self.skippable.add(name)
        seeds = (wiring["seed"] for wiring in self.wiring.values() if wiring and "seed" in wiring)
        sources = (reference for wire in seeds for reference in wire.references)
        self.seed_inputs = {"seed", *(r.path[0] for r in sources if r.origin == REQUEST)}
        paths = [r.path for name in stages for r in self._references(name) if r.origin == REQUEST]
        # The request's inputs that an edge or a condition reads.
        self.named_inputs = {path[0] for path in paths}
        self.reads_into_inputs = any(len(path) > 1 for path in paths)
        # The only inputs that a request may have, or None if a stage takes them all.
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
        """Refuse a deadlock. Stages that streams join run as one group, so no group may wait,
        directly or through others, for one of its own stages to end."""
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

    def _stream_waits(self) -> dict[str, set[str]]:
        """Return the stages for which each one may wait in a stream, while it holds a batch slot.

        The items of a map never do."""
        waits: dict[str, set[str]] = {name: set() for name in self.stages}
        for consumer, stream in self.streamed.items():
            producer = stream.reference.origin
            for waiter, other in ((consumer, producer), (producer, consumer)):
                if waiter not in self.mapped:
                    waits[waiter].add(other)
        return waits

    def with_callees(self, stages: Collection[str]) -> set[str]:
        """Return `stages`, and all the stages that they may call."""
        return set(stages).union(*map(self.callees.__getitem__, stages))

    def needed_for(self, outputs: Iterable[str]) -> set[str]:
        """Return `outputs`, and all the stages that they depend on."""
        needed = set(outputs)
        for name in reversed(self.order):
            if name in needed:
                needed |= self.before[name]
        return needed

    def is_cut_off(self, stage: str, skipped: Collection[str]) -> bool:
        """Return whether a stage needs an input whose every source was skipped."""
        return any(
            not wire.edge.optional and all(r.origin in skipped for r in wire.references)
            for wire in (self.wiring[stage] or {}).values()
        )

    def inputs(self, stage: str, values: Mapping[str, Any]) -> dict[str, Any]:
        """Return a stage's inputs, except a streamed one. Each is the first of its sources that
        exists and is not empty, or else the first that exists."""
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
        """Return the inputs that are known before any stage runs, and the names of the others."""
        known = self.inputs(stage, {REQUEST: request})
        later = self._from_stages[stage]
        if self._transformed[stage]:
            later = later + [name for name in self._transformed[stage] if name in known]
        for name in later:
            known.pop(name, None)
        return known, later


def _has_text(options: StageOptions) -> bool:
    return "text" in options.output_type.__struct_fields__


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
                # An input named as its parameter is no misspelling: the signature has that name.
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
