"""Writes notes and omnistage's log to standard error, without control characters."""

import logging
import re
import sys

log = logging.getLogger("omnistage")


def printable(text: str) -> str:
    """Remove control characters, so that prompts and models' text cannot steer the terminal."""
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", "", text)


def note(message: str, end: str = "\n") -> None:
    print(printable(message), file=sys.stderr, end=end)


class _PrintableFormatter(logging.Formatter):
    """Formats a log record and removes its control characters."""

    def format(self, record: logging.LogRecord) -> str:
        return printable(super().format(record))


def show_log(verbose: bool, *, is_service: bool = True) -> None:
    """Show omnistage's warnings on standard error, or with `verbose` the whole log.

    A command that keeps running `is_service`. Its lines have timestamps, and include omnistage's
    own notes. What the stages print goes to child loggers, and still needs `verbose`.
    """
    handler = logging.StreamHandler()
    layout = "%(asctime)s %(message)s" if is_service else None
    handler.setFormatter(_PrintableFormatter(layout, "%H:%M:%S"))
    always = log.name if is_service else None
    handler.addFilter(lambda r: verbose or r.name == always or r.levelno >= logging.WARNING)
    log.addHandler(handler)
