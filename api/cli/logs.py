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


def show_warnings(verbose: bool) -> None:
    """Show only warnings, unless `verbose`. For a command that ends with a report of its own."""
    handler = logging.StreamHandler()
    handler.setFormatter(_PrintableFormatter())
    handler.setLevel(logging.INFO if verbose else logging.WARNING)
    log.addHandler(handler)


def show_log(verbose: bool) -> None:
    """Show the log with timestamps. For a command that keeps running."""
    handler = logging.StreamHandler()
    handler.setFormatter(_PrintableFormatter("%(asctime)s %(message)s", "%H:%M:%S"))
    # What the stages print goes to child loggers, and is shown only with `verbose`.
    handler.addFilter(lambda r: verbose or r.name == log.name or r.levelno >= logging.WARNING)
    log.addHandler(handler)
