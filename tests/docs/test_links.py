"""Every relative link in the manual leads to a file, and to a heading that it has."""

import re

import pytest

from tests.docs.manual import DOCS, FENCE, PAGES
from tests.support import ROOT


def prose(path):
    return FENCE.sub("", path.read_text())


def anchors(path):
    """Return the anchors that GitHub makes from a page's headings."""
    headings = re.findall(r"(?m)^#+ (.*)", prose(path))
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def broken(path):
    for link in re.findall(r"\]\((?!\w+:)([^)\s]+)\)", prose(path)):
        name, _, anchor = link.partition("#")
        target = path.parent / name if name else path
        if not target.exists() or (anchor and anchor not in anchors(target)):
            yield link


@pytest.mark.parametrize("page", [*PAGES, "training/README.md"])
def test_links_resolve(page):
    assert list(broken(ROOT / page)) == []


def test_a_missing_file_or_heading_is_found(tmp_path):
    page = tmp_path / "a.md"
    page.write_text(
        "# It's `here`\n```sh\n# code\n```\n"
        "[1](#its-here) [2](a.md#code) [3](b.md) [4](https://example.com)"
    )
    assert list(broken(page)) == ["a.md#code", "b.md"]


def test_the_index_lists_every_page():
    listed = re.findall(r"(?m)^\| \[.*?\]\((\w[^)]+)\)", (ROOT / "docs/README.md").read_text())
    assert sorted(f"docs/{page}" for page in ["README.md", *listed]) == DOCS
