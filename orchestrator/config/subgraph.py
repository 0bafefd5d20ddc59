"""A part of a pipeline that requests can take by itself."""

from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import NamedTuple, Self

from msgspec import structs

from ...stages.options.edges import Edge
from ..request.conditions import Decider
from .graph import Graph
from .references import REQUEST
from .schema import Config

TEXTS = "texts"


class Subgraph(NamedTuple):
    config: Config
    deciders: Mapping[str, Decider]

    @classmethod
    def of(
        cls,
        config: Config,
        deciders: Mapping[str, Decider],
        outputs: Collection[str],
        start: tuple[str, str] | None = None,
    ) -> Self:
        """The stages that `outputs` need. `start` names a stage and its argument for text: that
        stage then reads the request's input `texts` and nothing else. It runs on each of them,
        unless a later stage expects one output of it."""
        stages, deciders = dict(config.stages), dict(deciders)
        if start:
            name, argument = start
            each = name in config.graph.mapped or set(outputs) == {name}
            inputs = {argument: Edge(f"{REQUEST}.{TEXTS}", each=each)}
            stages[name] = structs.replace(stages[name], inputs=inputs, when=None, unless=None)
        needed = Graph(stages).needed_for(outputs)
        stages = {name: options for name, options in stages.items() if name in needed}
        wanted = [name for name in stages if name in outputs]
        graph = Graph(stages, config.graph.keys)
        config = replace(config, stages=stages, graph=graph, outputs=wanted)
        if start:
            deciders[start[0]] = Decider(config, start[0], {})
        return cls(config, deciders)
