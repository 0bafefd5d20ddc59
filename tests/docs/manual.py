"""The manual's pages, cut into examples: a fenced block, or one command of a shell block."""

import re
import shlex
from dataclasses import dataclass

from tests.docs.exempt import EXEMPT
from tests.support import ROOT

DOCS = sorted(str(page.relative_to(ROOT)) for page in ROOT.glob("docs/**/*.md"))
PAGES = ["README.md", "CONTRIBUTING.md", *DOCS]
# The pages that a reader follows in an empty folder, with nothing but the installed package.
GUIDES = ["docs/quickstart.md", *(page for page in DOCS if page.startswith("docs/guides/"))]
FILES = ("python", "yaml", "csv")
FENCE = re.compile(r"^( *)(`{3,}|~{3,})([^\n]*)\n(.*?)^\1\2 *$", re.M | re.S)


@dataclass(frozen=True)
class Example:
    page: str
    line: int
    language: str
    text: str
    file: str | None = None  # the name that the page says to save it under

    def __str__(self):
        return f"{self.page}:{self.line}"

    @property
    def words(self):
        program, *rest = shlex.split(self.text, comments=True)
        return [program.removeprefix(".venv/bin/"), *rest]

    @property
    def kind(self):
        """A block's language, or `$` and a command's program."""
        return f"$ {self.words[0]}" if self.language == "sh" else self.language

    @property
    def exempt(self):
        return any(part in self.text for part in EXEMPT.get(self.page, ()))


def file_name(before, body):
    """Return the name in a block's first line. A CSV file has no comments, so the sentence before
    it ends with its name."""
    found = re.match(r"# (\w+\.(?:py|yaml))\n", body) or re.search(r"`(\w+\.csv)`:\s*\Z", before)
    return found and found[1]


def cut(page, text):
    for block in FENCE.finditer(text):
        line = text.count("\n", 0, block.start(4)) + 1
        language, body = block[3].strip(), re.sub(rf"(?m)^{block[1]}", "", block[4])
        if language != "sh":
            name = file_name(text[: block.start()], body) if language in FILES else None
            yield Example(page, line, language, body, name)
            continue
        for command in re.finditer(r"(?m)^[^#\n](?:\\\n|.)*", body):
            offset = body.count("\n", 0, command.start())
            yield Example(page, line + offset, language, command[0].replace("\\\n", ""))


EXAMPLES = [example for page in PAGES for example in cut(page, (ROOT / page).read_text())]


def on(page):
    return [example for example in EXAMPLES if example.page == page]


def of(*kinds):
    return [example for example in EXAMPLES if example.kind in kinds]
