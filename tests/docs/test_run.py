"""Runs each page from top to bottom, as a reader would, in one folder and one namespace.

A line that ends in `# prints TEXT` must print that. To save time, small models stand in for large
ones, and a model stage of one rank runs inline; the server and the other stages are processes.
"""

import ast
import asyncio
import copy
import inspect
import logging
import re
import shlex
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
from diffusers import FluxTransformer2DModel

from omnistage import Orchestrator
from omnistage.cli.main import main
from omnistage.orchestrator.config import schema as config
from omnistage.orchestrator.config.loading import read_source
from omnistage.workers.model import linear
from tests.docs.manual import PAGES, on
from tests.support import PAINTER, SMOL, lora_files
from tests.support.multimodal import Seeing, llava
from tests.support.server import serving

pytestmark = pytest.mark.system

ADDRESS = "http://127.0.0.1:8000"
ADMIN_KEY = "the-readers-own"
STAND_INS = {
    "HuggingFaceTB/SmolVLM-256M-Instruct": ("./llava", {"max_tokens": 4}),
    "Qwen/Qwen2.5-0.5B-Instruct": (SMOL, {"max_tokens": 4}),
    "stabilityai/sd-turbo": (str(PAINTER), {"height": 64, "width": 64, "max_sequence_length": 8}),
}


def runnable(page):
    kinds = ("python", "$ omnistage", "$ curl")
    return [example for example in on(page) if example.kind in kinds and not example.exempt]


def made_small(description):
    source = read_source(description)
    data = copy.deepcopy(source.data)
    for stage in data["stages"].values():
        if stage.get("model") in STAND_INS:
            stage["model"], defaults = STAND_INS[stage["model"]]
            stage["defaults"] = stage.get("defaults", {}) | defaults
        if "model" in stage and "parallel" not in stage:
            stage["inline"] = True
        if stage["type"] == "diffusion":
            stage["max_batch_size"] = 1  # or its warm-up would take seconds to try out batches
    return replace(source, data=data)


def train():
    """Writes what the reader of control.md has trained."""
    model = FluxTransformer2DModel.from_pretrained(PAINTER / "transformer")
    adapter = lora_files.pairs(lora_files.shapes(model, prefix="transformer."))
    Path("dusk-checkpoint").mkdir()
    for name in ("ink", "dusk-checkpoint/pytorch_lora_weights"):
        lora_files.write(Path(f"{name}.safetensors"), adapter)
    model.save_pretrained("step-500/transformer")


@pytest.fixture(scope="module")
def server():
    with serving("quickstart", "--admin-key", ADMIN_KEY) as server:
        yield server


@pytest.fixture
def python():
    """Runs a block, as `python -m asyncio` would."""
    names = {"__name__": "reader"}

    def run(example):
        padded = "\n" * (example.line - 1) + example.text  # for a traceback's line numbers
        flags = ast.PyCF_ALLOW_TOP_LEVEL_AWAIT
        outcome = eval(compile(padded, example.page, "exec", flags), names)
        if inspect.iscoroutine(outcome):
            runner.run(outcome)

    with asyncio.Runner() as runner:
        yield run
        if isinstance(omni := names.get("omni"), Orchestrator):
            runner.run(omni.close())


@pytest.fixture
def omnistage(monkeypatch, request):
    """Runs a command in this process, which has the model libraries loaded."""
    log = logging.getLogger("omnistage")
    monkeypatch.setattr(log, "handlers", [])

    def run(example):
        if example.words[1] == "serve":
            assert example.words[2:] == ["quickstart"], "that is the one server that is started"
            assert request.getfixturevalue("server").http.get("/health").status_code == 200
            return
        monkeypatch.setattr(sys, "argv", example.words)
        try:
            main()
        except SystemExit as exit:
            assert exit.code == 0, example

    level = log.level
    yield run
    log.setLevel(level)


def curl(example):
    words = shlex.split(example.text.replace("$OMNISTAGE_ADMIN_KEY", ADMIN_KEY), comments=True)
    answer = subprocess.run([*words, "-sS", "--fail-with-body"], capture_output=True, text=True)
    assert answer.returncode == 0 and '"error"' not in answer.stdout, (example, answer)


@pytest.mark.parametrize("page", [page for page in PAGES if runnable(page)])
def test_a_page_runs_and_prints_what_it_says(
    page, enter, python, omnistage, monkeypatch, capsys, request
):
    enter(page)
    monkeypatch.setattr(config, "read_source", made_small)
    monkeypatch.setattr(linear, "MAX_BYTES", 0)  # packing the weights is half of a start
    if page == "docs/reference/control.md":
        train()
    if page == "docs/reference/text.md":
        Seeing.tiny(llava, Path("llava"))
    for example in runnable(page):
        assert set(re.findall(r"\w+://[\w.:]+", example.text)) <= {ADDRESS}, example
        assert example.kind != "$ curl" or ADDRESS in example.text, example
        if ADDRESS in example.text:
            url = request.getfixturevalue("server").url
            example = replace(example, text=example.text.replace(ADDRESS, url))
        {"python": python, "$ omnistage": omnistage, "$ curl": curl}[example.kind](example)
        printed = capsys.readouterr().out.splitlines()
        for line in re.findall(r"# prints (.*)", example.text):
            assert line in printed, example
