"""The fixture that enters the folder in which a page's examples run."""

import os
import sys

import pytest

from tests.docs.reader import lay_out, provide


@pytest.fixture
def enter(tmp_path, monkeypatch):
    """Goes to the folder of a page's reader, and afterwards forgets the modules that it has."""

    def enter(page, empty=False):
        if not empty:
            provide(tmp_path)
        lay_out(tmp_path, page)
        monkeypatch.chdir(tmp_path)
        monkeypatch.syspath_prepend(tmp_path)
        monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)

    yield enter
    for file in tmp_path.glob("*.py"):
        sys.modules.pop(file.stem, None)
