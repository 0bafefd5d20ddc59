"""Settings and fixtures that all tests share."""

import logging
import os
import sys
import tempfile
from contextlib import suppress

import pytest

from omnistage.workers.__main__ import importing

with suppress(ImportError):  # `make test-gpu` runs in environments that have only pytest
    from hypothesis import settings

    settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
    settings.load_profile("seeded")


def pytest_configure(config):
    """A stage on loopback stores its key under XDG_CONFIG_HOME, which must not be the user's."""
    folder = tempfile.TemporaryDirectory()
    config.add_cleanup(folder.cleanup)
    os.environ["XDG_CONFIG_HOME"] = folder.name


def pytest_addoption(parser):
    parser.addoption("--device", choices=["cpu", "cuda"], default="cpu", help="for `device`")


@pytest.fixture(scope="session")
def device(request):
    """The device under test. `make test-gpu` runs the tests that take this fixture."""
    return request.config.getoption("device")


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """Keeps the garbage collector from walking the model libraries again and again."""
    with importing():
        return (yield)


@pytest.fixture
def cli(monkeypatch, capsys, tmp_path):
    """Runs the command line in this process, from `tmp_path`, and returns what it printed."""
    from omnistage.cli.main import main

    def run(*arguments, status=0):
        monkeypatch.setattr(sys, "argv", ["omnistage", *map(str, arguments)])
        ended = 0
        try:
            main()
        except SystemExit as exit:
            ended = exit.code
        printed = "".join(capsys.readouterr())
        assert ended == status, printed
        return printed

    monkeypatch.chdir(tmp_path)
    log = logging.getLogger("omnistage")
    monkeypatch.setattr(log, "handlers", [*log.handlers])
    level = log.level
    yield run
    log.setLevel(level)


@pytest.fixture(scope="session")
def anyio_backend():
    return "asyncio"


def pytest_runtest_setup(item):
    if item.get_closest_marker("cuda") and item.config.getoption("device") != "cuda":
        pytest.skip("needs a GPU")
