"""Shows omnistage's log on standard error."""

import logging

from .run.display import printable

log = logging.getLogger("omnistage")


class _Printable(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return printable(super().format(record))


def show_warnings(verbose: bool) -> None:
    """For a command that ends with a report of its own."""
    handler = logging.StreamHandler()
    handler.setFormatter(_Printable())
    handler.setLevel(logging.INFO if verbose else logging.WARNING)
    log.addHandler(handler)


def show_log(verbose: bool) -> None:
    """For a command that keeps running."""
    handler = logging.StreamHandler()
    handler.setFormatter(_Printable("%(asctime)s %(message)s", "%H:%M:%S"))
    # What the stages print is logged under names of its own.
    handler.addFilter(lambda r: verbose or r.name == log.name or r.levelno >= logging.WARNING)
    log.addHandler(handler)
