"""Formats the Markdown that the tables have in common."""

from collections.abc import Iterable, Sequence


def table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    """Return a table. A column that is empty in every row is left out."""
    columns = [column for column in zip(header, *rows, strict=True) if any(column[1:])]
    first, *rest = (
        "| " + " | ".join(cell.replace("|", r"\|") for cell in row) + " |"
        for row in zip(*columns, strict=True)
    )
    return "\n".join([first, "|---" * len(columns) + "|", *rest])


def names(items: Iterable[str]) -> str:
    """Return identifiers as code, with commas between them."""
    return ", ".join(f"`{item}`" for item in items)
