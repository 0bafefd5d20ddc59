"""The command line's arguments, and its exit status."""

import argparse
import io
import logging
import sys
from pathlib import Path

from ..orchestrator.config import load_config
from ..orchestrator.sources import read_source, shipped_names
from ..transport.errors import ConfigError, InvalidRequest, OmniError
from .check import draw
from .modes import report_modes
from .overrides import overridden
from .run import run


def _parsers() -> tuple[argparse.ArgumentParser, dict[str, argparse.ArgumentParser]]:
    common = argparse.ArgumentParser(add_help=False)
    common.add_argument(
        "config",
        metavar="CONFIG",
        help=f"a YAML file, a model's hub id or folder, or one of: {', '.join(shipped_names())}",
    )
    common.add_argument(
        "--set",
        action="append",
        default=[],
        metavar="STAGE.OPTION=VALUE",
        help="change the config, as in painter.defaults.n=4; may be repeated",
    )
    common.add_argument(
        "--file",
        action="append",
        default=[],
        metavar="NAME=PATH",
        help="a picture or sound, as in image=photo.png; the same name again makes a list",
    )
    common.add_argument("-v", "--verbose", action="store_true", help="show what the stages print")
    parser = argparse.ArgumentParser(prog="omnistage", description="Runs multi-stage pipelines.")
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
    return parser, commands.choices


def main() -> None:
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")
    parser, commands = _parsers()
    command, *rest = sys.argv[1:] or [""]
    if command not in commands:
        parser.parse_args()  # prints the help or the error, and exits
    args = commands[command].parse_intermixed_args(rest)  # prompts may follow options
    if command == "check" and not args.run and (args.prompt or args.file or args.verbose):
        commands[command].error("PROMPT, --file and -v need --run")
    logging.getLogger("omnistage").setLevel(logging.INFO)
    try:
        source = overridden(read_source(args.config), args.set)
        if command == "run":
            sys.exit(run(source, args))
        draw(load_config(source))
        if args.run:
            sys.exit(report_modes(source, args))
    except (OmniError, OSError) as error:
        print(f"omnistage: {error}", file=sys.stderr)
        if isinstance(error, OmniError) and args.verbose:
            print(error.traceback, file=sys.stderr, end="")
        sys.exit(2 if isinstance(error, ConfigError | InvalidRequest) else 1)
    except KeyboardInterrupt:
        sys.exit(130)
