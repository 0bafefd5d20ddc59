"""The tests mirror the source, and share code only through support files."""

import re

from tests.support import ROOT

FILES = sorted(path.relative_to(ROOT / "tests") for path in ROOT.glob("tests/**/test_*.py"))
# The folders of tests that have no folder of source to mirror.
UNMIRRORED = {"clients", "gpu", "stored", "support", "stages/launch/remote"}


def test_each_test_file_is_in_a_folder_that_the_source_has():
    folders = {str(file.parent) for file in FILES}
    assert {folder for folder in folders if not (ROOT / folder).is_dir()} == UNMIRRORED


def test_nothing_imports_a_test_file():
    pattern = re.compile(r"^\s*(from|import) tests\b.*\btest_\w+", re.MULTILINE)
    assert [file for file in ROOT.glob("tests/**/*.py") if pattern.search(file.read_text())] == []
