"""What can be checked of the manual's examples with no stage started, exempt ones included."""

import ast
import re
import subprocess
import tomllib
from pathlib import Path

import pytest

from omnistage.cli.arguments import parsers
from omnistage.cli.overrides import overridden
from omnistage.cli.run.rows import read_rows
from omnistage.orchestrator.config.loading import Source, parse_yaml, read_source
from omnistage.orchestrator.config.schema import load_config
from tests.docs.exempt import EXEMPT
from tests.docs.manual import EXAMPLES, cut, of, on
from tests.support import ROOT

RUN = ("python", "toml", "$ omnistage", "$ curl")  # by test_run.py; a toml block is installed
CHECKED = ("yaml", "json", "mermaid", "$ make", "$ pip")
SYNOPSIS = next(example for example in of("text") if "omnistage check CONFIG" in example.text)


def each(examples):
    assert examples
    return pytest.mark.parametrize("example", examples, ids=str)


def untreated(examples):
    return [
        str(example)
        for example in examples
        if not (example.kind in RUN + CHECKED or example.exempt or example == SYNOPSIS)
    ]


def parsed(example):
    _, command, *rest = example.words
    return parsers()[1][command].parse_intermixed_args(rest)


def test_every_example_is_run_checked_or_exempt():
    assert untreated(EXAMPLES) == []


def test_an_example_of_a_new_kind_is_noticed():
    text = "```\nx\n```\n- A list:\n  ~~~js\n  x\n  ~~~\n```sh\nmake \\\n  run\n# then\nls\n```\n"
    assert untreated(cut("new.md", text)) == ["new.md:2", "new.md:6", "new.md:12"]


def test_no_exemption_is_left_over():
    parts = [(page, part) for page in EXEMPT for part in EXEMPT[page]]
    assert [part for page, part in parts if not any(part in e.text for e in on(page))] == []


@each([example for example in of("python") if example.exempt])
def test_exempt_python_compiles(example):
    assert compile(example.text, str(example), "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT).co_names


@each([example for example in EXAMPLES if example.language == "sh" and example.exempt])
def test_bash_can_read_an_exempt_command(example):
    assert subprocess.run(["bash", "-n", "-c", example.text]).returncode == 0


@each(of("yaml"))
def test_yaml_is_a_valid_pipeline(example, enter):
    enter(example.page)
    data = parse_yaml(example.text)
    if example.exempt:
        assert "stages" not in data, "a pipeline is checked without its models, so is never exempt"
    else:
        assert list(load_config(Source(data, str(example), Path.cwd())).stages) == [*data["stages"]]


@each(of("$ omnistage"))
def test_the_command_line_takes_a_command_and_its_config(example, enter):
    enter(example.page)
    args = parsed(example)
    assert all(Path(file.partition("=")[2]).exists() for file in getattr(args, "file", ()))
    if "/" not in args.config:  # a URL or a hub id, which only running can check
        assert load_config(overridden(read_source(args.config), args.set)).stages


def test_the_synopsis_has_only_flags_that_exist():
    commands = parsers()[1]
    usages = dict(re.findall(r"omnistage (\w+)(.*(?:\n .*)*)", SYNOPSIS.text))
    assert usages.keys() == commands.keys()
    flags = re.compile(r"(?<![\w-])--?\w[\w-]*").findall
    for name, usage in usages.items():
        assert set(flags(usage)) <= set(flags(commands[name].format_usage()))


@each(of("json"))
def test_json_is_a_prompt_file(example, enter):
    enter(example.page)
    (file := Path("rows.jsonl")).write_text(example.text)
    assert len(list(read_rows([], file, []))) == len(example.text.splitlines())


@each(of("$ make"))
def test_make_has_the_target(example):
    target = example.words[1]
    assert re.search(rf"(?m)^{target}:", (ROOT / "Makefile").read_text())


@each(of("$ pip"))
def test_pip_is_asked_for_this_package_and_its_extras(example):
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    valid = [".", *(f".[{extra}]" for extra in project["optional-dependencies"])]
    assert example.words[1:] in [["install", name] for name in valid]


def test_the_architecture_page_and_its_diagram_name_files_and_classes_that_exist():
    paths = re.findall(r"`(\w+/[\w/.]*)`", (ROOT / "docs/architecture.md").read_text())
    assert paths and [path for path in paths if not (ROOT / path).exists()] == []

    (diagram,) = of("mermaid")
    labels = " ".join(re.findall(r'\b[A-Z]\["(.*?)"', diagram.text))
    source = "".join((ROOT / path).read_text() for path in paths if path.endswith(".py"))
    classes = set(re.findall(r"\b[A-Z]\w+", labels))
    assert classes and classes <= set(re.findall(r"(?m)^class (\w+)", source))
