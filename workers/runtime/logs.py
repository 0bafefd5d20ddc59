"""Prints a stage's log records so that the parent can give each line its level again."""

import logging


class _EveryLine(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        lines = super().format(record).splitlines()
        return "\n".join(f"{record.levelname}:{record.name}:{line}" for line in lines)


def show_levels(parent_level: int) -> None:
    """As the last resort, so that the stage's own `basicConfig` still has its effect."""
    logging.lastResort = logging.StreamHandler()
    logging.lastResort.setFormatter(_EveryLine())
    logging.root.setLevel(min(parent_level, logging.WARNING))
