"""Settings and fixtures that all tests share."""

import logging
import os
import shutil
import sys
import tempfile
from contextlib import ExitStack, suppress

import psutil
import pytest

from omnistage.workers.__main__ import importing
from tests.support import fork_server

with suppress(ImportError):  # `make test-gpu` runs in environments that have only pytest
    from hypothesis import settings

    settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
    settings.load_profile("seeded")


# A parallel run starts with these folders and files, so that it does not end with one long file.
SLOWEST = [
    "tests/api/server/test_openapi.py",
    "tests/orchestrator/test_chaos.py",
    "tests/stages/launch/remote/",
    "tests/workers/runtime/test_recovery.py",
    "tests/docs/",
    "tests/examples/",
    "tests/stage_configs/",
    "tests/workers/ranks/",
    "tests/workers/",
]


def pytest_configure(config):
    stack = ExitStack()
    config.add_cleanup(stack.close)
    # A stage on loopback stores its key under XDG_CONFIG_HOME, which must not be the user's.
    os.environ["XDG_CONFIG_HOME"] = stack.enter_context(tempfile.TemporaryDirectory())
    if sys.platform != "linux" or config.getoption("device") != "cpu":
        return
    if hasattr(config, "workerinput"):  # xdist's workers share the servers of its main process.
        folder = config.workerinput["fork_servers"]
    else:
        parallel = bool(config.getoption("numprocesses", None))
        folder = stack.enter_context(fork_server.servers(eager=parallel))
    fork_server.install(folder)


@pytest.hookimpl(optionalhook=True)
def pytest_configure_node(node):
    node.workerinput["fork_servers"] = fork_server.ForkingPopen.folder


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


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config, items):
    def place(item):
        matches = (n for n, prefix in enumerate(SLOWEST) if item.nodeid.startswith(prefix))
        return next(matches, len(SLOWEST))

    if hasattr(config, "workerinput"):
        items.sort(key=place)


@pytest.fixture
def spool(tmp_path, monkeypatch):
    """Lists the files that orchestrators keep."""
    (folder := tmp_path / "tmp").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(folder))
    return lambda: [path for path in folder.glob("omnistage-spool-*/**/*") if path.is_file()]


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


@pytest.fixture(autouse=True)
def children_need_real_processes(monkeypatch):
    """A forked process is not its starter's child, so a claim about all children would be empty."""
    if fork_server.enabled:
        reason = "a test that lists child processes needs the marker `real_processes`"
        monkeypatch.setattr(psutil.Process, "children", lambda *_, **__: pytest.fail(reason))


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup(item):
    fork_server.enabled = not item.get_closest_marker("real_processes")
    fork_server.function_server = "model" if item.get_closest_marker("preloaded_torch") else "stage"
    if item.get_closest_marker("cuda") and item.config.getoption("device") != "cuda":
        pytest.skip("needs a GPU")


@pytest.fixture
def native_kernels():
    """Skip on a machine that cannot have them. Where it can, failing to build them is a fault."""
    import torch

    from omnistage.workers.model.native.library import library

    if not torch.backends.cpu.get_cpu_capability().startswith("AVX") or not shutil.which("cc"):
        pytest.skip("needs AVX2 and a C compiler")
    assert library()


@pytest.fixture
def kernel_threads(native_kernels, monkeypatch):
    """Give the kernels three threads, so that they divide their work. Tests otherwise have one."""
    monkeypatch.setattr("torch.get_num_threads", lambda: 3)
