"""`omnistage check`: draws a valid config's graph."""

from rich.console import Console
from rich.text import Text
from rich.tree import Tree

from ..orchestrator.config import Config
from ..orchestrator.graph import REQUEST


def draw(config: Config) -> None:
    """Each stage hangs from the last stage that it waits for, and lists all its sources."""
    nodes = {REQUEST: Tree(Text(REQUEST, "bold"))}
    for name in config.graph.order:
        options = config.stages[name]
        notes = [options.type, options.subject]
        notes += [f"{options.replicas} replicas"] * (options.replicas > 1)
        notes += ["inline"] * options.inline
        notes += ["optional"] * options.optional + ["output"] * (name in config.outputs)
        label = Text.assemble((name, "bold"), f" ({', '.join(notes)})")
        if options.inputs is None:
            label.append("\n  <- all the request's inputs", "dim")
        for input, sources in (options.inputs or {}).items():
            listed = sources if isinstance(sources, str) else " or ".join(sources)
            label.append(f"\n  {input} <- {listed}", "dim")
        parent = max(config.graph.before[name], key=config.graph.order.index, default=REQUEST)
        nodes[name] = nodes[parent].add(label)
    console = Console(highlight=False)
    console.print(nodes[REQUEST])
    console.print(Text(f"{config.origin} is valid"), soft_wrap=True)
