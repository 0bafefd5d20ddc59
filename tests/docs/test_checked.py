"""What can be checked of the manual's examples with no stage started, exempt ones included."""

import ast
import re
import subprocess
import sys
import tomllib
from functools import cache
from importlib.metadata import packages_distributions
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from omnistage.cli.arguments import parsers
from omnistage.cli.overrides import overridden
from omnistage.cli.run.rows import read_rows
from omnistage.orchestrator.config.loading import Source, parse_yaml, read_source, shipped_names
from omnistage.orchestrator.config.schema import load_config
from tests.docs.exempt import EXEMPT
from tests.docs.manual import EXAMPLES, GUIDES, cut, of, on
from tests.support import ROOT

# By test_run.py, which installs a toml block and saves a csv block.
RUN = ("python", "toml", "csv", "$ omnistage", "$ curl", "$ export")
CHECKED = ("yaml", "json", "mermaid", "$ make", "$ pip", "$ pytest")
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
EXTRAS = PROJECT["optional-dependencies"]
SYNOPSIS = next(example for example in of("text") if "omnistage check CONFIG" in example.text)
packages = cache(packages_distributions)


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
    if example.exempt:  # Otherwise an earlier example may make the file, and running checks it.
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


@each(of("csv"))
def test_csv_is_saved_under_a_name(example):
    assert example.file


@each(of("$ make"))
def test_make_has_the_target(example):
    target = example.words[1]
    assert re.search(rf"(?m)^{target}:", (ROOT / "Makefile").read_text())


@each(of("$ pip"))
def test_pip_is_asked_for_this_package_its_extras_and_what_the_tests_have(example):
    extras = [f"{package}[{extra}]" for package in (".", "omnistage") for extra in EXTRAS]
    _, command, *names = example.words
    installed = {canonicalize_name(name) for each in packages().values() for name in each}
    assert command == "install" and names and {*names} <= {".", *extras, *installed}


@pytest.mark.parametrize("page", GUIDES)
def test_a_guide_installs_what_it_imports(page):
    code = "".join(example.text for example in on(page) if example.kind == "python")
    modules = set(re.findall(r"(?m)^(?:from|import) (\w+)", code)) - sys.stdlib_module_names
    wanted = [word for example in on(page) if example.kind == "$ pip" for word in example.words[2:]]
    extras = re.findall(r"\[(\w+)\]", " ".join(wanted))
    requirements = ["omnistage", *PROJECT["dependencies"], *wanted]
    requirements += [requirement for extra in extras for requirement in EXTRAS[extra]]
    installed = {Requirement(each).name for each in requirements if each[0] != "."}
    missing = [m for m in modules if installed.isdisjoint(map(canonicalize_name, packages()[m]))]
    assert missing == []


@each(of("$ pytest"))
def test_pytest_is_given_a_path_that_exists(example):
    assert (ROOT / example.words[1]).exists()


def test_contributing_names_paths_and_targets_that_exist():
    text = (ROOT / "CONTRIBUTING.md").read_text()
    paths = re.findall(r"`(\w+/[\w/.]*)`", text)
    assert paths and [path for path in paths if not (ROOT / path).exists()] == []
    targets = set(re.findall(r"`make ([\w-]+)", text))
    assert targets and targets <= {*re.findall(r"(?m)^([\w-]+):", (ROOT / "Makefile").read_text())}


def test_the_table_of_shipped_configs_has_them_all():
    section = (ROOT / "docs/guides/models.md").read_text().split("\n## Shipped configs\n")[1]
    rows = re.findall(r"(?m)^\| \[`([\w-]+)`\]", section)
    assert sorted(rows) == shipped_names()


def test_the_architecture_page_and_its_diagram_name_files_and_classes_that_exist():
    paths = re.findall(r"`(\w+/[\w/.]*)`", (ROOT / "docs/architecture.md").read_text())
    assert paths and [path for path in paths if not (ROOT / path).exists()] == []

    (diagram,) = of("mermaid")
    labels = " ".join(re.findall(r'\b[A-Z]\["(.*?)"', diagram.text))
    source = "".join((ROOT / path).read_text() for path in paths if path.endswith(".py"))
    classes = set(re.findall(r"\b[A-Z]\w+", labels))
    assert classes and classes <= set(re.findall(r"(?m)^class (\w+)", source))
