"""A working folder in which the tests run the command line."""

import csv
import json
import subprocess
import sys

import pytest

from tests.support import function, lines

RUN = ("run", "p.yaml", "--out", "out")


class Folder:
    """A working folder with a pipeline that logs each prompt and draws a small picture."""

    def __init__(self, path, cli):
        self.path, self._cli = path, cli
        self.use_picture(inline=True)

    def use_picture(self, *, inline, **pipeline):
        defaults = {"log": str(self.path / "log"), "gate": str(self.path / "gate")}
        stage = function("picture", defaults=defaults, inline=inline, restart_backoff=0)
        self.configure({"f": stage}, **pipeline)

    def configure(self, stages, **pipeline):
        (self.path / "p.yaml").write_text(json.dumps({"stages": stages, **pipeline}))

    def start(self, *arguments, command=RUN, **options):
        """Start the command as a process, for a claim about signals, memory or the terminal."""
        command = [sys.executable, "-m", "omnistage", *command, *arguments]
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
        return subprocess.Popen(command, cwd=self.path, **pipes | options)

    def run(self, *arguments, status=0, command=RUN):
        """Run the command in this process, and return what it printed."""
        return self._cli(*command, *arguments, status=status)

    def prompts(self, text, name="prompts.txt"):
        (self.path / name).write_text(text)
        return "--prompts", name

    def lines(self, name):
        return lines(self.path / name)

    def use_function(self, source, **options):
        """Make the function `f` of this source the pipeline's only stage."""
        (self.path / "steps.py").write_text(source)
        self.configure(
            {"f": {"type": "function", "call": "./steps.py:f", "inline": True} | options}
        )

    def results(self, *columns, out="out"):
        """Return the rows of results.csv: all their cells by name, or only those of `columns`."""
        with (self.path / out / "results.csv").open(encoding="utf-8-sig", newline="") as file:
            rows = list(csv.DictReader(file))
        return [[row[name] for name in columns] for row in rows] if columns else rows

    def records(self, out="out"):
        """Return the manifest's lines by their prompts."""
        records = [json.loads(line) for line in self.lines(f"{out}/manifest.jsonl")]
        assert len({record["id"] for record in records}) == len(records)
        return {record["inputs"].get("prompt"): record for record in records}


@pytest.fixture
def folder(tmp_path, cli):
    return Folder(tmp_path, cli)
