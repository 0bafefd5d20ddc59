"""What a type checker and an editor know of the public API."""

import inspect
import shutil
import subprocess
import sys
import sysconfig
import venv

import pytest

from omnistage import Orchestrator, Session, SyncOrchestrator, SyncSession
from tests.support import ROOT


@pytest.mark.parametrize(
    ("blocking", "awaited"), [(SyncOrchestrator, Orchestrator), (SyncSession, Session)]
)
def test_a_blocking_method_has_the_parameters_of_the_async_one(blocking, awaited):
    def parameters(method):
        return [(p.name, p.kind, p.default) for p in inspect.signature(method).parameters.values()]

    methods = [(n, m) for n, m in inspect.getmembers(awaited, inspect.isfunction) if n[0] != "_"]
    assert methods
    for name, method in methods:
        assert parameters(getattr(blocking, name)) == parameters(method), name


@pytest.mark.system
def test_a_users_program_passes_mypy_strict_against_the_installed_package(tmp_path):
    venv.create(tmp_path / "env")
    (packages,) = (tmp_path / "env").glob("lib/*/site-packages")
    (packages / "dependencies.pth").write_text(sysconfig.get_path("purelib"))
    shutil.copytree(ROOT / "api", packages / "omnistage")
    for folder in ("orchestrator", "stages", "transport", "workers"):
        shutil.copytree(ROOT / folder, packages / "omnistage" / folder)
    shutil.copy(ROOT / "tests/support/typed_program.py", tmp_path)
    flags = "--strict", "--python-executable", tmp_path / "env/bin/python", "typed_program.py"
    command = [sys.executable, "-m", "mypy", *flags]
    checked = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert checked.returncode == 0, checked.stdout + checked.stderr
