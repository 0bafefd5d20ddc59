"""Collects what a pipeline's stages take, under the names that a table's columns would have."""

from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, field
from typing import Self

from ....orchestrator.config.references import REQUEST
from ....orchestrator.config.schema import Config
from ....stages.options.common import ModelOptions, StageOptions
from ....stages.options.schemas import Schema, is_settable, schema_of
from ....transport.messages import Ready, Signature
from .cells import FILE, GUESS, TEXT

_USUAL = {"prompt": TEXT} | dict.fromkeys(("image", "images", "mask_image", "audio", "video"), FILE)
_ANYTHING = Signature(frozenset(), takes_any=True)


@dataclass
class Declared:
    """The inputs of a pipeline by name, and its parameters as `stage.name`, with their schemas."""

    schemas: dict[str, Schema] = field(default_factory=dict)
    required: set[str] = field(default_factory=set)  # the inputs without which no row can run
    named: set[str] = field(default_factory=set)  # the inputs that the config names
    takes_any: set[str] = field(default_factory=set)  # stages, and REQUEST for the inputs
    outputs: dict[str, tuple[str, ...]] = field(default_factory=dict)  # each stage's fields

    @classmethod
    def by(
        cls, config: Config, needed: Collection[str], ready: Callable[[str], Ready] | None = None
    ) -> Self:
        """Ask the stages. Until they are `ready`, no type is known and some may take any name."""
        graph = config.graph
        declared = cls(named=graph.named_inputs)
        for stage in graph.listed:
            must_run = stage in needed and stage not in graph.skippable
            declared._add_stage(config, stage, ready(stage) if ready else None, must_run)
        for name, schema in _tested_inputs(config):
            declared.add(name, schema if ready else TEXT)
        return declared

    def add(self, column: str, schema: Schema) -> None:
        """Note that a stage reads the column. The first one that gives a type decides it."""
        if is_settable(schema) and not self.schemas.get(column):
            self.schemas[column] = _typed(schema) or _USUAL.get(column, {})

    def add_parameter(self, stage: str, name: str, schema: Schema) -> None:
        self.add(f"{stage}.{name}", _typed(schema) or GUESS)

    def _add_stage(self, config: Config, stage: str, ready: Ready | None, must_run: bool) -> None:
        options, wiring = config.stages[stage], config.graph.wiring[stage]
        signature = ready.signature if ready else options.signature() or _ANYTHING
        required = signature.required.difference(options.defaults) if must_run else frozenset()
        self.outputs[stage] = (*options.output_type.__struct_fields__, "items")
        if signature.takes_any:
            self.takes_any |= {stage, REQUEST} if wiring is None else {stage}
        for name in signature.names.union(options.defaults):
            schema = _schema(name, options, ready)
            self.add_parameter(stage, name, schema)
            if wiring is None and not (name == "seed" and options.seeded):
                self.add(name, schema)
                self.required |= required & {name}
        for name, (references, edge) in (wiring or {}).items():
            for input, *deeper in (each.path for each in references if each.origin == REQUEST):
                schema = {} if edge.transform or edge.each else _schema(name, options, ready)
                if deeper or (edge.each is True and not edge.transform):
                    schema = schema_of(dict | list) if input not in _USUAL else {}
                self.add(input, TEXT if not ready else schema if is_settable(schema) else {})
                self.required |= {input} if name in required and len(references) == 1 else set()


def _schema(name: str, options: StageOptions, ready: Ready | None) -> Schema:
    """Return an argument's declared type, or else the type that its default or name suggests."""
    if ready is None:
        return TEXT
    default = {"default": options.defaults[name]} if name in options.defaults else {}
    if schema := _typed(ready.schemas.get(name, {}) | default):
        return schema
    # A task pipeline's settings, such as `top_k`, have names but no schemas.
    is_setting = isinstance(options, ModelOptions) and name not in ready.schemas
    return _USUAL.get(name, GUESS if is_setting else {})


def _typed(schema: Schema) -> Schema:
    """Return the schema without its default. One that has nothing else gets the default's type."""
    rest, default = {k: v for k, v in schema.items() if k != "default"}, schema.get("default")
    if rest or default is None:
        return rest
    return schema_of(int | float if type(default) in (int, float) else type(default))


def _tested_inputs(config: Config) -> Iterator[tuple[str, Schema]]:
    """Yield the inputs that `when` and `unless` read. As text, `false` and `0` would be true."""
    for conditions in config.graph.conditions.values():
        for reference, condition in conditions.values():
            if reference.origin == REQUEST:
                name, *deeper = reference.path
                is_text = (isinstance(condition.equals, str) or condition.call) and not deeper
                yield name, {} if is_text or name in _USUAL else GUESS
