"""The entry point: runs one subcommand, and turns its outcome into the exit status."""

import io
import logging
import sys
from argparse import Namespace

from ..orchestrator.config.loading import read_source
from ..transport.errors import ConfigError, InvalidRequest, OmniError, StageDied
from .arguments import parsers
from .chat import chat
from .check import check
from .download import download
from .logs import log, note
from .overrides import overridden, read_all
from .run.command import Batch
from .stage import host_stage


def main() -> None:
    """Exit with 2 if the user's input was refused, with 1 after a failure, and otherwise with 0."""
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")
    parser, commands = parsers()
    command, *rest = sys.argv[1:] or [""]
    if command == "--version":
        from importlib.metadata import version  # slow to import

        print(f"omnistage {version('omnistage')}")
        return
    if command not in commands:
        parser.parse_args()  # prints the help or the error, and exits
    # Prompts may follow options, which argparse allows only on a parser without subcommands.
    args = commands[command].parse_intermixed_args(rest)
    if command == "check" and not args.run and (args.prompt or args.file or args.verbose):
        commands[command].error("PROMPT, --file and -v need --run")
    log.setLevel(logging.INFO)
    try:
        sys.exit(_dispatch(command, args))
    except (OmniError, OSError) as error:
        note(f"omnistage: {error}")
        if isinstance(error, OmniError) and (args.verbose or isinstance(error, StageDied)):
            note(error.traceback, end="")
        sys.exit(2 if isinstance(error, ConfigError | InvalidRequest) else 1)
    except KeyboardInterrupt:
        sys.exit(130)


def _dispatch(command: str, args: Namespace) -> int:
    """Run the subcommand and return its exit status."""
    if command == "bench":  # its CONFIG may be a URL
        from .bench.command import bench  # the other commands need no HTTP client

        return bench(args)
    if command == "serve":
        from .serve import serve  # the other commands need no web framework

        return serve(read_all([args.config, *args.more], args.set), args)
    if command == "download":
        return download(read_all([args.config, *args.more], args.set), args)
    source = read_source(args.config)
    if command == "run":  # resuming needs the config both with and without `--set`
        return Batch(source, args).run()
    source = overridden(source, args.set)
    return {"stage": host_stage, "check": check, "chat": chat}[command](source, args)
