"""Declares the subcommands and their arguments. `make docs` copies the help texts into cli.md."""

from argparse import ArgumentParser
from pathlib import Path

from ..orchestrator.config.loading import shipped_names


def parsers() -> tuple[ArgumentParser, dict[str, ArgumentParser]]:
    """Return the top-level parser, and each subcommand's parser by name."""
    parser = ArgumentParser(prog="omnistage", description="Runs multi-stage pipelines.")
    parser.add_argument("--version", action="store_true", help="print the version and exit")
    commands = parser.add_subparsers(required=True)
    shipped = ", ".join(shipped_names())
    for name, declare in _SUBCOMMANDS.items():
        command = commands.add_parser(name, help=declare.__doc__, description=declare.__doc__)
        add = command.add_argument
        add(
            "config",
            metavar="CONFIG",
            help=f"a YAML file, a model's folder or hub id, or a shipped config: {shipped}",
        )
        _repeated(command, "--set", "[STAGE.]OPTION=VALUE", "change an option; may be repeated")
        add("-v", "--verbose", action="store_true", help="also show what the stages print")
        declare(command)
    return parser, commands.choices


def _repeated(parser: ArgumentParser, flag: str, metavar: str, help: str) -> None:
    """Declare a flag that may be repeated. Its values are collected in a list."""
    parser.add_argument(flag, action="append", default=[], metavar=metavar, help=help)


def _files(parser: ArgumentParser) -> None:
    help = "a picture or a sound, as the input NAME; repeat a name to make a list"
    _repeated(parser, "--file", "NAME=PATH", help)


def _requests(parser: ArgumentParser) -> None:
    """Declare the arguments from which `run` and `bench` build their requests."""
    add = parser.add_argument
    add("prompt", nargs="*", metavar="PROMPT", help="the prompts, one for each request")
    add("--prompts", type=Path, metavar="FILE", help="a file of prompts: text, JSONL, CSV or TSV")
    _repeated(parser, "--each", "NAME=FOLDER", "make a row of each file in a folder or a glob")
    _files(parser)
    _repeated(parser, "--want", "STAGE", "run only this stage and those it needs; may be repeated")


def _check(parser: ArgumentParser) -> None:
    """validate a config and draw its graph"""
    add = parser.add_argument
    add("prompt", nargs="?", metavar="PROMPT", help="an example request, for --run")
    add("--run", action="store_true", help="start the stages, and say which mode each got and why")
    _files(parser)


def _run(parser: ArgumentParser) -> None:
    """run prompts and save the results"""
    _requests(parser)
    add = parser.add_argument
    add("--out", type=Path, metavar="DIR", help="the results' folder (default: a new one in out/)")
    add("--seed", type=int, metavar="N", help="one prompt's seed; several derive theirs from it")
    add("--resume", action="store_true", help="redo only what is missing or failed in --out")
    add("--allow-changes", action="store_true", help="resume although the config or model changed")


def _chat(parser: ArgumentParser) -> None:
    """hold a conversation in the terminal"""
    add = parser.add_argument
    add("--system", metavar="TEXT", help="a system message, in place of the config's")
    add("--seed", type=int, metavar="N", help="the seed of every turn")
    add("--out", type=Path, metavar="DIR", help="run every stage, and save pictures and sound here")


def _bench(parser: ArgumentParser) -> None:
    """load-test a pipeline, or the server at a URL given as CONFIG, and name its bottleneck"""
    _requests(parser)
    load = parser.add_mutually_exclusive_group().add_argument
    load(
        "--rate",
        type=float,
        metavar="R",
        help="send R requests a second at random (Poisson) times, without waiting for answers",
    )
    load(
        "--concurrency",
        type=int,
        metavar="N",
        help="run N clients, each sending a request when its last one ends (default: 16)",
    )
    length = parser.add_mutually_exclusive_group().add_argument
    length(
        "--requests",
        type=int,
        metavar="N",
        help="send this many requests (default: 100, or 4 x concurrency if that is more)",
    )
    length(
        "--duration",
        type=float,
        metavar="S",
        help="send for S seconds, then wait for the requests under way",
    )
    add = parser.add_argument
    add(
        "--warmup",
        type=int,
        default=1,
        metavar="N",
        help="send N untimed requests first (default: %(default)s)",
    )
    add(
        "--timeout",
        type=float,
        default=600,
        metavar="S",
        help="cancel a request after S seconds, and count it as failed (default: %(default)s)",
    )
    add(
        "--seed",
        type=int,
        default=0,
        metavar="N",
        help="fix the arrival times, and the seeds of rows that have none (default: %(default)s)",
    )
    add("--api-key", metavar="KEY", help="the server's key (default: $OMNISTAGE_API_KEY)")
    add("--model", metavar="NAME", help="the pipeline, if the server has several")
    add(
        "--json",
        type=Path,
        metavar="FILE",
        help="also write the figures to this file, unrounded and in seconds",
    )


def _serve(parser: ArgumentParser) -> None:
    """serve one or more pipelines over HTTP"""
    add = parser.add_argument
    add("more", nargs="*", metavar="CONFIG", help="more pipelines, which clients choose by `model`")
    add(
        "--host",
        default="127.0.0.1",
        metavar="HOST",
        help="the address to listen at (default: %(default)s)",
    )
    add(
        "--port",
        type=int,
        default=8000,
        metavar="N",
        help="the port to listen on; 0 picks a free one (default: %(default)s)",
    )
    _repeated(
        parser,
        "--api-key",
        "KEY",
        "a key that clients must send; repeat it for several clients "
        "(default: $OMNISTAGE_API_KEY and those in $OMNISTAGE_API_KEYS)",
    )
    add(
        "--admin-key",
        metavar="KEY",
        help="turn on the admin routes, with this key (default: $OMNISTAGE_ADMIN_KEY)",
    )
    add("--otel", action="store_true", help="export OpenTelemetry spans")


def _download(parser: ArgumentParser) -> None:
    """fetch every model that a pipeline needs, for a machine that will be offline"""
    parser.add_argument("more", nargs="*", metavar="CONFIG", help="more pipelines")


def _stage(parser: ArgumentParser) -> None:
    """run one stage by itself, for a config to attach to by `address`"""
    add = parser.add_argument
    add("name", metavar="NAME", help="the stage's name in the config")
    add(
        "--listen",
        metavar="tcp://HOST:PORT",
        help="the address to listen at (default: the stage's `address`)",
    )
    add(
        "--key-file",
        type=Path,
        metavar="FILE",
        help="a file with the key that the orchestrator must have (default: the stage's "
        "`key_file`, else $OMNISTAGE_STAGE_KEY or, on loopback, this user's own key)",
    )
    add(
        "--replica",
        type=int,
        default=0,
        metavar="N",
        help="the index into the stage's `per_replica` and `address` (default: %(default)s)",
    )


# A function's docstring is its subcommand's help text.
_SUBCOMMANDS = {
    "check": _check,
    "run": _run,
    "chat": _chat,
    "bench": _bench,
    "serve": _serve,
    "download": _download,
    "stage": _stage,
}
