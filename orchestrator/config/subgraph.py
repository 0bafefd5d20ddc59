"""Cuts out the part of a pipeline that one of the server's routes needs."""

from collections.abc import Collection
from dataclasses import replace

from msgspec import structs

from ...stages.options.edges import Edge
from .graph import Graph
from .references import REQUEST
from .schema import Config

TEXTS = "texts"


def subgraph(config: Config, outputs: Collection[str], start: tuple[str, str] | None) -> Config:
    """Return a config with only the stages that `outputs` need, and those that they call.

    `start` names a stage and its argument for text. That stage then reads the request's input
    `texts` and nothing else. It runs on each text, unless a later stage expects one output."""
    stages = dict(config.stages)
    if start:
        name, argument = start
        each = name in config.graph.mapped or set(outputs) == {name}
        inputs = {argument: Edge(f"{REQUEST}.{TEXTS}", each=each)}
        stages[name] = structs.replace(stages[name], inputs=inputs, when=None, unless=None)
    graph = Graph(stages)
    needed = graph.needed_for(outputs)
    used = graph.with_callees(needed)
    stages = {name: options for name, options in stages.items() if name in used}
    for name in used - needed:  # Without its edges, a stage runs only when it is called.
        unwired = {"inputs": None, "when": None, "unless": None, "optional": False}
        stages[name] = structs.replace(stages[name], **unwired)
    wanted = [name for name in stages if name in outputs]
    return replace(config, stages=stages, graph=Graph(stages, config.graph.keys), outputs=wanted)
