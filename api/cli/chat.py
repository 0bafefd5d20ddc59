"""`omnistage chat`: holds a conversation in the terminal, a line for each turn."""

import io
import secrets
import sys
from argparse import Namespace
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from ..orchestrator.config.loading import Source
from ..orchestrator.results import Result
from ..orchestrator.saving import Saver, file_stem
from ..orchestrator.session.sync import SyncSession
from ..orchestrator.sync import SyncOrchestrator
from ..transport.errors import InvalidRequest, OmniError, unknown
from ..transport.messages import TextDelta
from .logs import note, printable, show_log
from .run import input_files

_COMMANDS = ("/file", "/new", "/quit")
_HELP = "/file NAME=PATH sends a file with the next line, /new forgets the history, /quit ends"


def chat(source: Source, args: Namespace) -> int:
    """Chat until the input ends. Return 1 if the input is no terminal and a turn has failed."""
    show_log(args.verbose, is_service=False)
    if args.out:
        args.out.mkdir(parents=True, exist_ok=True)
    omni = SyncOrchestrator(source)
    note(f"loading {', '.join(omni.config.graph.listed)}")
    failed, is_typed = False, sys.stdin.isatty()
    with omni:
        terminal = _Terminal(omni, args)
        for line in _lines(is_typed):
            if line == "/quit":
                break
            try:
                terminal.take(line)
            except OmniError as error:
                note(f"error: {error}")
                failed = True
            except KeyboardInterrupt:
                if not is_typed:
                    raise
                note("stopped; that turn is not in the history")
    return int(failed and not is_typed)


def _lines(is_typed: bool) -> Iterator[str]:
    if not is_typed:
        try:
            yield from map(str.strip, io.TextIOWrapper(sys.stdin.buffer, "utf-8-sig"))
        except UnicodeDecodeError as error:
            raise InvalidRequest(f"standard input is not UTF-8 text: {error}") from None
        return
    with suppress(ImportError):
        import readline  # noqa: F401  # It gives `input` line editing and a history.
    note(_HELP)
    with suppress(EOFError):
        while True:
            yield input("> ").strip()


class _Terminal:
    """The history, and the files that wait for the next turn."""

    def __init__(self, omni: SyncOrchestrator, args: Namespace) -> None:
        self._omni, self._args = omni, args
        self._answerer = omni._omni._sessions.roles.writer.output.origin
        self._start = [{"role": "system", "content": args.system}] if args.system else []
        self._history: list[dict[str, Any]] = self._start
        self._file_flags: list[str] = []

    def take(self, line: str) -> None:
        command, _, rest = line.partition(" ")
        if command == "/new":
            self._history, self._file_flags = self._start, []
        elif command == "/file":
            input_files.from_flags([rest.strip()])  # A bad file is refused now.
            self._file_flags.append(rest.strip())
        elif command[1:].isalpha() and command.startswith("/"):
            raise InvalidRequest(unknown("command", command, _COMMANDS))
        elif line or self._file_flags:
            flags, self._file_flags = self._file_flags, []
            inputs = input_files.load(input_files.from_flags(flags))
            # Each turn opens a session, because a person may pause for longer than one lasts.
            with self._omni.session(self._history) as session:
                self._turn(session, inputs | ({"prompt": line} if line else {}))

    def _turn(self, session: SyncSession, inputs: dict[str, Any]) -> None:
        args, shown = self._args, False
        outputs = None if args.out else [self._answerer]
        try:
            with session.stream(inputs, seed=args.seed, outputs=outputs, keep_items=True) as events:
                for event in events:
                    if (
                        isinstance(event, TextDelta)
                        and event.stage == self._answerer
                        and event.call is None
                    ):
                        print(printable(event.text), end="", flush=True)
                        shown = True
            assert isinstance(event, Result)
            self._history = session.history
            if not shown and self._answerer not in event.skipped:
                print(printable(self._history[-1]["content"]), end="")
        finally:
            print(flush=True)
        self._report(event, inputs)

    def _report(self, result: Result, inputs: dict[str, Any]) -> None:
        warnings = [*result.warnings]
        if self._answerer in result.skipped:
            warnings.append(f"stage {self._answerer!r} was skipped")
        if getattr(result.outputs.get(self._answerer), "finish_reason", None) == "length":
            warnings.append("the answer was cut at max_tokens")
        if folder := self._args.out:
            saver = Saver(folder, file_stem(inputs.get("prompt", "")[:200], secrets.token_hex(8)))
            for stage, output in result.items():
                saver.store(output, stage)
            warnings += saver.warnings
            for name in saver.files:
                note(f"saved {folder / name}")
        for warning in warnings:
            note(f"warning: {warning}")
