"""The log of a command that keeps running."""

import logging

log = logging.getLogger("omnistage")


def show_log(verbose: bool) -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(logging.Formatter("%(asctime)s %(message)s", "%H:%M:%S"))
    # What the stages print is logged under names of its own.
    handler.addFilter(lambda r: verbose or r.name == log.name or r.levelno >= logging.WARNING)
    log.addHandler(handler)
