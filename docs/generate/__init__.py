"""Writes the reference's tables from the declarations in the code: `make docs`.

A page asks for a table with a pair of comments, and everything between them is replaced:

    <!-- make docs: flags run -->
    <!-- end -->

The first word names one of `TABLES`, and the others are that function's arguments.
"""

import re
from collections.abc import Callable
from pathlib import Path

from . import commands, config, python_api, server

PAGES = sorted((Path(__file__).parents[1] / "reference").glob("*.md"))
TABLES: dict[str, Callable[..., str]] = {
    "config": config.sections,
    "flags": commands.flags,
    "routes": server.routes,
    "admin-routes": server.admin_routes,
    "metrics": server.metrics,
    "methods": python_api.methods,
    "names": python_api.public_names,
}
REGION = re.compile(r"^<!-- make docs: (.*?) -->\n(?s:(.*?))(<!-- end -->|(?=<!-- make)|\Z)", re.M)


def filled(page: str) -> str:
    """Return the text of a page, with each of its marked regions written anew."""

    def region(found: re.Match[str]) -> str:
        if not found[3]:  # The region would otherwise swallow the prose after it.
            raise ValueError(f"the region {found[1]!r} has no `<!-- end -->`")
        name, *arguments = found[1].split()
        return f"<!-- make docs: {found[1]} -->\n\n{TABLES[name](*arguments)}\n\n<!-- end -->"

    return REGION.sub(region, page)
