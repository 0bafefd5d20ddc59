"""The manual's pages, cut into examples: a fenced block, or one command of a shell block."""

import re
import shlex
from dataclasses import dataclass

from tests.docs.exempt import EXEMPT
from tests.support import ROOT

PAGES = ["README.md", *sorted(str(page.relative_to(ROOT)) for page in ROOT.glob("docs/**/*.md"))]
FENCE = re.compile(r"^( *)(`{3,}|~{3,})([^\n]*)\n(.*?)^\1\2 *$", re.M | re.S)


@dataclass(frozen=True)
class Example:
    page: str
    line: int
    language: str
    text: str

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
    def file(self):
        """The name that its first line says to save it under."""
        found = re.match(r"# (\w+\.(?:py|yaml))\n", self.text)
        return found and found[1]

    @property
    def exempt(self):
        return any(part in self.text for part in EXEMPT.get(self.page, ()))


def cut(page, text):
    for block in FENCE.finditer(text):
        line = text.count("\n", 0, block.start(4)) + 1
        language, body = block[3].strip(), re.sub(rf"(?m)^{block[1]}", "", block[4])
        if language != "sh":
            yield Example(page, line, language, body)
            continue
        for command in re.finditer(r"(?m)^[^#\n](?:\\\n|.)*", body):
            offset = body.count("\n", 0, command.start())
            yield Example(page, line + offset, language, command[0].replace("\\\n", ""))


EXAMPLES = [example for page in PAGES for example in cut(page, (ROOT / page).read_text())]


def on(page):
    return [example for example in EXAMPLES if example.page == page]


def of(*kinds):
    return [example for example in EXAMPLES if example.kind in kinds]
