"""Prints the table for docs/models.md."""

from . import support_table

print(support_table())
