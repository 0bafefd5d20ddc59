"""`omnistage check`: validates a config and draws its graph.

With `--run`, the command also starts the stages and reports each one's batching mode.
"""

from argparse import Namespace

from rich.console import Console
from rich.text import Text
from rich.tree import Tree

from ..orchestrator.config.loading import Source
from ..orchestrator.config.references import REQUEST
from ..orchestrator.config.schema import Config, load_config
from ..orchestrator.results import ReplicaHealth
from ..orchestrator.sync import SyncOrchestrator
from ..stages.options.edges import Edge
from ..transport.errors import Aborted, OmniError, StageError
from .logs import note, printable, show_log
from .run import input_files
from .run.rows import read_rows

# The start of the reason that a stage gives while it has had no example request to try.
_UNDECIDED = "until a first request"
# A stage reports no reason for these modes.
_USUAL_REASONS = {
    "packed": "its requests' tokens share a forward",
    "batched": "`batched` is on, so requests share a call",
    "calls": "`batched` is off, so each request is a call",
}


def check(source: Source, args: Namespace) -> int:
    """Run the command and return its exit status."""
    _draw(load_config(source))
    if not args.run:
        return 0
    (row,) = read_rows([] if args.prompt is None else [args.prompt], None, args.file)
    example = row.inputs | input_files.load(row.files)
    show_log(args.verbose, is_service=False)
    omni = SyncOrchestrator(source.without_result_cache(), handle_signals=True)
    note(f"loading {', '.join(omni.config.stages)}")
    try:
        with omni:
            try:
                for warning in omni.generate(example).warnings if example else ():
                    note(f"warning: {warning}")
            except OmniError as error:
                message = f"the example failed: {error}"
                raise StageError(message, traceback=error.traceback) from None
            finally:
                if not omni.signal:
                    for name in omni.config.graph.listed:
                        _report_modes(name, omni.health()[name], bool(example))
    except (Aborted, StageError):
        if not omni.signal:
            raise
    return 128 + omni.signal if omni.signal else 0


def _draw(config: Config) -> None:
    """Print the graph as a tree, with each stage under the last stage that it waits for."""
    nodes = {REQUEST: Tree(Text(REQUEST, "bold"))}
    for name in config.graph.order:
        parent = max(config.graph.before[name], key=config.graph.order.index, default=REQUEST)
        nodes[name] = nodes[parent].add(_label(config, name))
    for name in config.graph.only_called:
        nodes[REQUEST].add(_label(config, name))
    Console(highlight=False).print(nodes[REQUEST])
    print(printable(f"{config.origin} is valid"), flush=True)


def _label(config: Config, name: str) -> Text:
    options = config.stages[name]
    notes = [options.type, *filter(None, [options.subject])]
    notes += [f"at {', '.join(options.run_site.addresses)}"] * bool(options.run_site.address)
    notes += ["on Ray"] * (options.run_site.launcher == "ray")
    notes += [f"{options.rank_count} ranks"] * (options.rank_count > 1)
    notes += [f"{options.replicas} replicas"] * (options.replicas > 1)
    notes += ["inline"] * options.inline
    notes += ["optional"] * options.optional + ["output"] * (name in config.outputs)
    label = Text.assemble((name, "bold"), printable(f" ({', '.join(notes)})"))
    if name in config.graph.only_called:
        label.append("\n  <- only its calls", "dim")
    elif options.inputs is None:
        label.append("\n  <- all the request's inputs", "dim")
    for input, edge in options.edges.items():
        label.append(printable(f"\n  {input} <- {_describe(edge)}"), "dim")
    for key, condition in options.conditions.items():
        test = "" if condition.equals is None else f" is {condition.equals!r}"
        test += f" passes {condition.call}" if condition.call else ""
        label.append(printable(f"\n  {key} {condition.source}{test}"), "dim")
    if options.callees:
        label.append(f"\n  calls {', '.join(options.callees)}", "dim")
    return label


def _describe(edge: Edge) -> str:
    words = [" or ".join(edge.sources)]
    if edge.stream:
        words.append(f"by {edge.size} {edge.stream}s" if edge.size else f"by {edge.stream}")
    if edge.each:
        words.append("each" if edge.each is True else f"each of {edge.each}")
    words += [f"through {edge.transform}"] * bool(edge.transform) + ["optional"] * edge.optional
    return ", ".join(words)


def _report_modes(stage: str, replicas: list[ReplicaHealth], had_example: bool) -> None:
    """Print the stage's mode and its reason, on one line for each group of replicas that agree."""
    groups: dict[str, list[str]] = {}
    for replica in replicas:
        serves = replica.state == "ready" or replica.wakes_on_request
        mode = replica.mode if serves else replica.state
        reason = replica.reason or _USUAL_REASONS.get(mode)
        groups.setdefault(f"{mode} ({reason})" if reason else mode, []).append(str(replica.index))
    for mode, indices in groups.items():
        which = f", replica {', '.join(indices)}" if len(groups) > 1 else ""
        print(printable(f"{stage}{which}: {mode}"))
    if all(replica.reason.startswith(_UNDECIDED) for replica in replicas):
        print(
            f"  {'That request could not serve as its example. ' * had_example}To give one, add a "
            "PROMPT and any --file NAME=PATH that it needs, or set the stage's `warmup`."
        )
