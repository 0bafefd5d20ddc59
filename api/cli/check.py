"""`omnistage check`: draws a valid config's graph."""

from rich.console import Console
from rich.text import Text
from rich.tree import Tree

from ..orchestrator.config.references import REQUEST
from ..orchestrator.config.schema import Config
from ..stages.options.edges import Edge
from .run.display import printable


def draw(config: Config) -> None:
    """Each stage hangs from the last stage that it waits for, and lists all its sources."""
    nodes = {REQUEST: Tree(Text(REQUEST, "bold"))}
    for name in config.graph.order:
        options = config.stages[name]
        notes = [options.type, *filter(None, [options.subject])]
        notes += [f"at {', '.join(options.run_site.addresses)}"] * bool(options.run_site.address)
        notes += ["on Ray"] * (options.run_site.launcher == "ray")
        notes += [f"{options.rank_count} ranks"] * (options.rank_count > 1)
        notes += [f"{options.replicas} replicas"] * (options.replicas > 1)
        notes += ["inline"] * options.inline
        notes += ["optional"] * options.optional + ["output"] * (name in config.outputs)
        label = Text.assemble((name, "bold"), printable(f" ({', '.join(notes)})"))
        if options.inputs is None:
            label.append("\n  <- all the request's inputs", "dim")
        for input, edge in options.edges.items():
            label.append(printable(f"\n  {input} <- {_described(edge)}"), "dim")
        for key, condition in options.conditions.items():
            test = "" if condition.equals is None else f" is {condition.equals!r}"
            test += f" passes {condition.call}" if condition.call else ""
            label.append(printable(f"\n  {key} {condition.source}{test}"), "dim")
        parent = max(config.graph.before[name], key=config.graph.order.index, default=REQUEST)
        nodes[name] = nodes[parent].add(label)
    console = Console(highlight=False)
    console.print(nodes[REQUEST])
    console.print(Text(printable(f"{config.origin} is valid")), soft_wrap=True)


def _described(edge: Edge) -> str:
    parts = [" or ".join(edge.sources)]
    if edge.stream:
        parts.append(f"by {edge.size} {edge.stream}s" if edge.size else f"by {edge.stream}")
    if edge.each:
        parts.append("each" if edge.each is True else f"each of {edge.each}")
    parts += [f"through {edge.transform}"] * bool(edge.transform) + ["optional"] * edge.optional
    return ", ".join(parts)
