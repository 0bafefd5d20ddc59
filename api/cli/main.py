"""The command line's arguments, and its exit status."""

import argparse
import io
import logging
import sys
from pathlib import Path

from ..orchestrator.config.loading import read_source, shipped_names
from ..orchestrator.config.schema import load_config
from ..transport.errors import ConfigError, InvalidRequest, OmniError, StageDied
from .check import draw
from .modes import report_modes
from .overrides import overridden
from .run.command import run
from .run.display import printable
from .stage import host_stage


def _parsers() -> tuple[argparse.ArgumentParser, dict[str, argparse.ArgumentParser]]:
    configured = argparse.ArgumentParser(add_help=False)
    configured.add_argument(
        "config",
        metavar="CONFIG",
        help=f"a YAML file, a model's hub id or folder, or one of: {', '.join(shipped_names())}",
    )
    configured.add_argument(
        "--set",
        action="append",
        default=[],
        metavar="STAGE.OPTION=VALUE",
        help="change the config, as in painter.defaults.n=4; may be repeated",
    )
    configured.add_argument(
        "-v", "--verbose", action="store_true", help="show what the stages print"
    )
    common = argparse.ArgumentParser(add_help=False, parents=[configured])
    common.add_argument(
        "--file",
        action="append",
        default=[],
        metavar="NAME=PATH",
        help="a picture or sound, as in image=photo.png; the same name again makes a list",
    )
    parser = argparse.ArgumentParser(prog="omnistage", description="Runs multi-stage pipelines.")
    parser.add_argument("--version", action="store_true", help="print the version and exit")
    commands = parser.add_subparsers(required=True)
    checker = commands.add_parser(
        "check", parents=[common], help="validate a config and draw its graph"
    )
    checker.add_argument("prompt", nargs="?", metavar="PROMPT", help="an example, for --run")
    checker.add_argument(
        "--run", action="store_true", help="start the stages, and say which mode each got and why"
    )
    runner = commands.add_parser("run", parents=[common], help="run prompts and save the results")
    runner.add_argument("prompt", nargs="*", metavar="PROMPT")
    runner.add_argument("--prompts", type=Path, metavar="FILE", help="a prompt a line, or JSONL")
    runner.add_argument("--out", type=Path, metavar="DIR", help="default: a new folder under out/")
    runner.add_argument(
        "--seed", type=int, metavar="N", help="one prompt's seed; several derive theirs from it"
    )
    runner.add_argument(
        "--want",
        action="append",
        metavar="STAGE",
        help="run only this stage and those that it needs; may be repeated",
    )
    runner.add_argument(
        "--resume", action="store_true", help="redo only what is missing or failed in --out"
    )
    runner.add_argument(
        "--allow-changes",
        action="store_true",
        help="with --resume, keep the finished rows although the config or a model has changed",
    )
    about = "load a pipeline, or the server at a URL given as CONFIG, and name its bottleneck"
    _bench_arguments(commands.add_parser("bench", parents=[common], help=about, description=about))
    server = commands.add_parser("serve", parents=[configured], help="serve a pipeline over HTTP")
    server.add_argument("--host", default="127.0.0.1", help="default: loopback, 127.0.0.1")
    server.add_argument("--port", type=int, default=8000, help="default: 8000; 0 takes a free one")
    server.add_argument(
        "--api-key",
        action="append",
        metavar="KEY",
        help="may be repeated; default: $OMNISTAGE_API_KEY and $OMNISTAGE_API_KEYS",
    )
    server.add_argument(
        "--admin-key", metavar="KEY", help="turns on /admin; default: $OMNISTAGE_ADMIN_KEY"
    )
    server.add_argument("--otel", action="store_true", help="export OpenTelemetry spans")
    about = "run one stage by itself, for a config to attach to by `address`"
    host = commands.add_parser("stage", parents=[configured], help=about, description=about)
    host.add_argument("name", metavar="NAME", help="the stage")
    host.add_argument("--listen", metavar="tcp://HOST:PORT", help="default: the stage's `address`")
    host.add_argument(
        "--key-file",
        type=Path,
        metavar="FILE",
        help="default: `key_file`, $OMNISTAGE_STAGE_KEY, or on loopback this user's own key",
    )
    host.add_argument(
        "--replica", type=int, default=0, metavar="N", help="which of `per_replica` and `address`"
    )
    return parser, commands.choices


def _bench_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("prompt", nargs="*", metavar="PROMPT", help="the prompts are sent in turn, over and over")
    add("--prompts", type=Path, metavar="FILE", help="a prompt a line, or JSONL")
    pace = parser.add_mutually_exclusive_group().add_argument
    pace("--rate", type=float, metavar="R", help="requests a second, at random times")
    pace("--concurrency", type=int, metavar="N", help="requests at a time (default: 16)")
    end = parser.add_mutually_exclusive_group().add_argument
    end("--requests", type=int, metavar="N", help="default: 100, or 4 x concurrency if more")
    end("--duration", type=float, metavar="S", help="seconds for which requests are sent")
    add("--warmup", type=int, default=1, metavar="N", help="untimed requests first (default: 1)")
    add("--timeout", type=float, default=600, metavar="S", help="for a request (default: 600)")
    add("--seed", type=int, default=0, metavar="N", help="of the arrivals and the requests' seeds")
    add("--want", action="append", metavar="STAGE", help="only this stage and those that it needs")
    add("--api-key", metavar="KEY", help="the server's (default: $OMNISTAGE_API_KEY)")
    add("--json", type=Path, metavar="FILE", help="also write the figures there")


def main() -> None:
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")
    parser, commands = _parsers()
    command, *rest = sys.argv[1:] or [""]
    if command == "--version":
        from importlib.metadata import version  # slow to import

        print(f"omnistage {version('omnistage')}")
        return
    if command not in commands:
        parser.parse_args()  # prints the help or the error, and exits
    args = commands[command].parse_intermixed_args(rest)  # prompts may follow options
    if command == "check" and not args.run and (args.prompt or args.file or args.verbose):
        commands[command].error("PROMPT, --file and -v need --run")
    logging.getLogger("omnistage").setLevel(logging.INFO)
    try:
        if command == "bench":
            from .bench.command import bench  # the other commands need no HTTP client

            sys.exit(bench(args))
        if command == "run":
            sys.exit(run(read_source(args.config), args))
        source = overridden(read_source(args.config), args.set)
        if command == "serve":
            from .serve import serve  # the other commands need no web framework

            sys.exit(serve(source, args))
        if command == "stage":
            sys.exit(host_stage(source, args))
        draw(load_config(source))
        if args.run:
            sys.exit(report_modes(source, args))
    except (OmniError, OSError) as error:
        print(printable(f"omnistage: {error}"), file=sys.stderr)
        if isinstance(error, OmniError) and (args.verbose or isinstance(error, StageDied)):
            print(printable(error.traceback), file=sys.stderr, end="")
        sys.exit(2 if isinstance(error, ConfigError | InvalidRequest) else 1)
    except KeyboardInterrupt:
        sys.exit(130)
