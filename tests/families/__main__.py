"""Prints the table for docs/diffusion.md."""

from . import support_table

print(support_table())
