"""Turns PROMPT arguments, `--prompts`, `--each` and `--file` into the checked rows of a job.

Read job.py first. entries.py reads each row as the user wrote it, with tables.py for CSV and TSV
and each.py for folders. declared.py collects what the stages take. From that, columns.py decides
where a column goes, and cells.py converts its text.
"""

from .declared import Declared
from .job import Row, Rows, derived_seed, digest, read_rows

__all__ = ["Declared", "Row", "Rows", "derived_seed", "digest", "read_rows"]
