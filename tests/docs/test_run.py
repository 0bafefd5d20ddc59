"""Runs each page from top to bottom, as a reader would, in one folder.

A line that ends in `# prints TEXT` must print that. A command must exit with 0, or with the status
in its comment `# exits with N`. `omnistage serve` starts that server on a free port, in place of
the page's last one. The models and devices that CI lacks have stand-ins.

A guide starts in an empty folder, its stages are processes, and each of its Python blocks is a
program by itself. Another page has the files of reader.py, and one namespace. To save time, its
model stages of one rank run inline.
"""

import ast
import asyncio
import inspect
import logging
import os
import re
import shlex
import subprocess
import sys
from contextlib import ExitStack
from dataclasses import replace
from functools import cache
from pathlib import Path

import pytest
from diffusers import FluxTransformer2DModel

from omnistage import Orchestrator
from omnistage.cli.main import main
from omnistage.orchestrator.config import schema as config
from omnistage.orchestrator.config.loading import shipped_names
from omnistage.workers.model import linear
from tests.docs.manual import GUIDES, PAGES, on
from tests.docs.stand_ins import made_quick, saved
from tests.support import PAINTER, lora_files
from tests.support.multimodal import Seeing, llava
from tests.support.server import serving

pytestmark = pytest.mark.system

ADDRESS = "http://127.0.0.1:8000"
ADMIN_KEY = "the-readers-own"
KINDS = ("python", "$ omnistage", "$ curl", "$ export")
# Until a page of the reference starts a server, its examples call one of quickstart, or of these.
SERVED = {"docs/reference/audio.md": "voice_chat", "docs/reference/realtime.md": "voice_chat"}


def runnable(page):
    return [example for example in on(page) if example.kind in KINDS and not example.exempt]


def train():
    """Writes what the reader of control.md has trained."""
    model = FluxTransformer2DModel.from_pretrained(PAINTER / "transformer")
    adapter = lora_files.pairs(lora_files.shapes(model, prefix="transformer."))
    Path("dusk-checkpoint").mkdir()
    for name in ("ink", "dusk-checkpoint/pytorch_lora_weights"):
        lora_files.write(Path(f"{name}.safetensors"), adapter)
    model.save_pretrained("step-500/transformer")


@pytest.fixture(scope="module")
def shipped_server(tmp_path_factory):
    """Returns the server of a shipped config, which all pages share."""
    folder = tmp_path_factory.mktemp("server")
    with ExitStack() as stack:
        yield cache(
            lambda name: stack.enter_context(serving(name, "--admin-key", ADMIN_KEY, cwd=folder))
        )


@pytest.fixture
def serve(shipped_server):
    """Stops the page's last server, and starts one with a command's arguments."""

    def serve(name, *flags):
        assert "--host" not in flags and "--port" not in flags, "tests choose the address"
        stack.close()
        if name in shipped_names() and not flags:
            return shipped_server(name)
        return stack.enter_context(serving(name, *flags, cwd=Path.cwd()))

    with ExitStack() as stack:
        yield serve


@pytest.fixture
def python():
    """Runs a block, as `python -m asyncio` would."""
    shared = {"__name__": "reader"}

    def run(example):
        names = {"__name__": "reader"} if example.page in GUIDES else shared
        padded = "\n" * (example.line - 1) + example.text  # for a traceback's line numbers
        flags = ast.PyCF_ALLOW_TOP_LEVEL_AWAIT * (example.page not in GUIDES)
        outcome = eval(compile(padded, example.page, "exec", flags), names)
        if inspect.iscoroutine(outcome):
            runner.run(outcome)

    with asyncio.Runner() as runner:
        yield run
        if isinstance(omni := shared.get("omni"), Orchestrator):
            runner.run(omni.close())


@pytest.fixture
def omnistage(monkeypatch):
    """Runs a command in this process, which has the model libraries loaded."""
    log = logging.getLogger("omnistage")
    monkeypatch.setattr(log, "handlers", [])

    def run(example):
        monkeypatch.setattr(sys, "argv", example.words)
        expected = re.search(r"# exits with (\d+)", example.text)
        status = 0
        try:
            main()
        except SystemExit as exit:
            status = exit.code
        assert status == (int(expected[1]) if expected else 0), example

    level = log.level
    yield run
    log.setLevel(level)


def curl(example):
    text = os.path.expandvars(example.text.replace("$OMNISTAGE_ADMIN_KEY", ADMIN_KEY))
    command = [*shlex.split(text, comments=True), "-sS", "--fail-with-body"]
    answer = subprocess.run(command, capture_output=True, text=True)
    assert answer.returncode == 0 and '"error"' not in answer.stdout, (example, answer)


@pytest.mark.parametrize("page", [page for page in PAGES if runnable(page)])
def test_a_page_runs_and_prints_what_it_says(
    page, enter, serve, python, omnistage, monkeypatch, capsys
):
    enter(page, empty=page in GUIDES)
    if page not in GUIDES:
        monkeypatch.setattr(config, "read_source", made_quick)
        monkeypatch.setattr(linear, "MAX_BYTES", 0)  # packing the weights is half of a start
    if page == "docs/reference/control.md":
        train()
    if page == "docs/reference/text.md":
        Seeing.tiny(llava, Path("llava"))

    server = None
    for example in on(page):
        if example.file:
            Path(example.file).write_text(saved(example))
        if example not in runnable(page):
            continue
        assert set(re.findall(r"\w+://[\w.:]+", example.text)) <= {ADDRESS}, example
        assert example.kind != "$ curl" or ADDRESS in example.text, example
        if example.kind == "$ omnistage" and example.words[1] == "serve":
            server = serve(*example.words[2:])
            assert server.http.get("/health").status_code == 200
            continue
        if example.kind == "$ export":
            monkeypatch.setenv(*example.words[1].split("=", 1))
            continue
        if ADDRESS in example.text:
            assert server or page not in GUIDES, f"{example}: the guide has started no server"
            server = server or serve(SERVED.get(page, "quickstart"))
            example = replace(example, text=example.text.replace(ADDRESS, server.url))
        {"python": python, "$ omnistage": omnistage, "$ curl": curl}[example.kind](example)
        printed = capsys.readouterr().out.splitlines()
        for line in re.findall(r"# prints (.*)", example.text):
            assert line in printed, example
